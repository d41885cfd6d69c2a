"""Running a kernel on the shards of the ambient mesh."""

import math
from collections.abc import Callable
from typing import Any

import jax

from easydel.infra.etils.axes import Rules

Axes = tuple[str, ...]


def split(size: int, rules: Rules, *logical: str, taken: Axes = ()) -> Axes:
    """Those mesh axes of the logical ones that together divide `size`; all divide 0. Along the rest, work repeats."""
    mesh = jax.sharding.get_abstract_mesh()
    chosen: Axes = ()
    for name in (name for axis in logical for name in dict(rules)[axis]):
        free = name in mesh.auto_axes and name not in taken + chosen
        if free and mesh.shape[name] > 1 and size % shards((*chosen, name)) == 0:
            chosen += (name,)
    return chosen


def shards(axes: Axes) -> int:
    return math.prod(jax.sharding.get_abstract_mesh().shape[name] for name in axes)


def shard_index(axes: Axes) -> jax.Array | int:
    """Inside `on_shards`: which of the pieces along `axes` this device holds."""
    return jax.lax.axis_index(axes) if axes else 0


def token_axes(shape: tuple[int, ...], rules: Rules) -> tuple[Axes, ...]:
    """The mesh axes of each dimension of a [batch, ..., sequence] or [tokens] array."""
    if len(shape) < 2:
        return tuple(split(size, rules, "batch", "sequence") for size in shape)
    batch = split(shape[0], rules, "batch")
    return (batch, *[()] * (len(shape) - 2), split(shape[-1], rules, "sequence", taken=batch))


def on_shards(function: Callable[..., Any], in_specs: Any, out_specs: Any) -> Callable[..., Any]:
    """`function` mapped over the ambient mesh, or itself where there is nothing to map over."""
    automatic = jax.sharding.get_abstract_mesh().auto_axes
    if shards(automatic) == 1:
        return function
    mapped = jax.shard_map(function, in_specs=in_specs, out_specs=out_specs, axis_names=set(automatic), check_vma=False)
    return jax.jit(mapped)
