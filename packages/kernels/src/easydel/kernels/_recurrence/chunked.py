"""A chunk of tokens at a time, in matrix products (Dao and Gu, 2024; Yang, Kautz and Hatamizadeh, 2025).

Within a chunk the recurrence is a masked attention, and only the state passes from one chunk to the next. The
backward pass is given the state at the start of each span of chunks, and computes the rest again.

Subscripts: n chunks, b batch, g groups, h heads of a group, i and j tokens of a chunk, k and v the state's sides.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.lax import Precision, PrecisionLike
from jaxtyping import Array, Float

from .._arrays import even_block, pad_to, product
from .problem import Options, State, Tokens, Values

Square = Float[Array, "... chunk chunk"]


def scan(state: State, tokens: Tokens, options: Options) -> tuple[State, Values]:
    length = tokens.v.shape[1]
    chunk = min(options.chunk, length)
    span = chunk * even_block(-(-length // chunk), options.span)
    state, out = _scan(state, _cut(tokens, span), options._replace(chunk=chunk))
    return state, _joined(out)[:, :length]


def _cut(tokens: Tokens, size: int) -> Tokens:
    """Into pieces of `size` tokens, along a new first axis."""
    return jax.tree.map(lambda x: pad_to(x, size, 1).reshape(len(x), -1, size, *x.shape[2:]).swapaxes(0, 1), tokens)


def _joined(pieces: Float[Array, "pieces batch size groups heads value_dim"]) -> Values:
    return pieces.swapaxes(0, 1).reshape(pieces.shape[1], -1, *pieces.shape[3:])


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _scan(state: State, spans: Tokens, options: Options) -> tuple[State, jax.Array]:
    return jax.lax.scan(functools.partial(_span, options=options), state, spans)


def _forward(state: State, spans: Tokens, options: Options) -> Any:
    def step(state: State, span: Tokens) -> Any:
        after, out = _span(state, span, options)
        return after, (state, out)

    state, results = jax.lax.scan(step, state, spans)
    starts, out = (checkpoint_name(x, "attn_context") for x in results)
    return (state, out), (starts, spans)


def _backward(options: Options, kept: Any, cotangents: Any) -> tuple[State, Tokens]:
    def step(d_state: State, piece: Any) -> Any:
        state, span, d_out = piece
        d_state, d_span = jax.vjp(functools.partial(_span, options=options), state, span)[1]((d_state, d_out))
        return d_state, d_span._replace(restarts=None)

    return jax.lax.scan(step, cotangents[0], (*kept, cotangents[1]), reverse=True)


_scan.defvjp(_forward, _backward)


def _span(state: State, tokens: Tokens, options: Options) -> tuple[State, Values]:
    q, k, v, log_decay, rate, restarts = _cut(tokens, options.chunk)
    q, k, v = (x.swapaxes(2, 3) for x in (q, k, v))
    rate, dtype = jnp.moveaxis(rate, 2, -1), v.dtype

    def multiply(subscripts: str, a: jax.Array, b: jax.Array) -> jax.Array:
        return product(subscripts, a.astype(dtype), b.astype(dtype), options.precision)

    between, from_start = _decays(log_decay, restarts)
    identity = jnp.eye(options.chunk, dtype=between.dtype)
    to_end = between[..., -1, :] + identity[-1]
    # What the tokens write is `writes @ (v - what the chunk's first state gives for their keys)`.
    writes = None
    if options.delta:
        overlap = multiply("nbgik,nbgjk->nbgij", k, k)[:, :, :, None] * between * rate[..., None]
        exact = options.precision if dtype.itemsize > 2 else Precision.HIGH
        writes = (_inverse(overlap, exact) * rate[..., None, :]).astype(dtype)

    def step(state: State, chunk: Any) -> Any:
        k, v, writes, rate, from_start, to_end = chunk
        if options.delta:
            known = multiply("bgjk,bgkhv->bgjhv", k, state) * _by_token(from_start)
            written = multiply("bghij,bgjhv->bgihv", writes, v - known)
        else:
            written = v * _by_token(rate)
        added = multiply("bgjk,bgjhv->bgkhv", k, written * _by_token(to_end))
        return state * _by_token(from_start[..., -1:]) + added, (state.astype(dtype), written.astype(dtype))

    state, (starts, written) = jax.lax.scan(step, state, (k, v, writes, rate, from_start, to_end))
    scores = multiply("nbgik,nbgjk->nbgij", q, k)[:, :, :, None] * (between + identity)
    out = multiply("nbgik,nbgkhv->nbgihv", q, starts) * _by_token(from_start)
    out += multiply("nbghij,nbgjhv->nbgihv", scores, written)
    return state, _joined(out.astype(dtype).swapaxes(2, 3))


def _by_token(factors: Float[Array, "... heads chunk"]) -> Float[Array, "... chunk heads 1"]:
    return factors.mT[..., None]


def _decays(log_decay: jax.Array, restarts: jax.Array) -> tuple[Square, Float[Array, "... chunk"]]:
    """How much reaches each token of each earlier one in its chunk, and of the state before the chunk.

    Sums start again with each document, so that not even their rounding depends on another.
    """
    document, size = restarts.cumsum(-1), restarts.shape[-1]
    earlier = (document[..., None] == document[..., None, :]) & jnp.tri(size, k=-1, dtype=bool)
    summed = (earlier | jnp.eye(size, dtype=bool)).astype(log_decay.dtype)
    total = product("nbij,nbjgh->nbghi", summed, log_decay, Precision.HIGHEST)
    between = jnp.where(earlier[:, :, None, None], total[..., None] - total[..., None, :], -jnp.inf)
    return jnp.exp(between), jnp.where(document[:, :, None, None] == 0, jnp.exp(total), 0)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _inverse(lower: Square, precision: PrecisionLike) -> Square:
    """Of the identity plus a strictly lower triangle. Each round doubles the size of the inverted diagonal blocks.

    The shorter product of powers, (I - L)(I + L^2)(I + L^4)..., cancels ruinously when keys are alike.
    """
    size = lower.shape[-1]
    apart = jnp.arange(size)[:, None] ^ jnp.arange(size)  # Its highest bit is the round in which two tokens meet.
    inverse = jnp.eye(size, dtype=lower.dtype) - jnp.where(apart == 1, lower, 0)
    for bit in range(1, (size - 1).bit_length()):
        inverse -= _sandwich(inverse, jnp.where(apart >> bit == 1, lower, 0), precision)
    return inverse


@_inverse.defjvp
def _inverse_tangent(precision: PrecisionLike, primals: tuple[Square], tangents: tuple[Square]) -> Any:
    inverse = _inverse(*primals, precision)
    return inverse, -_sandwich(inverse, *tangents, precision)


def _sandwich(outer: Square, inner: Square, precision: PrecisionLike) -> Square:
    return jnp.matmul(jnp.matmul(outer, inner, precision=precision), outer, precision=precision)
