"""The grouped product for CPUs, where a ragged dot multiplies every row by every group's matrix."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike

from .._arrays import add_at, product, wide


def _sweep(visit: Callable[..., Any], rows: int, sizes: Array, state: Any) -> Any:
    """Fold `visit(state, group, start, take)` over tiles of rows, each within one group. Empty groups have none.

    `take(x)` is the tile of `x` that begins at row `start`, with zeros for the rows that belong to other tiles.
    """
    size = min(rows, 256, 8 * -(-rows // (8 * len(sizes))))
    tiles = -(-sizes // size)
    ends, tile_ends = jnp.cumsum(sizes), jnp.cumsum(tiles)

    def step(tile: Array, state: Any) -> Any:
        group = (tile_ends <= tile).sum()
        first = (ends - sizes)[group] + (tile - (tile_ends - tiles)[group]) * size
        start = jnp.minimum(first, rows - size)
        index = start + jnp.arange(size)[:, None]
        own = (first <= index) & (index < ends[group])
        return visit(state, group, start, lambda x: jnp.where(own, jax.lax.dynamic_slice_in_dim(x, start, size), 0))

    return jax.lax.fori_loop(0, tile_ends[-1], step, state)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def multiply(x: Array, weights: Array, sizes: Array, precision: PrecisionLike) -> Array:
    def visit(out: Array, group: Array, start: Array, take: Callable[[Array], Array]) -> Array:
        return add_at(out, product("mk,kn->mn", take(x), weights[group], precision).astype(x.dtype), (start,))

    return _sweep(visit, len(x), sizes, jnp.zeros((len(x), weights.shape[2]), x.dtype))


def _backward(precision: PrecisionLike, saved: tuple[Array, Array, Array], d_out: Array) -> tuple[Array, Array, None]:
    x, weights, sizes = saved

    def add_dx(dx: Array, group: Array, start: Array, take: Callable[[Array], Array]) -> Array:
        return add_at(dx, product("mn,kn->mk", take(d_out), weights[group], precision).astype(x.dtype), (start,))

    def add_d_weights(d_weights: Array, group: Array, _: Array, take: Callable[[Array], Array]) -> Array:
        return add_at(d_weights, product("mk,mn->kn", take(x), take(d_out), precision)[None], (group,))

    # Two loops, so that the second is dead code when the weights are frozen.
    dx = _sweep(add_dx, len(x), sizes, jnp.zeros_like(x))
    return dx, _sweep(add_d_weights, len(x), sizes, jnp.zeros(weights.shape, wide(x))).astype(x.dtype), None


multiply.defvjp(
    lambda x, weights, sizes, precision: (multiply(x, weights, sizes, precision), (x, weights, sizes)), _backward
)
