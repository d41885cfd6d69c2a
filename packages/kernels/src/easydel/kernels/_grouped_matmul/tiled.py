"""The grouped product for CPUs: one tile of rows at a time, which stays in cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays import Index, add_at, product, wide
from .problem import Options, Products, Rows, Sizes, Weights


def _sweep(visit: Callable[..., Any], rows: int, sizes: Sizes, state: Any) -> Any:
    """Fold `visit(state, group, start, take)` over tiles of rows, each within one group. Empty groups have none.

    `take(x)` is the tile of `x` that begins at row `start`, with zeros for the rows that belong to other tiles.
    """
    size = min(rows, 256, 8 * -(-rows // (8 * len(sizes))))
    tiles = -(-sizes // size)
    ends, tile_ends = jnp.cumsum(sizes), jnp.cumsum(tiles)

    def step(tile: Index, state: Any) -> Any:
        group = (tile_ends <= tile).sum()
        first = (ends - sizes)[group] + (tile - (tile_ends - tiles)[group]) * size
        start = jnp.minimum(first, rows - size)
        index = start + jnp.arange(size)[:, None]
        own = (first <= index) & (index < ends[group])
        return visit(state, group, start, lambda x: jnp.where(own, jax.lax.dynamic_slice_in_dim(x, start, size), 0))

    return jax.lax.fori_loop(0, tile_ends[-1], step, state)


def by_row(x: Rows, weights: Weights, sizes: Sizes, options: Options, transposed: bool) -> Products:
    def visit(out: Products, group: Index, start: Index, take: Callable[[Array], Array]) -> Array:
        part = product("mk,nk->mn" if transposed else "mk,kn->mn", take(x), weights[group], options.precision)
        return add_at(out, part.astype(out.dtype), (start,))

    return _sweep(visit, len(x), sizes, jnp.zeros((len(x), weights.shape[1 if transposed else 2]), options.dtype))


def by_group(x: Rows, d_out: Products, sizes: Sizes, options: Options) -> Weights:
    def visit(total: Weights, group: Index, _: Index, take: Callable[[Array], Array]) -> Array:
        return add_at(total, product("mk,mn->kn", take(x), take(d_out), options.precision)[None], (group,))

    zeros = jnp.zeros((len(sizes), x.shape[1], d_out.shape[1]), wide(x))
    return _sweep(visit, len(x), sizes, zeros).astype(options.dtype)
