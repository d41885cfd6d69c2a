"""Paged attention written plainly: every page of the table is gathered, and all scores exist at once."""

import jax.numpy as jnp

from .._arrays import cap, product
from .problem import FLOOR, Operands, Options, Result, visible


def attend(operands: Operands, options: Options) -> Result:
    q, pages, table, held, counts = operands
    k, v = (
        pages.decode(pool[table], q.dtype).swapaxes(1, 2).reshape(*q.shape[:2], -1, pool.shape[3])
        for pool in (pages.keys, pages.keys if pages.values is None else pages.values)
    )
    tokens, places = jnp.arange(q.shape[2])[:, None] // options.group, jnp.arange(k.shape[2])
    seen = visible(tokens, places, held[:, None, None, None], counts[:, None, None, None], options.window)
    scores = cap(product("rhqd,rhkd->rhqk", q, k, options.precision) * options.scale, options.softcap)
    scores = jnp.where(seen, scores, -jnp.inf)
    peak = scores.max(-1, initial=FLOOR)
    weights = jnp.exp(scores - peak[..., None])
    v = jnp.where(seen.any(2)[..., None], v[..., : options.value_dim], 0)  # A weight of zero would not hide a NaN.
    return Result.of(peak, weights.sum(-1), product("rhqk,rhkd->rhqd", weights.astype(q.dtype), v, options.precision))
