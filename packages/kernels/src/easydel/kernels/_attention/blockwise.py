"""Flash attention in plain JAX: memory linear in length, and no work on blocks that are wholly masked.

A tile is one block of queries, from all heads of one or more rows. The heads that share a key head are stacked
along the query axis, so each product is one tall matrix product per key head and keys are never repeated.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike
from jaxtyping import Float

from .. import _work
from .._arrays import Index, add_at, cap, cap_gradient, even_block, pad_to, product, wide
from .problem import (
    Bias,
    Keys,
    Mask,
    Operands,
    Options,
    PerQuery,
    Queries,
    Result,
    broadcast_axes,
    live_span,
    pad_bias,
)

CPU_BLOCK = 256  # At 128, products are too small to share between threads, which costs more than finer skipping saves.


class _Tiling:
    """How one call is cut into tiles, and the scores of each."""

    def __init__(self, q: Queries, k: Keys, bias: Bias | None, mask: Mask, options: Options) -> None:
        (self.batch, queries, heads, _), (_, keys, self.kv_heads, _) = q.shape, k.shape
        self.mask, self.options, self.group = mask, options, heads // self.kv_heads
        # A CPU wants tiles that stay in cache, and then skips row by row. An accelerator wants few, large ones.
        self.rows, limit = (1, CPU_BLOCK) if options.backend == "cpu" else (self.batch, 512)
        self.q_block, self.k_block = even_block(queries, limit, 16), even_block(keys, limit, 16)
        self.q_segments, self.kv_segments = mask.padded_segments(q, k, self.q_block, self.k_block)
        live = mask.live_blocks(self.q_segments, self.kv_segments, self.q_block, self.k_block)
        _, self.q_blocks, self.k_blocks = live.shape
        live = live.reshape(-1, self.rows, self.q_blocks, self.k_blocks).any(1).reshape(-1, self.k_blocks)
        self.schedule = (jnp.arange(len(live)), *live_span(live))
        self.mean_steps = options.tiles(queries, keys, self.q_block, self.k_block) / self.q_blocks
        self.bias = None if bias is None else pad_bias(bias, self.q_block, self.k_block)

    def cut(self, x: Float[Array, "batch length heads _"], block: int) -> Array:
        """To [tiles, rows * kv_heads, group * block, dim]."""
        # A CPU widens bf16 anyway: better once here than for each product.
        x = pad_to(x.astype(wide(x)) if self.options.backend == "cpu" else x, block, 1)
        _, length, heads, dim = x.shape
        x = x.reshape(-1, self.rows, length // block, block, heads, dim).transpose(0, 2, 1, 4, 3, 5)
        return x.reshape(-1, self.rows * self.kv_heads, heads // self.kv_heads * block, dim)

    def join(
        self,
        x: Float[Array, "tiles h q dim"],
        block: int,
        like: Float[Array, "batch length heads _"],
        dtype: DTypeLike | None = None,
    ) -> Array:
        """The inverse of `cut`, to the length and heads of `like`, and by default to its type."""
        _, length, heads, _ = like.shape
        x = x.reshape(self.batch // self.rows, -1, self.rows, heads, block, x.shape[-1]).transpose(0, 2, 1, 4, 3, 5)
        return x.reshape(self.batch, -1, heads, x.shape[-1])[:, :length].astype(dtype or like.dtype)

    def per_query(self, per_head: Float[Array, "heads"]) -> Array:
        """A value for each query of a tile."""
        return jnp.tile(jnp.repeat(per_head, self.q_block), self.rows).reshape(self.rows * self.kv_heads, -1, 1)

    def key_tile(self, tile: Index, step: Index) -> Array:
        return tile // self.q_blocks * self.k_blocks + step

    def corner(self, tile: Index, step: Index) -> tuple[Array, int, Array, Array]:
        """Where a block of scores starts in [batch, heads, queries, keys]."""
        return tile // self.q_blocks * self.rows, 0, tile % self.q_blocks * self.q_block, step * self.k_block

    def by_head(self, scores: Float[Array, "_ q_block k_block"]) -> Array:
        return scores.reshape(self.rows, -1, self.q_block, self.k_block)

    def scores(
        self, q: Float[Array, "h q dim"], k: Float[Array, "h k dim"], tile: Index, step: Index
    ) -> tuple[Array, Array]:
        """A block's scores before and after the bias and the mask."""
        capped = cap(product("hqd,hkd->hqk", q, k, self.options.precision) * self.options.scale, self.options.softcap)
        scores = self.by_head(capped)
        row, _, query, key = corner = self.corner(tile, step)
        if self.bias is not None:
            # Starts are clamped, so an axis that is broadcast is read at 0.
            scores += jax.lax.dynamic_slice(self.bias, corner, tuple(map(min, self.bias.shape, scores.shape)))
        visible = self.mask.visible(
            query + jnp.arange(self.q_block),
            key + jnp.arange(self.k_block),
            jax.lax.dynamic_slice(self.q_segments, (row, query), (self.rows, self.q_block)),
            jax.lax.dynamic_slice(self.kv_segments, (row, key), (self.rows, self.k_block)),
        )
        return capped, jnp.where(visible[:, None], scores, -jnp.inf).reshape(capped.shape)


