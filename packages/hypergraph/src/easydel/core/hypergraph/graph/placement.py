"""Where weights and batches live: on one device, on a mesh, or on a mesh that spans processes."""

import functools
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..launch.cluster import keep_collectives_in_order


def is_array(value: Any) -> bool:
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype.kind not in "OSUMm"
    return isinstance(value, jax.Array | jax.ShapeDtypeStruct)


def is_host_list(value: Any) -> bool:
    """A list of anything but arrays is one opaque value, such as a batch's raw rows."""
    return isinstance(value, list) and not (value and all(map(is_array, value)))


def _needs_no_cast(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.char in "fi?"


def copy_of(array: jax.Array) -> jax.Array:
    """The same value and sharding in new buffers, with nothing to compile."""
    shards = [jax.device_put(shard.data, may_alias=False) for shard in array.addressable_shards]
    return jax.block_until_ready(jax.make_array_from_single_device_arrays(array.shape, array.sharding, shards))


def where_it_divides(sharding: Any, shape: tuple[int, ...]) -> Any:
    """Replicates each axis that doesn't divide, as in an epoch's short last batch or a scale for each block."""
    if not isinstance(sharding, NamedSharding):
        return sharding
    spec = []
    for size, axes in zip(shape, sharding.spec, strict=False):
        names = (axes,) if isinstance(axes, str) else axes or ()
        spec.append(None if size % math.prod(sharding.mesh.shape[name] for name in names) else axes)
    return NamedSharding(sharding.mesh, PartitionSpec(*spec), memory_kind=sharding.memory_kind)


class Placement:
    """A mesh, or None for one device, and how a batch is split over it."""

    def __init__(self, mesh: Mesh | None, batch_spec: PartitionSpec | None = None) -> None:
        self.mesh = mesh
        self.batch_shards = 1
        self.data_shard = (0, 1)
        self.spans_processes = mesh is not None and mesh.is_multi_process
        if mesh is None:
            return
        keep_collectives_in_order(mesh)
        self.replicated = NamedSharding(mesh, PartitionSpec())
        self._split = NamedSharding(mesh, PartitionSpec(mesh.axis_names) if batch_spec is None else batch_spec)
        rows = NamedSharding(mesh, PartitionSpec(*self._split.spec[:1]))
        self.batch_shards = mesh.size // rows.shard_shape((mesh.size,))[0]
        shares: dict[int, set[int]] = {}
        parts: Any = rows.devices_indices_map((self.batch_shards,))
        for device, (part,) in parts.items():
            shares.setdefault(device.process_index, set()).add(part.start or 0)
        distinct = sorted({tuple(sorted(share)) for share in shares.values()})
        self.data_shard = distinct.index(tuple(sorted(shares[jax.process_index()]))), len(distinct)

    @property
    def on_cpu(self) -> bool:
        return (jax.default_backend() if self.mesh is None else self.mesh.devices.flat[0].platform) == "cpu"

    def weight(self, array: Any) -> Any:
        """A weight keeps its sharding if it is on the mesh already, and is replicated otherwise."""
        sharding = getattr(array, "sharding", None)
        if self.mesh is None:
            return array if is_array(array) and hasattr(array, "sharding") else jax.device_put(array)
        if isinstance(sharding, NamedSharding) and sharding.mesh == self.mesh:
            return array
        return self._put(array, self.replicated)

    def batch(self, batch: Any, whole: bool) -> Any:
        """A host node's output as the step takes it, with None in place of what stays on the host."""
        if self.mesh is None and type(batch) is dict and all(map(_needs_no_cast, batch.values())):
            return dict(batch)  # The usual case, which every step pays for.
        return jax.tree.map(functools.partial(self._batch_leaf, whole=whole), batch, is_leaf=is_host_list)

    def _batch_leaf(self, leaf: Any, whole: bool) -> Any:
        if isinstance(leaf, bool | int | float):
            leaf = np.asarray(leaf)
        if not is_array(leaf):
            return None
        if isinstance(leaf, np.ndarray | np.generic):
            leaf = np.asarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))
        if self.mesh is None:
            return leaf
        local = self.data_shard[1] > 1 and leaf.ndim and not whole and getattr(leaf, "is_fully_addressable", True)
        shape = (leaf.shape[0] * self.data_shard[1], *leaf.shape[1:]) if local else leaf.shape
        sharding = where_it_divides(self._split, shape)
        if not local:
            return self._put(leaf, sharding)
        if shape[0] % self.batch_shards:
            raise ValueError(f"a batch of {shape[0]} rows can't be split {self.batch_shards} ways across processes")
        return jax.make_array_from_process_local_data(sharding, np.asarray(leaf), shape)

    def _put(self, array: Any, sharding: NamedSharding) -> Any:
        if isinstance(array, jax.ShapeDtypeStruct):
            return jax.ShapeDtypeStruct(array.shape, array.dtype, sharding=sharding)
        if self.spans_processes and getattr(array, "is_fully_addressable", True):
            host = np.asarray(array)  # Every process has the same value, so nothing needs to travel.
            return jax.make_array_from_callback(host.shape, sharding, lambda index: host[index])
        return jax.device_put(array, sharding)
