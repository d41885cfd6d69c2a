"""Paged attention written plainly: every page of the table is gathered, and all scores exist at once."""

import jax.numpy as jnp

from .._arrays import cap, product
from .problem import FLOOR, Operands, Options, Result, visible


def attend(operands: Operands, options: Options) -> Result:
    q, pages, table, held, counts, sinks = operands
    k, v = (
        pool[table].swapaxes(1, 2).reshape(*q.shape[:2], -1, pool.shape[3]).astype(q.dtype)
        for pool in (pages.keys, pages.keys[..., : options.value_dim] if pages.values is None else pages.values)
    )
    tokens, places = jnp.arange(q.shape[2])[:, None] // options.group, jnp.arange(k.shape[2])
    seen = visible(tokens, places, held[:, None, None, None], counts[:, None, None, None], options.window)
    scores = cap(product("rhqd,rhkd->rhqk", q, k, options.precision) * options.scale, options.softcap)
    scores = jnp.where(seen, scores, -jnp.inf)

    sink = -jnp.inf if sinks is None else sinks[..., None]
    peak = jnp.maximum(scores.max(-1, keepdims=True, initial=FLOOR), sink)
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True) + jnp.exp(sink - peak)
    weights = (weights / jnp.where(total == 0, 1, total)).astype(q.dtype)
    v = jnp.where(seen.any(2)[..., None], v, 0)  # A weight of zero would not hide a NaN.
    return product("rhqk,rhkd->rhqd", weights, v, options.precision).astype(q.dtype)
