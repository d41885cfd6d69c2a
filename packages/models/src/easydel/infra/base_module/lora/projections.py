"""A model's matrices as PEFT sees them: one for each layer and expert, by its name in transformers."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx

from ..hf.table import NamedWeights
from ..linear import Linear


class Projection(NamedTuple):
    """One [inputs, outputs] matrix of a `Linear`, at `position` along its layer and expert axes."""

    linear: Linear
    position: tuple[int, ...]
    name: str
    stored_name: str  # in a checkpoint, and in transformers 4
    role: str  # our own name for it, the same in every family
    packed: bool  # All experts are in one tensor, so they share a name.
    tensor: str  # For an expert's, the tensor in which transformers holds it with those of the other experts.

    @property
    def sizes(self) -> tuple[int, ...]:
        return kernel_of(self.linear).shape[-2:]

    @property
    def block(self) -> str:
        """The module that holds an expert's projection, as `model.layers.0.mlp.experts`."""
        return re.sub(r"(\.\d+)?\.\w+$", "", self.name)

    @property
    def joined_name(self) -> str:
        return f"{self.block}.{self.tensor}"


def linears(model: nnx.Module) -> Iterator[tuple[str, Linear]]:
    return ((str(path[-1]), part) for path, part in nnx.iter_modules(model) if isinstance(part, Linear))


def projections(model: NamedWeights) -> Iterator[Projection]:
    table = model.weight_table
    gated = any(linear.groups and role == "gate_proj" for role, linear in linears(model))
    for role, linear in linears(model):
        tensor = "gate_up_proj" if gated and role in ("gate_proj", "up_proj") else role
        for position in np.ndindex(kernel_of(linear).shape[:-2]):
            name = linear.hf_name.format(*(span[i] for span, i in zip(linear.hf_indices, position, strict=False)))
            packed = len(position) > len(linear.hf_indices)
            yield Projection(linear, position, table.module(name), name, role, packed, tensor)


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
