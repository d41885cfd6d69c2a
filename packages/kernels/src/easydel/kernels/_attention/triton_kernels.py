"""Flash attention in Triton. `triton.py` prepares the arguments.

All arrays are contiguous and padded to whole blocks, so no load or store is masked:

    q, k, v, out and their gradients   [batch, length, heads, dim]
    lse, delta                         [batch, heads, queries]
    rules                              [batch, 3, queries]: each query's first key, last key and segment
    kv_segments                        [batch, keys]
    spans                              [batch, blocks, 2]: the range of the other side's blocks that a block meets

A program owns one block of OWN queries (or keys, for dk and dv) and walks the other side in steps of STEP.
"""

import triton
import triton.language as tl

from .._triton import cap, cap_gradient


@triton.jit
def _rows(
    x: tl.tensor, row: tl.tensor, head: tl.tensor, at: tl.tensor,
    LENGTH: tl.constexpr, HEADS: tl.constexpr, DIM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Pointers to x[row, at, head, :]."""
    if LENGTH * HEADS * DIM >= 2**31:
        at = at.to(tl.int64)
    return x + (row * LENGTH * HEADS + head) * DIM + (at[:, None] * (HEADS * DIM) + tl.arange(0, DIM)[None, :])


@triton.jit
def _place(spans: tl.tensor, OWN: tl.constexpr, BACKWARDS: tl.constexpr) -> tuple:
    """This program's row, head and indices, and its range of steps. Blocks with the most work start first."""
    block, head, row = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64)
    if BACKWARDS:
        block = tl.num_programs(0) - 1 - block
    spans += (row * tl.num_programs(0) + block) * 2
    return row, head, block * OWN + tl.arange(0, OWN), tl.load(spans), tl.load(spans + 1)


@triton.jit
def _scores(
    left: tl.tensor, right: tl.tensor, bias: tl.tensor, rules: tl.tensor, kv_segments: tl.tensor,
    row: tl.tensor, head: tl.tensor, queries: tl.tensor, keys: tl.tensor,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, SCALE: tl.constexpr, SOFTCAP: tl.constexpr, BIAS: tl.constexpr,
    PRECISION: tl.constexpr,
) -> tuple:  # fmt: skip
    """left @ right.T, before and after the bias and the mask. `queries` and `keys` broadcast to its shape."""
    capped = cap(_dot(left, tl.trans(right), None, PRECISION) * SCALE, SOFTCAP)
    scores = capped
    if BIAS is not None:
        scores += tl.load(bias + row * BIAS[0] + head * BIAS[1] + queries.to(tl.int64) * BIAS[2] + keys * BIAS[3])
    rules += row * 3 * QUERIES
    visible = (tl.load(rules + queries) <= keys) & (keys <= tl.load(rules + QUERIES + queries))
    visible &= tl.load(rules + 2 * QUERIES + queries) == tl.load(kv_segments + row * KEYS + keys)
    return capped, tl.where(visible, scores, float("-inf"))


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """total + a @ b, in the type of `b`."""
    return tl.dot(a.to(b.dtype), b, total, input_precision=PRECISION)


