"""The grouped product for GPUs in plain JAX: gather many tiles' rows and matrices, and make one batched product."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from .. import _work
from .._arrays import Index, product, wide
from .problem import Options, Products, Rows, Sizes, Weights, cut, expected_tiles, most_tiles, tile_rows

GATHERED = 2**27  # The most elements that one round gathers


def _sweep(
    visit: Callable[[Array, Array, Array], Array], rows: int, k: int, n: int, sizes: Sizes, state: Float[Array, "..."]
) -> Array:
    """Fold `visit(state, groups [tiles], indices [tiles, size])` over the tiles. A spare index is out of bounds."""
    size = tile_rows(rows, len(sizes), 8, 1024)
    most = most_tiles(rows, len(sizes), size)
    rounds = -(-most // max(GATHERED // (k * n + size * (k + n)), 1))
    count = -(-most // rounds)
    group, start, stop = (column.reshape(rounds, count) for column in cut(sizes, size, rounds * count))

    def step(turn: Index, state: Float[Array, "..."]) -> Array:
        indices = start[turn, :, None] + jnp.arange(size)
        spare = rows + jnp.arange(count * size).reshape(count, size)
        return visit(state, group[turn], jnp.where(indices < stop[turn, :, None], indices, spare))

    if rounds == 1:  # A loop of unknown length makes the GPU wait for its host.
        return step(jnp.int32(0), state)
    with _work.trips(min(expected_tiles(rows, len(sizes), size) / count + 0.5, rounds)):
        return jax.lax.fori_loop(0, (start[:, 0] < stop[:, 0]).sum(), step, state)


def _take(x: Float[Array, "rows _"], indices: Int[Array, "tiles size"]) -> Array:
    return x.at[indices].get(mode="fill", fill_value=0)


def by_row(x: Rows, weights: Weights, sizes: Sizes, options: Options, transposed: bool) -> Products:
    def visit(out: Products, groups: Int[Array, "tiles"], indices: Int[Array, "tiles size"]) -> Array:
        subscripts = "tmk,tnk->tmn" if transposed else "tmk,tkn->tmn"
        part = product(subscripts, _take(x, indices), weights[groups], options.precision).astype(out.dtype)
        return out.at[indices].set(part, mode="drop", unique_indices=True)

    n = weights.shape[1 if transposed else 2]
    return _sweep(visit, len(x), x.shape[1], n, sizes, jnp.zeros((len(x), n), options.dtype))


def by_group(x: Rows, d_out: Products, sizes: Sizes, options: Options) -> Weights:
    def visit(total: Weights, groups: Int[Array, "tiles"], indices: Int[Array, "tiles size"]) -> Array:
        part = product("tmk,tmn->tkn", _take(x, indices), _take(d_out, indices), options.precision)
        return total.at[groups].add(part, indices_are_sorted=True)

    (rows, k), n = x.shape, d_out.shape[1]
    return _sweep(visit, rows, k, n, sizes, jnp.zeros((len(sizes), k, n), wide(x))).astype(options.dtype)
