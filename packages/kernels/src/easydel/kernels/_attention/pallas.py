"""Our flash attention for TPUs. Unlike splash it plans its blocks at run time, from documents, window and offset.

Scores are held as [keys, queries], so whatever belongs to a query lies along the lanes and needs no padding:

    q, out and their gradients   [batch, heads, dim, queries]
    k, v and their gradients     [batch, heads, keys, dim]
    lse, delta                   [batch, heads, 1, queries]
    rules                        [batch, 1, 3, queries]: each query's first key, last key and segment
    kv_segments                  [batch, 1, keys, 1]

A program owns one block of queries (or of keys, for dk and dv), and its last grid axis walks the blocks that it meets.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Float

from .._arrays import Index, cap, cap_gradient, even_block, pad_to, pallas_precision
from .problem import Mask, Operands, Options, PerQuery, Result, live_span

BLOCK = 512


def obstacle(operands: Operands, mask: Mask, options: Options) -> str | None:
    """Why this kernel can't take the call, if it can't."""
    q, _, v, bias, _ = operands
    if q.dtype not in (jnp.bfloat16, jnp.float32):
        return f"takes bfloat16 or float32, not {q.dtype}"
    if bias is not None:
        return "takes no bias"
    if max(q.shape[-1], v.shape[-1]) > 512:
        return f"takes head sizes up to 512, not {q.shape[-1]} and {v.shape[-1]}"
    return None


class _Launcher:
    """The blocks, the schedule and the scores that the three kernels share."""

    def __init__(self, operands: Operands, mask: Mask, options: Options) -> None:
        q, k, v, _, _ = operands
        limit = BLOCK if max(q.shape[3], v.shape[3]) * q.dtype.itemsize <= 512 else max(BLOCK // 2, 128)
        self.q_block, self.k_block = even_block(q.shape[1], limit, 128), even_block(k.shape[1], limit, 128)
        self.options, self.group = options, q.shape[2] // k.shape[2]
        q_segments, kv_segments = mask.padded_segments(q, k, self.q_block, self.k_block)
        self.live = mask.live_blocks(q_segments, kv_segments, self.q_block, self.k_block)
        self.q, self.rules = self.along_lanes(q), mask.rules(q_segments)[:, None]
        self.k, self.v = (pad_to(x, self.k_block, 1).swapaxes(1, 2) for x in (k, v))
        self.kv_segments = kv_segments[:, None, :, None]

    def along_lanes(self, x: Float[Array, "batch length heads _"]) -> Array:
        """To [batch, heads, dim, length]."""
        return pad_to(x, self.q_block, 1).transpose(0, 2, 3, 1)

    def dot(self, a: Float[Array, "_ _"], b: Float[Array, "_ _"], a_axis: int = 1, b_axis: int = 0) -> Array:
        dtype = self.q.dtype
        precision = pallas_precision(dtype, self.options.precision)
        axes = ((a_axis,), (b_axis,)), ((), ())
        return jax.lax.dot_general(
            a.astype(dtype), b.astype(dtype), axes, precision, preferred_element_type=jnp.float32
        )

    def scores(self, q: Any, rules: Any, k: Any, kv_segments: Any, key_block: Index) -> tuple[Array, Array]:
        """A block's scores before and after the mask."""
        capped = cap(self.dot(k[...], q[...]) * self.options.scale, self.options.softcap)
        keys = key_block * self.k_block + jax.lax.broadcasted_iota(jnp.int32, capped.shape, 0)
        visible = (rules[0:1, :] <= keys) & (keys <= rules[1:2, :]) & (rules[2:3, :] == kv_segments[...])
        return capped, jnp.where(visible, capped, -jnp.inf)

    def d_scores(self, blocks: tuple, key_block: Index) -> tuple[Array, Array]:
        """A block's softmax, and the gradient of its scaled products."""
        q, rules, d_out, lse, delta, k, kv_segments, v = blocks
        capped, scores = self.scores(q, rules, k, kv_segments, key_block)
        weights = jnp.exp(scores - lse[...])
        d_capped = weights * (self.dot(v[...], d_out[...]) - delta[...])
        return weights, cap_gradient(d_capped, capped, self.options.softcap)

    def launch(
        self,
        visit: Callable[..., None],
        finish: Callable[..., None],
        per_query: list[Array],
        outputs: list[Any],
        sums: list[tuple[int, int]],
        by_key: bool = False,
    ) -> list[Array]:
        """Calls `visit(blocks, key_block, *sums)` on each block that is met, then `finish(blocks, *outputs, *sums)`.

        `blocks` are those of q, rules, `per_query`, k, kv_segments and v. `sums` are float32, and start at zero.
        """
        first, stop = live_span(self.live.mT if by_key else self.live)
        (batch, owners), others = first.shape, self.live.shape[1 if by_key else 2]
        counts, members = jnp.maximum(stop - first, 0), self.group if by_key else 1

        def met(row: Index, own: Index, step: Index, first: Any, counts: Any) -> Array:
            """Past the end of a span this stays at its last block, which is then not fetched again."""
            at = row * owners + own
            return jnp.clip(first[at] + jnp.minimum(step, counts[at] - 1), 0, others - 1)

        def spec(x: Any, of_queries: bool) -> pl.BlockSpec:
            def index(row: Index, head: Index, own: Index, member: Index, step: Index, *span: Any) -> tuple:
                block = own if of_queries != by_key else met(row, own, step, *span)
                if of_queries:
                    return row, head * members + member if x.shape[1] > 1 else 0, 0, block
                return row, jax.lax.div(head, self.group // members) if x.shape[1] > 1 else 0, block, 0

            shape = (x.shape[2], self.q_block) if of_queries else (self.k_block, x.shape[3])
            return pl.BlockSpec((None, None, *shape), index)

        queries, keys = [self.q, self.rules, *per_query], [self.k, self.kv_segments, self.v]

        def kernel(first: Any, counts: Any, *refs: Any) -> None:
            blocks, results, totals = refs[: len(queries) + 3], refs[len(queries) + 3 : -len(sums)], refs[-len(sums) :]
            row, own, member, step = map(pl.program_id, (0, 2, 3, 4))
            is_last = (member == members - 1) & (step == pl.num_programs(4) - 1)

            @pl.when((member == 0) & (step == 0))
            def start() -> None:
                for total in totals:
                    total[...] = jnp.zeros(total.shape, jnp.float32)

            key_block = own if by_key else met(row, own, step, first, counts)
            pl.when(step < counts[row * owners + own])(functools.partial(visit, blocks, key_block, *totals))
            pl.when(is_last)(functools.partial(finish, blocks, *results, *totals))

        grid = pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            grid=(batch, self.q.shape[1] // members, owners, members, jnp.maximum(counts.max(), 1)),
            in_specs=[*(spec(x, True) for x in queries), *(spec(x, False) for x in keys)],
            out_specs=[spec(x, not by_key) for x in outputs],
            scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in sums],
        )
        call = pl.pallas_call(
            kernel,
            [ShapeDtypeStruct(x.shape, x.dtype) for x in outputs],
            grid_spec=grid,
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel",) * 3 + ("arbitrary",) * 2),
            interpret=self.options.interpret,
            name=visit.__name__,
        )
        # Under `jit` a call whose results were saved is dropped from the recomputation.
        return jax.jit(call)(first.ravel(), counts.ravel(), *queries, *keys)