@triton.jit
def attention_forward(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, bias: tl.tensor, rules: tl.tensor, kv_segments: tl.tensor,
    spans: tl.tensor, sinks: tl.tensor, out: tl.tensor, lse: tl.tensor,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, V_DIM: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, BIAS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    row, head, queries, first, stop = _place(spans, OWN, True)
    q_block = tl.load(_rows(q, row, head, queries, QUERIES, HEADS, DIM))
    # A sink is a key without a value; it is -inf where there is none. The floor keeps a masked row from NaN.
    sink = tl.zeros([OWN], tl.float32) + tl.load(sinks + head)
    peak = tl.maximum(sink, -3e38)
    total = tl.exp(sink - peak)
    result = tl.zeros([OWN, V_DIM], tl.float32)
    for step in range(first, stop):
        keys = step * STEP + tl.arange(0, STEP)
        k_block = tl.load(_rows(k, row, head // GROUP, keys, KEYS, HEADS // GROUP, DIM))
        v_block = tl.load(_rows(v, row, head // GROUP, keys, KEYS, HEADS // GROUP, V_DIM))
        _, scores = _scores(
            q_block, k_block, bias, rules, kv_segments, row, head, queries[:, None], keys[None, :],
            QUERIES, KEYS, SCALE, SOFTCAP, BIAS, PRECISION,
        )  # fmt: skip
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        result = _dot(weights, v_block, result * decay[:, None], PRECISION)
        peak, total = new_peak, total * decay + tl.sum(weights, 1)
    total = tl.where(total == 0, 1.0, total)
    tl.store(_rows(out, row, head, queries, QUERIES, HEADS, V_DIM), result / total[:, None])
    tl.store(lse + (row * HEADS + head) * QUERIES + queries, peak + tl.log(total))


@triton.jit
def attention_dq(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, bias: tl.tensor, rules: tl.tensor, kv_segments: tl.tensor,
    spans: tl.tensor, d_out: tl.tensor, lse: tl.tensor, delta: tl.tensor, dq: tl.tensor, d_bias: tl.tensor,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, V_DIM: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, BIAS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """With a bias, also writes the live blocks of `d_bias` [batch, heads, queries, keys]."""
    row, head, queries, first, stop = _place(spans, OWN, True)
    q_block = tl.load(_rows(q, row, head, queries, QUERIES, HEADS, DIM))
    d_out_block = tl.load(_rows(d_out, row, head, queries, QUERIES, HEADS, V_DIM))
    flat = (row * HEADS + head) * QUERIES + queries[:, None]
    own_lse, own_delta = tl.load(lse + flat), tl.load(delta + flat)
    result = tl.zeros([OWN, DIM], tl.float32)
    for step in range(first, stop):
        keys = step * STEP + tl.arange(0, STEP)
        k_block = tl.load(_rows(k, row, head // GROUP, keys, KEYS, HEADS // GROUP, DIM))
        v_block = tl.load(_rows(v, row, head // GROUP, keys, KEYS, HEADS // GROUP, V_DIM))
        capped, scores = _scores(
            q_block, k_block, bias, rules, kv_segments, row, head, queries[:, None], keys[None, :],
            QUERIES, KEYS, SCALE, SOFTCAP, BIAS, PRECISION,
        )  # fmt: skip
        d_scores = tl.exp(scores - own_lse) * (_dot(d_out_block, tl.trans(v_block), None, PRECISION) - own_delta)
        if BIAS is not None:
            tl.store(d_bias + flat * KEYS + keys[None, :], d_scores)
        result = _dot(cap_gradient(d_scores, capped, SOFTCAP), k_block, result, PRECISION)
    tl.store(_rows(dq, row, head, queries, QUERIES, HEADS, DIM), result * SCALE)


@triton.jit
def attention_dk_dv(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, bias: tl.tensor, rules: tl.tensor, kv_segments: tl.tensor,
    spans: tl.tensor, d_out: tl.tensor, lse: tl.tensor, delta: tl.tensor, dk: tl.tensor, dv: tl.tensor,
    QUERIES: tl.constexpr, KEYS: tl.constexpr, HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, V_DIM: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
    SCALE: tl.constexpr, SOFTCAP: tl.constexpr, BIAS: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """Scores are transposed here. One program sums over all the query heads of its key head, so it needs no atomics."""
    row, kv_head, keys, first, stop = _place(spans, OWN, False)
    k_block = tl.load(_rows(k, row, kv_head, keys, KEYS, HEADS // GROUP, DIM))
    v_block = tl.load(_rows(v, row, kv_head, keys, KEYS, HEADS // GROUP, V_DIM))
    dk_block, dv_block = tl.zeros([OWN, DIM], tl.float32), tl.zeros([OWN, V_DIM], tl.float32)
    for visit in range(first * GROUP, stop * GROUP):
        head, queries = kv_head * GROUP + visit % GROUP, visit // GROUP * STEP + tl.arange(0, STEP)
        q_block = tl.load(_rows(q, row, head, queries, QUERIES, HEADS, DIM))
        d_out_block = tl.load(_rows(d_out, row, head, queries, QUERIES, HEADS, V_DIM))
        flat = (row * HEADS + head) * QUERIES + queries[None, :]
        capped, scores = _scores(
            k_block, q_block, bias, rules, kv_segments, row, head, queries[None, :], keys[:, None],
            QUERIES, KEYS, SCALE, SOFTCAP, BIAS, PRECISION,
        )  # fmt: skip
        weights = tl.exp(scores - tl.load(lse + flat))
        dv_block = _dot(weights, d_out_block, dv_block, PRECISION)
        d_scores = weights * (_dot(v_block, tl.trans(d_out_block), None, PRECISION) - tl.load(delta + flat))
        dk_block = _dot(cap_gradient(d_scores, capped, SOFTCAP), q_block, dk_block, PRECISION)
    tl.store(_rows(dk, row, kv_head, keys, KEYS, HEADS // GROUP, DIM), dk_block * SCALE)
    tl.store(_rows(dv, row, kv_head, keys, KEYS, HEADS // GROUP, V_DIM), dv_block)
