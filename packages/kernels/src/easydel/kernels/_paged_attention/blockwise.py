"""Paged attention in plain JAX: one loop over blocks of keys, whose length is known only at run time."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._arrays import Index, cap, pad_to, product, wide
from .pages import Pool
from .problem import FLOOR, Indices, Operands, Options, Result, span, visible

CPU_BLOCK, ACCELERATOR_BLOCK = 128, 512  # keys
TILE = 64  # tokens
_FEW_QUERIES = 4

Sums = tuple[Array, Array, Array]  # The arguments of `Result.of`

# Wrapping negative indices round would cost a kernel for each of them.
_at = functools.partial(jax.lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
_put = functools.partial(jax.lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)


def attend(operands: Operands, options: Options) -> Result:
    rows, heads, queries, _ = operands.q.shape
    operands = _in_tiles(operands, options.group)
    shape, dtype = operands.q.shape[:3], wide(operands.q)
    sums = jnp.full(shape, FLOOR, dtype), jnp.zeros(shape, dtype), jnp.zeros((*shape, options.value_dim), dtype)
    walk = _row_by_row if options.device.backend == "cpu" else _all_rows_at_once

    def in_rows(x: Float[Array, "tiles kv_heads ..."]) -> Array:
        return x.reshape(rows, -1, *x.shape[1:]).swapaxes(1, 2).reshape(rows, heads, -1, *x.shape[3:])[:, :, :queries]

    return jax.tree.map(in_rows, Result.of(*walk(operands, options, sums)))


def _in_tiles(operands: Operands, group: int) -> Operands:
    """A long row becomes several, each of which skips the keys that only the others see."""
    q, pages, table, held, counts = operands
    if q.shape[2] <= (queries := TILE * group):
        return operands
    q = pad_to(q, queries, 2).reshape(*q.shape[:2], -1, queries, q.shape[3]).swapaxes(1, 2)
    starts = TILE * jnp.arange(q.shape[1], dtype=jnp.int32)
    held, counts = held[:, None] + starts, jnp.clip(counts[:, None] - starts, 0, TILE)
    return Operands(q.reshape(-1, *q.shape[2:]), pages, table.repeat(len(starts), 0), held.ravel(), counts.ravel())


def _row_by_row(operands: Operands, options: Options, sums: Sums) -> Sums:
    """For a CPU, which reads a slice much faster than it gathers. Each live block of each row is one step."""
    q, pages, table, held, counts = operands
    size = pages.keys.shape[2]
    block = min(size, CPU_BLOCK)
    start, stop = span(held, counts, options.window)
    last = (stop + block - 1) // block
    ends = jnp.cumsum(last - start // block)
    plan = jnp.stack([last - ends, held, counts], 1)

    def visit(step: Index, sums: Sums) -> Sums:
        row = (ends <= step).sum(dtype=jnp.int32)
        shift, held, count = _at(plan, row)
        place = (step + shift) * block
        page = _at(table.ravel(), row * table.shape[1] + jax.lax.div(place, jnp.int32(size)))

        def read(pool: Pool) -> Array:
            corner = page, jnp.int32(0), place & (size - 1), jnp.int32(0)
            sizes = 1, pool.shape[1], block, pool.shape[3]
            return jax.lax.dynamic_slice(pool, corner, sizes, allow_negative_indices=False)[0]

        own = Operands(_at(q, row), jax.tree.map(read, pages), table, held, count)
        added = _add_block(own, options, place + jnp.arange(block), jax.tree.map(lambda x: _at(x, row), sums))
        return jax.tree.map(lambda whole, x: _put(whole, x, row), sums, added)

    return jax.lax.fori_loop(0, ends[-1], visit, sums)


def _all_rows_at_once(operands: Operands, options: Options, sums: Sums) -> Sums:
    """For an accelerator, where steps must be few and large. There are as many as the longest row needs."""
    q, pages, table, held, counts = operands
    size = pages.keys.shape[2]
    per_step = min(max(ACCELERATOR_BLOCK // size, 1), table.shape[1])
    start, stop = span(held, counts, options.window)
    first = start // size

    def visit(step: Index, sums: Sums) -> Sums:
        entry = first[:, None] + step * per_step
        ids = jnp.take_along_axis(table, entry + jnp.arange(per_step), 1, mode="clip")

        def read(pool: Pool) -> Array:
            return pool.at[ids].get(mode="clip").swapaxes(1, 2).reshape(*q.shape[:2], -1, pool.shape[3])

        own = Operands(q, jax.tree.map(read, pages), table, held, counts)
        return jax.vmap(_add_block, (0, None, 0, 0))(own, options, entry * size + jnp.arange(per_step * size), sums)

    return jax.lax.fori_loop(0, -((first * size - stop).min() // (per_step * size)), visit, sums)


def _add_block(row: Operands, options: Options, places: Indices, sums: Sums) -> Sums:
    """One row's sums, with one more block. Its `pages` are that block alone, as [kv_heads, places, channels]."""
    (q, block, _, held, count), (old_peak, total, weighted) = row, sums
    start, stop = span(held, count, options.window)
    k = block.decode(block.keys, q.dtype)
    v = (k if block.values is None else block.decode(block.values, q.dtype))[..., : options.value_dim]
    v = jnp.where(((start <= places) & (places < stop))[:, None], v, 0)  # A weight of zero would not hide a NaN.

    streamed = options.device.backend == "cpu" and q.shape[1] <= _FEW_QUERIES
    scores = _streamed(q[:, :, None], k[:, None], 3) if streamed else product("hqd,hkd->hqk", q, k, options.precision)
    seen = visible(jnp.arange(q.shape[1])[:, None] // options.group, places, held, count, options.window)
    scores = jnp.where(seen, cap(scores * options.scale, options.softcap), -jnp.inf)
    peak = jnp.maximum(old_peak, scores.max(-1))
    weights, decay = jnp.exp(scores - peak[..., None]), jnp.exp(old_peak - peak)
    if streamed:
        part = _streamed(weights[..., None], v[:, None], 2)
    else:
        part = product("hqk,hkd->hqd", weights.astype(q.dtype), v, options.precision)
    return peak, total * decay + weights.sum(-1), weighted * decay[..., None] + part


def _streamed(a: Float[Array, "..."], b: Float[Array, "..."], axis: int) -> Array:
    """`(a * b).sum(axis)`, in a form for which XLA on a CPU reads `b` straight from the cache, a vector at a time.

    It would first copy the operands of a product, or of a sum that it recognized, for a library to work on.
    """
    terms = math.gcd(a.shape[axis], 8)  # Few enough to be unrolled
    a, b = (x.astype(wide(x)).reshape(*x.shape[:axis], terms, -1, *x.shape[axis + 1 :]) for x in (a, b))
    return jax.lax.reduce(a * b, jnp.zeros((), a.dtype), lambda x, y: x - jnp.negative(y), (axis,)).sum(axis)