def forward(operands: Operands, mask: Mask, options: Options) -> tuple[Result, PerQuery]:
    q, _, v, _, sinks = operands
    launcher = _Launcher(operands, mask, options)
    batch, heads, _, queries = launcher.q.shape
    floor = float(jnp.finfo(jnp.float32).min)  # Being finite, it keeps a fully masked row at zero rather than NaN.

    def attention_forward(blocks: tuple, key_block: Index, peak: Any, total: Any, result: Any) -> None:
        q, rules, _, k, kv_segments, v = blocks
        _, scores = launcher.scores(q, rules, k, kv_segments, key_block)
        old_peak = jnp.where(total[...] == 0, floor, peak[...])
        peak[...] = new_peak = jnp.maximum(old_peak, scores.max(0, keepdims=True))
        weights, decay = jnp.exp(scores - new_peak), jnp.exp(old_peak - new_peak)
        total[...] = decay * total[...] + weights.sum(0, keepdims=True)
        result[...] = decay * result[...] + launcher.dot(v[...], weights, a_axis=0)

    def finish(blocks: tuple, out: Any, lse: Any, peak: Any, total: Any, result: Any) -> None:
        # A sink is a key without a value.
        sink, old_peak = blocks[2][...], jnp.where(total[...] == 0, floor, peak[...])
        new_peak = jnp.maximum(old_peak, sink)
        decay = jnp.exp(old_peak - new_peak)
        whole = decay * total[...] + jnp.exp(sink - new_peak)
        whole = jnp.where(whole == 0, 1, whole)
        out[...], lse[...] = (result[...] * (decay / whole)).astype(out.dtype), new_peak + jnp.log(whole)

    per_query = ShapeDtypeStruct((batch, heads, 1, queries), jnp.float32)
    outputs = [ShapeDtypeStruct((batch, heads, v.shape[3], queries), q.dtype), per_query]
    sunk = jnp.full(per_query.shape, -jnp.inf if sinks is None else sinks[:, None, None], jnp.float32)
    sums = [(size, launcher.q_block) for size in (1, 1, v.shape[3])]
    out, lse = launcher.launch(attention_forward, finish, [sunk], outputs, sums)
    return out.transpose(0, 3, 1, 2)[:, : q.shape[1]], lse[:, :, 0, : q.shape[1]]