def forward(operands: Operands, mask: Mask, options: Options) -> tuple[Result, PerQuery]:
    q, k, v, bias, sinks = operands
    tiling = _Tiling(q, k, bias, mask, options)
    q_tiles, k_tiles, v_tiles = tiling.cut(q, tiling.q_block), *(tiling.cut(x, tiling.k_block) for x in (k, v))
    zeros = jnp.zeros((*q_tiles.shape[1:3], 1), wide(q))
    # The finite floor keeps a fully masked row at zero rather than NaN. A sink is a key without a value.
    floor = zeros + jnp.finfo(zeros.dtype).min
    peak = floor if sinks is None else jnp.maximum(floor, tiling.per_query(sinks))
    total = zeros if sinks is None else jnp.exp(tiling.per_query(sinks) - peak)
    start = peak, total, jnp.zeros((*q_tiles.shape[1:3], v.shape[-1]), zeros.dtype)

    def attend_tile(inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        q_tile, tile, first, stop = inputs

        def add_keys(step: Index, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            old_peak, total, out = state
            keys = tiling.key_tile(tile, step)
            _, scores = tiling.scores(q_tile, k_tiles[keys], tile, step)
            peak = jnp.maximum(old_peak, scores.max(-1, keepdims=True))
            weights, decay = jnp.exp(scores - peak), jnp.exp(old_peak - peak)
            out = decay * out + product("hqk,hkd->hqd", weights.astype(v_tiles.dtype), v_tiles[keys], options.precision)
            return peak, decay * total + weights.sum(-1, keepdims=True), out

        with _work.trips(tiling.mean_steps):
            peak, total, out = jax.lax.fori_loop(first, stop, add_keys, start)
        total = jnp.where(total == 0, 1, total)
        return (out / total).astype(q.dtype), peak + jnp.log(total)

    out, lse = jax.lax.map(attend_tile, (q_tiles, *tiling.schedule))
    return tiling.join(out, tiling.q_block, q), tiling.join(lse, tiling.q_block, q, lse.dtype)[..., 0].mT


def backward(
    operands: Operands, mask: Mask, options: Options, d_out: Result, lse: PerQuery, delta: PerQuery
) -> Operands:
    q, k, v, bias, _ = operands
    tiling = _Tiling(q, k, bias, mask, options)
    by_query = q, d_out, lse.mT[..., None], delta.mT[..., None]
    q_tiles, d_out_tiles, lse, delta = (tiling.cut(x, tiling.q_block) for x in by_query)
    k_tiles, v_tiles = (tiling.cut(x, tiling.k_block) for x in (k, v))
    multiply = functools.partial(product, precision=options.precision)

    def zeros_like(x: Float[Array, "..."] | None) -> Array | None:
        return None if x is None else jnp.zeros(x.shape, lse.dtype)

    def differentiate_tile(totals: tuple, inputs: tuple[Array, ...]) -> tuple[tuple, Array]:
        q_tile, d_out_tile, lse, delta, tile, first, stop = inputs
        # XLA's CPU products run at half their rate if the left operand is transposed. So the small operands
        # are turned once, here, and dk and dv accumulate transposed.
        q_turned, d_out_turned = q_tile.mT, d_out_tile.mT

        def add_keys(step: Index, state: tuple) -> tuple:
            dq, dk, dv, d_bias = state
            keys = tiling.key_tile(tile, step)
            capped, scores = tiling.scores(q_tile, k_tiles[keys], tile, step)
            weights = jnp.exp(scores - lse)
            d_scores = weights * (multiply("hqd,hkd->hqk", d_out_tile, v_tiles[keys]) - delta)
            if d_bias is not None:
                part = tiling.by_head(d_scores).sum(broadcast_axes(d_bias), keepdims=True)
                d_bias = add_at(d_bias, part, tiling.corner(tile, step))
            d_scores = cap_gradient(d_scores, capped, options.softcap).astype(q_tile.dtype)
            dq += multiply("hqk,hkd->hqd", d_scores, k_tiles[keys])
            dk = add_at(dk, multiply("hdq,hqk->hdk", q_turned, d_scores)[None], (keys,))
            dv = add_at(dv, multiply("hdq,hqk->hdk", d_out_turned, weights.astype(v_tiles.dtype))[None], (keys,))
            return dq, dk, dv, d_bias

        with _work.trips(tiling.mean_steps):
            dq, *totals = jax.lax.fori_loop(first, stop, add_keys, (zeros_like(q_tile), *totals))
        return tuple(totals), dq

    totals = zeros_like(k_tiles.mT), zeros_like(v_tiles.mT), zeros_like(tiling.bias)
    (dk, dv, d_bias), dq = jax.lax.scan(
        differentiate_tile, totals, (q_tiles, d_out_tiles, lse, delta, *tiling.schedule)
    )
    if bias is not None:
        d_bias = d_bias[:, :, : bias.shape[2], : bias.shape[3]].astype(bias.dtype)
    dq, dk = tiling.join(dq * options.scale, tiling.q_block, q), tiling.join(dk.mT * options.scale, tiling.k_block, k)
    return Operands(dq, dk, tiling.join(dv.mT, tiling.k_block, v), d_bias, None)
