"""A model's matrices as PEFT sees them: one for each layer and expert, by its name in transformers."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from ..linear import Linear
from ..params import to_device


class Projection(NamedTuple):
    """One [inputs, outputs] matrix of a `Linear`, at `position` along its layer and expert axes."""

    linear: Linear
    position: tuple[int, ...]
    name: str
    stored_name: str  # in a checkpoint, and in transformers 4
    role: str  # our own name for it, the same in every family

    @property
    def sizes(self) -> tuple[int, ...]:
        return kernel_of(self.linear).shape[-2:]

    @property
    def packed(self) -> bool:
        """Whether checkpoints hold all experts in one tensor, so that they share a name."""
        return len(self.position) > len(self.linear.hf_indices)

    @property
    def block(self) -> str:
        """The module that holds an expert's projection, as `model.layers.0.mlp.experts`."""
        return re.sub(r"(\.\d+)?\.\w+$", "", self.name)


def linears(model: nnx.Module) -> Iterator[tuple[str, Linear]]:
    return ((str(path[-1]), part) for path, part in nnx.iter_modules(model) if isinstance(part, Linear))


def projections(model: Any) -> Iterator[Projection]:
    table = model.weight_table
    for role, linear in linears(model):
        for position in np.ndindex(kernel_of(linear).shape[:-2]):
            name = linear.hf_name.format(*(span[i] for span, i in zip(linear.hf_indices, position, strict=False)))
            yield Projection(linear, position, table.module(name), name, role)


def kernel_of(linear: Linear) -> Any:
    """Whichever holds the kernel: both have its `shape` and `axes`."""
    return linear.kernel if linear.quantized is None else linear.quantized


def is_task_head(linear: Linear) -> bool:
    return linear.quantized is None and linear.kernel.head


def suffixes(name: str) -> list[str]:
    """The ways in which a list of PEFT's can name a module, shortest first."""
    parts = name.split(".")
    return [".".join(parts[start:]) for start in reversed(range(len(parts)))]


def is_abstract(model: nnx.Module) -> bool:
    return any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(model))


def place(values: np.ndarray, axes: Sequence[str | None], runtime: Any, abstract: bool) -> Any:
    """Puts values that every process has where a weight with these logical axes lies."""
    sharding = runtime.weight_sharding(values.shape, axes)
    if abstract:
        return jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=sharding)
    if sharding is None:
        return to_device(values, None)
    indices = sharding.addressable_devices_indices_map(values.shape)
    parts = [to_device(values[index], device) for device, index in indices.items()]
    return jax.make_array_from_single_device_arrays(values.shape, sharding, parts)