def backward(
    operands: Operands, mask: Mask, options: Options, d_out: Result, lse: PerQuery, delta: PerQuery
) -> Operands:
    q, k, v, _, _ = operands
    launcher = _Launcher(operands, mask, options)

    def attention_dq(blocks: tuple, key_block: Index, dq: Any) -> None:
        *_, k, _, _ = blocks
        dq[...] += launcher.dot(k[...], launcher.d_scores(blocks, key_block)[1], a_axis=0)

    def attention_dk_dv(blocks: tuple, key_block: Index, dk: Any, dv: Any) -> None:
        q, _, d_out, *_ = blocks
        weights, d_scores = launcher.d_scores(blocks, key_block)
        dk[...] += launcher.dot(d_scores, q[...], b_axis=1)
        dv[...] += launcher.dot(weights, d_out[...], b_axis=1)

    def finish_dq(blocks: tuple, dq: Any, total: Any) -> None:
        dq[...] = (total[...] * options.scale).astype(dq.dtype)

    def finish_dk_dv(blocks: tuple, dk: Any, dv: Any, k_total: Any, v_total: Any) -> None:
        dk[...], dv[...] = (k_total[...] * options.scale).astype(dk.dtype), v_total[...].astype(dv.dtype)

    per_query = [launcher.along_lanes(d_out), *(pad_to(x, launcher.q_block, 2)[:, :, None] for x in (lse, delta))]
    (dq,) = launcher.launch(attention_dq, finish_dq, per_query, [launcher.q], [(q.shape[3], launcher.q_block)])
    sums = [(launcher.k_block, x.shape[3]) for x in (k, v)]
    dk, dv = launcher.launch(attention_dk_dv, finish_dk_dv, per_query, [launcher.k, launcher.v], sums, by_key=True)
    dk, dv = (x.swapaxes(1, 2)[:, : k.shape[1]] for x in (dk, dv))
    return Operands(dq.transpose(0, 3, 1, 2)[:, : q.shape[1]], dk, dv, None, None)
