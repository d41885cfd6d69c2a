"""The device mesh, and how the logical axes of weights and activations lie on it."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, PartitionSpec

from easydel.infra.etils.axes import MESH_AXES


def build_mesh(
    sharding: Mapping[str, Any] | None, backend: str | None = None, devices: Sequence[Any] | None = None
) -> Mesh | None:
    """The mesh that a config's `sharding` section describes, or None if it is just JAX's default device.

    `axis_dims` lays out one slice and `dcn_axis_dims` the slices, so an axis has the product of its two sizes.
    `devices` take the place of this job's, and may be ones that can only be compiled for.
    """
    devices = sorted(
        devices or jax.devices(backend), key=lambda d: (getattr(d, "slice_index", 0), d.process_index, d.id)
    )
    if sharding is None:
        sharding, devices = {}, jax.local_devices(backend=backend)[:1]
    names = tuple(sharding.get("axis_names") or MESH_AXES)
    if len(set(names) & set(MESH_AXES)) != len(names):
        raise ValueError(f"sharding.axis_names {list(names)} must be distinct names among {', '.join(MESH_AXES)}")
    within = list(sharding.get("axis_dims") or [-1 if name == "fsdp" else 1 for name in names])
    across = list(sharding.get("dcn_axis_dims") or [1] * len(names))
    if not len(within) == len(across) == len(names):
        raise ValueError(f"sharding.axis_dims and dcn_axis_dims need one size for each of the axes {list(names)}")
    if -1 in across:
        slices = len({getattr(d, "slice_index", 0) for d in devices})
        across = _fill(across, slices if slices > 1 else jax.process_count(), "dcn_axis_dims", "slices")
    count = math.prod(across)
    if min(across) < 1 or len(devices) % count:
        raise ValueError(f"sharding.dcn_axis_dims {across} can't split {len(devices)} devices evenly")
    size = len(devices) // count
    within = _fill(within, size, "axis_dims", "devices" if count == 1 else "devices of a slice")
    if devices == jax.local_devices()[:1]:
        return None
    # A TPU pod is a torus, and an axis such as tp=4 takes only a part of one of its sides.
    arrange = functools.partial(mesh_utils.create_device_mesh, within, allow_split_physical_axes=True)
    grids = [arrange(devices[i * size : (i + 1) * size]) for i in range(count)]
    interleaved = np.arange(2 * len(names)).reshape(2, -1).T.ravel()
    grid = np.reshape(grids, across + within).transpose(interleaved).reshape(np.multiply(across, within))
    return Mesh(grid, names, axis_types=(AxisType.Auto,) * len(names))


def _fill(dims: list[int], total: int, key: str, unit: str) -> list[int]:
    fixed = math.prod(size for size in dims if size != -1) or 1
    filled = [total // fixed if size == -1 else size for size in dims]
    if dims.count(-1) > 1 or min(filled) < 1 or math.prod(filled) != total:
        raise ValueError(
            f"sharding.{key} {dims} doesn't fit the number of {unit}, {total}: "
            f"the sizes must multiply to {total}, and one of them may be -1"
        )
    return filled


def partition(mesh: Mesh, shape: Sequence[int], wanted: Sequence[Sequence[str]]) -> PartitionSpec:
    """Gives each dimension those of its wanted mesh axes that divide it and that no earlier dimension took."""
    free = {name: size for name, size in mesh.shape.items() if size > 1}
    spec = []
    for length, names in zip(shape, wanted, strict=True):
        taken = []
        for name in names:
            if name in free and length % free[name] == 0:
                length //= free.pop(name)
                taken.append(name)
        spec.append(tuple(taken) or None)
    return PartitionSpec(*spec)
