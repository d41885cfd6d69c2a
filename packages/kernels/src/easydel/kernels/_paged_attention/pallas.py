"""Paged attention for TPUs. A tile is a block of one row's queries; the grid walks the live pages of tile after tile.

So no step is idle however much the rows differ, and a tile's first page is fetched during the last one's work.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float

from .._arrays import Index, cap, dividing_block, even_block, pad_to, pallas_precision
from .problem import FLOOR, Operands, Options, Result, query_spans, visible

BLOCK = 256  # queries
_VECTORS = 2**18  # The elements of a step's queries, or of its keys: a few of each must fit in VMEM.
_LARGEST_TABLE = 2**16  # It is kept in scalar memory.


def obstacle(operands: Operands, options: Options) -> str | None:
    """Why this kernel can't take the call, if it can't."""
    q, pages, table, _, _ = operands
    size, cached = pages.keys.shape[2], pages.keys.dtype
    if q.dtype not in (jnp.bfloat16, jnp.float32):
        return f"takes bfloat16 or float32, not {q.dtype}"
    if not options.interpret:
        if cached not in (jnp.bfloat16, jnp.float32, jnp.float8_e4m3fn, jnp.float8_e5m2):
            return f"takes no cache of {cached}"
        if size < (least := 32 // cached.itemsize):
            return f"takes pages of at least {least} tokens in {cached}, not {size}"
    if size * (width := max(q.shape[3], options.value_dim)) > _VECTORS:
        return f"takes pages of up to {_VECTORS:,} elements a head, not {size} x {width}"
    if table.size > _LARGEST_TABLE:
        return f"takes tables of up to {_LARGEST_TABLE:,} entries, not {table.size:,}"
    return None


def attend(operands: Operands, options: Options) -> Result:
    q, pages, table, held, counts = operands
    (rows, heads, queries, dim), size = q.shape, pages.keys.shape[2]
    pools, block = jax.tree.leaves(pages), even_block(queries, BLOCK, 16)
    together = dividing_block(heads, max(_VECTORS // (max(block, size) * max(dim, options.value_dim, size)), 1), 1)
    start, stop = query_spans(operands, options, block)
    blocks, start, stop = start.shape[1], start.ravel(), stop.ravel()
    # An empty tile has one step too, which writes its zeros.
    ends = jnp.cumsum(jnp.maximum((stop + size - 1) // size - start // size, 1))
    begins = jnp.pad(ends[:-1], (1, 0))

    def locate(step: Index, begins: Any, start: Any) -> tuple[Any, ...]:
        """A step's tile, by binary search; that tile's row and block; and the step's entry in the table."""
        tile: Array = jnp.int32(0)
        for bit in reversed(range((len(ends) - 1).bit_length())):
            further = jnp.minimum(tile + (1 << bit), len(ends) - 1)
            tile = jnp.where(begins[further] <= step, further, tile)
        entry = jax.lax.div(start[tile], size) + step - begins[tile]
        return tile, jax.lax.div(tile, blocks), jax.lax.rem(tile, blocks), entry

    def of_queries(width: int) -> pl.BlockSpec:
        def index(head: Index, step: Index, begins: Any, start: Any, *_: Any) -> tuple:
            _, row, own, _ = locate(step, begins, start)
            return row, head, own, 0

        return pl.BlockSpec((None, together, block, width), index)

    def page(head: Index, step: Index, begins: Any, start: Any, entries: Any, *_: Any) -> tuple:
        _, row, _, entry = locate(step, begins, start)
        return entries[row * table.shape[1] + entry], head, 0, 0

    def dot(subscripts: str, a: Float[Array, "_ _ _"], b: Float[Array, "_ _ _"]) -> Array:
        a, b, precision = a.astype(q.dtype), b.astype(q.dtype), pallas_precision(q.dtype, options.precision)
        return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)

    def kernel(begins: Any, start: Any, _: Any, stop: Any, held: Any, counts: Any, *refs: Any) -> None:
        tokens, q, *cached, peak, total, weighted = refs
        tile, row, _, entry = locate(step := pl.program_id(1), begins, start)

        @pl.when(step == begins[tile])
        def begin() -> None:
            for sums, value in (peak, FLOOR), (total, 0), (weighted, 0):
                sums[...] = jnp.full(sums.shape, value, jnp.float32)

        def places(shape: tuple[int, ...], axis: int) -> Array:
            return entry * size + jax.lax.broadcasted_iota(jnp.int32, shape, axis)

        scores = cap(dot("hqd,hkd->hqk", q[...], cached[0][...]) * options.scale, options.softcap)
        own = jnp.broadcast_to(tokens[...], scores.shape)
        seen = visible(own, places(scores.shape, 2), held[row], counts[row], options.window)
        scores = jnp.where(seen, scores, -jnp.inf)
        new_peak = jnp.maximum(peak[...], scores.max(2, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(peak[...] - new_peak)
        # A weight of zero would not hide a NaN. Older TPUs select only among 32-bit values.
        v = cached[-1][...].astype(jnp.float32)[..., : weighted.shape[2]]
        v = jnp.where((start[tile] <= places(v.shape, 1)) & (places(v.shape, 1) < stop[tile]), v, 0)
        peak[...], total[...] = new_peak, decay * total[...] + weights.sum(2, keepdims=True)
        weighted[...] = decay * weighted[...] + dot("hqk,hkd->hqd", weights, v)

    widths = 1, 1, min(options.value_dim + -options.value_dim % 128, pools[-1].shape[3])
    grid = pltpu.PrefetchScalarGridSpec(
        num_scalar_prefetch=6,
        grid=(heads // together, ends[-1]),
        in_specs=[
            pl.BlockSpec((block, 1), lambda _, step, begins, start, *rest: (locate(step, begins, start)[2], 0)),
            of_queries(dim),
            *(pl.BlockSpec((None, together, *pool.shape[2:]), page) for pool in pools),
        ],
        out_specs=[of_queries(width) for width in widths],
    )
    call = pl.pallas_call(
        kernel,
        [ShapeDtypeStruct((rows, heads, blocks * block, width), jnp.float32) for width in widths],
        grid_spec=grid,
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=options.interpret,
        name="paged_attention",
    )
    tokens = jnp.arange(blocks * block, dtype=jnp.int32)[:, None] // options.group
    if options.interpret:  # The cache may have been laid out for a CPU.
        pools = [pool.view(pages.contents.dtype) for pool in pools]
    sums = call(begins, start, table.ravel(), stop, held, counts, tokens, pad_to(q, block, 2), *pools)
    peak, total, weighted = (x[:, :, :queries, : options.value_dim] for x in sums)
    return Result.of(peak[..., 0], total[..., 0], weighted)
