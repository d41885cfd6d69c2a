"""Paged attention in plain JAX: one loop over the live pages of all rows."""

import jax
import jax.numpy as jnp

from .._arrays import cap, product, wide
from .problem import FLOOR, Operands, Options, Result, span, visible


def attend(operands: Operands, options: Options) -> Result:
    q, pages, table, held, counts, sinks = operands
    size, tokens = pages.keys.shape[2], jnp.arange(q.shape[2])[:, None] // options.group
    start, stop = span(held, counts, options.window)

    def row(r, out):
        def visit(block, state):
            peak, total, result = state
            page, places = table[r, block], block * size + jnp.arange(size)
            k = pages.keys[page].astype(q.dtype)
            v = k[..., : options.value_dim] if pages.values is None else pages.values[page].astype(q.dtype)
            v = jnp.where(((start[r] <= places) & (places < stop[r]))[:, None], v, 0)
            scores = cap(product("hqd,hkd->hqk", q[r], k, options.precision) * options.scale, options.softcap)
            scores = jnp.where(visible(tokens, places, held[r], counts[r], options.window), scores, -jnp.inf)
            new = jnp.maximum(peak, scores.max(-1))
            weights, decay = jnp.exp(scores - new[..., None]), jnp.exp(peak - new)
            part = product("hqk,hkd->hqd", weights.astype(q.dtype), v, options.precision)
            return new, total * decay + weights.sum(-1), result * decay[..., None] + part

        sink = jnp.full(q.shape[1:3], -jnp.inf, wide(q)) if sinks is None else sinks[r % len(sinks)]
        peak = jnp.maximum(sink, FLOOR)
        state = peak, jnp.exp(sink - peak), jnp.zeros(out.shape[1:], wide(q))
        _, total, result = jax.lax.fori_loop(start[r] // size, -(-stop[r] // size), visit, state)
        return out.at[r].set((result / jnp.where(total == 0, 1, total)[..., None]).astype(q.dtype))

    return jax.lax.fori_loop(0, len(q), row, jnp.zeros((*q.shape[:3], options.value_dim), q.dtype))
