"""Attention written plainly: all scores at once. Also the fastest way for a few queries."""

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name

from .._arrays import cap, product
from .problem import SAVED, Mask, Operands, Options, Result


def attend(operands: Operands, mask: Mask, options: Options) -> Result:
    q, k, v, bias, sinks = operands
    (batch, queries, heads, _), (_, keys, kv_heads, _) = q.shape, k.shape
    grouped = q.reshape(batch, queries, kv_heads, heads // kv_heads, -1)
    scores = product("bqhgd,bkhd->bhgqk", grouped, k, options.precision).reshape(batch, heads, queries, keys)
    scores = cap(scores * options.scale, options.softcap)
    if bias is not None:
        scores += bias
    scores = jnp.where(mask.dense(q, k)[:, None], scores, -jnp.inf)

    # A sink is a key without a value. The finite floor keeps a fully masked row at zero rather than NaN.
    sink = -jnp.inf if sinks is None else sinks[:, None, None]
    peak = jax.lax.stop_gradient(jnp.maximum(scores.max(-1, keepdims=True, initial=jnp.finfo(scores.dtype).min), sink))
    weights = jnp.exp(scores - peak)
    total = weights.sum(-1, keepdims=True) + jnp.exp(sink - peak)
    weights = (weights / jnp.where(total == 0, 1, total)).astype(v.dtype).reshape(batch, kv_heads, -1, queries, keys)
    out = product("bhgqk,bkhd->bhgqd", weights, v, options.precision)
    return checkpoint_name(out.reshape(batch, heads, queries, -1).swapaxes(1, 2).astype(q.dtype), SAVED)
