"""Paged attention for GPUs. A program takes a block of one row's queries, one key head, and a share of their keys."""

import jax.numpy as jnp
import triton
import triton.language as tl
from jax import ShapeDtypeStruct

from .. import _triton
from .._triton import cap
from .problem import Operands, Options, Result, query_spans

PROGRAMS = 512  # Keys are shared out until there are this many: about four for each of an H100's cores.
SHARE = 128  # The fewest keys that are worth a program
_MOST_SHARES = 64

# By the bytes of a key: queries in a block, keys in a step, warps and stages.
_BLOCKS = {256: (128, 64, 8, 2), 512: (64, 32, 4, 2), 1024: (32, 32, 8, 2), 2048: (16, 16, 8, 1)}


def obstacle(operands: Operands, options: Options) -> str | None:
    """Why this kernel can't take the call, if it can't."""
    q, cached = operands.q, operands.pages.keys.dtype.name
    if q.dtype.name not in _triton.DTYPES:
        return f"takes bfloat16, float16 or float32, not {q.dtype}"
    if cached not in (*_triton.DTYPES, "float8_e5m2", *["float8_e4m3fn"] * (options.device.capability >= 89)):
        return f"takes no cache of {cached} on this GPU"
    if q.shape[3] > 640 or options.value_dim > 512:
        return f"takes keys up to 640 wide and values up to 512, not {q.shape[3]} and {options.value_dim}"
    return None


def _width(size: int) -> int:
    """Triton's blocks are powers of two, and those of a product at least 16."""
    return max(16, 1 << (size - 1).bit_length())


def attend(operands: Operands, options: Options) -> Result:
    q, pages, table, held, counts = operands
    (rows, heads, queries, dim), size = q.shape, pages.keys.shape[2]
    values = pages.keys if pages.values is None else pages.values
    # Keys are multiplied in two parts, so that 576 channels cost 512 + 64 and not 1,024.
    main = _width(dim // 2 + 1)
    vector_bytes = max(main, _width(options.value_dim)) * max(q.dtype.itemsize, pages.keys.dtype.itemsize)
    own, step, warps, stages = _BLOCKS[min(max(vector_bytes, 256), 2048)]
    precision = _triton.input_precision(q.dtype, options.precision)
    # Exact products do without the tensor cores, and larger blocks of them would not fit in registers.
    own = 16 if precision == "ieee" else min(own, _width(queries))
    spans = jnp.stack(query_spans(operands, options, own), -1)
    blocks, longest = spans.shape[1], min(table.shape[1] * size, options.window + queries // options.group)
    shares = max(min(PROGRAMS // (rows * heads * blocks), longest // SHARE, _MOST_SHARES), 1)

    per_query = ShapeDtypeStruct((rows, heads, shares, queries), jnp.float32)
    peaks, totals, weighted = _triton.launch(
        paged_attention,
        (rows * blocks, shares, heads),
        [q, pages.keys, values, table, held, counts, spans],
        [per_query, per_query, ShapeDtypeStruct((*per_query.shape, options.value_dim), jnp.float32)],
        QUERIES=queries,
        HEADS=heads,
        GROUP=options.group,
        SIZE=size,
        MAX_PAGES=table.shape[1],
        DIM=dim,
        MAIN=main,
        REST=_width(dim - main) if dim > main else 0,
        V_DIM=options.value_dim,
        V_STRIDE=values.shape[3],
        V_WIDTH=_width(options.value_dim),
        LATENT=pages.values is None,
        OWN=own,
        STEP=step,
        SHARE=SHARE,
        WINDOW=options.window,
        SCALE=options.scale,
        SOFTCAP=options.softcap,
        PRECISION=precision,
        num_warps=warps if own * vector_bytes > 8192 else 4,
        num_stages=stages,
    )
    peak = peaks.max(2)
    decay = jnp.exp(peaks - peak[:, :, None])
    return Result.of(peak, (totals * decay).sum(2), (weighted * decay[..., None]).sum(2))


@triton.jit
def _load(starts: tl.tensor, live: tl.tensor, FIRST: tl.constexpr, WIDTH: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    """WIDTH channels of each vector, from FIRST on. What isn't live, or is past DIM, is zero and is never read."""
    channels = FIRST + tl.arange(0, WIDTH)[None, :]
    return tl.load(starts[:, None] + channels, live[:, None] & (channels < DIM), 0.0)


@triton.jit
def paged_attention(
    q: tl.tensor, keys: tl.tensor, values: tl.tensor, table: tl.tensor, held: tl.tensor, counts: tl.tensor,
    spans: tl.tensor, peaks: tl.tensor, totals: tl.tensor, weighted: tl.tensor,
    QUERIES: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr, SIZE: tl.constexpr, MAX_PAGES: tl.constexpr,
    DIM: tl.constexpr, MAIN: tl.constexpr, REST: tl.constexpr,
    V_DIM: tl.constexpr, V_STRIDE: tl.constexpr, V_WIDTH: tl.constexpr, LATENT: tl.constexpr,
    OWN: tl.constexpr, STEP: tl.constexpr, SHARE: tl.constexpr, WINDOW: tl.constexpr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    tile, share, shares, head = tl.program_id(0), tl.program_id(1), tl.num_programs(1), tl.program_id(2)
    blocks: tl.constexpr = (QUERIES + OWN - 1) // OWN
    row, queries = (tile // blocks).to(tl.int64), tile % blocks * OWN + tl.arange(0, OWN)
    real = queries // GROUP < tl.load(counts + row)
    own = tl.where(real, tl.load(held + row) + queries // GROUP, -1)[:, None]
    q += ((row * HEADS + head) * QUERIES + queries) * DIM
    q_main = _load(q, real, 0, MAIN, DIM)
    if REST > 0:
        q_rest = _load(q, real, MAIN, REST, DIM)

    start, stop = tl.load(spans + 2 * tile), tl.load(spans + 2 * tile + 1)
    each = tl.cdiv(stop - start, shares * SHARE) * SHARE
    start += share * each
    stop = tl.minimum(stop, start + each)
    peak = tl.full([OWN], -3e38, tl.float32)
    total, result = tl.zeros([OWN], tl.float32), tl.zeros([OWN, V_WIDTH], tl.float32)
    for first in range(start, stop, STEP):
        places = first + tl.arange(0, STEP)
        live = places < stop
        page = tl.load(table + row * MAX_PAGES + places // SIZE, live, 0).to(tl.int64)
        slots = (page * HEADS + head) * SIZE + places % SIZE
        k = _load(keys + slots * DIM, live, 0, MAIN, DIM).to(q_main.dtype)
        scores = tl.dot(q_main, tl.trans(k), input_precision=PRECISION)
        if REST > 0:
            k_rest = _load(keys + slots * DIM, live, MAIN, REST, DIM).to(k.dtype)
            scores = tl.dot(q_rest, tl.trans(k_rest), scores, input_precision=PRECISION)
        seen = live[None, :] & (places[None, :] <= own) & (own - WINDOW < places[None, :])
        scores = tl.where(seen, cap(scores * SCALE, SOFTCAP), float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        v = k if LATENT and V_WIDTH == MAIN else _load(values + slots * V_STRIDE, live, 0, V_WIDTH, V_DIM).to(k.dtype)
        result = tl.dot(weights.to(v.dtype), v, result * decay[:, None], input_precision=PRECISION)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)

    at, exists = ((row * HEADS + head) * shares + share) * QUERIES + queries, queries < QUERIES
    tl.store(peaks + at, peak, exists)
    tl.store(totals + at, total, exists)
    channels = tl.arange(0, V_WIDTH)[None, :]
    tl.store(weighted + at[:, None] * V_DIM + channels, result, exists[:, None] & (channels < V_DIM))
