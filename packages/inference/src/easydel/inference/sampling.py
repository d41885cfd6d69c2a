"""From a batch's logits to its tokens. Each row has settings and a seed of its own, and nothing is ever sorted."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, UInt32

from .params import MAX_LOGPROBS

Logits = Float[Array, "rows vocab"]
PerRow = Float[Array, " rows"]
NOT_FINITE = -1  # in place of a token


class Adjustments(NamedTuple):
    history: Int[Array, "rows length"]  # the prompt and the reply so far, then ids outside the vocabulary
    prompt_lengths: Int[Array, " rows"]
    penalties: Float[Array, "3 rows"]  # repetition, presence, frequency
    biased: Int[Array, "rows biases"]
    biases: Float[Array, "rows biases"]
    allowed: UInt32[Array, "rows words"]  # a bit for each token


class Draws(NamedTuple):
    """Two arrays, since each costs a transfer."""

    settings: Float[Array, "4 rows"]  # temperature, top_k, top_p, min_p
    counters: UInt32[Array, "4 rows"]  # two words of the seed, the sample's index, the tokens drawn so far


class Report(NamedTuple):
    logprob: PerRow
    top_ids: Int[Array, "rows top"]
    top_logprobs: Float[Array, "rows top"]


@jax.jit
def adjust(logits: Logits, by: Adjustments) -> Logits:
    """The repetition penalty is transformers' and counts the prompt. The other two are OpenAI's, and don't."""
    rows, (repetition, presence, frequency) = jnp.arange(len(logits))[:, None], by.penalties[..., None]
    in_reply = jnp.arange(by.history.shape[1]) >= by.prompt_lengths[:, None]
    seen = jnp.zeros(logits.shape, bool).at[rows, by.history].set(True, mode="drop")
    counts = jnp.zeros_like(logits).at[rows, by.history].add(in_reply.astype(logits.dtype), mode="drop")
    logits = logits.at[rows, by.biased].add(by.biases, mode="drop")
    logits = jnp.where(seen, jnp.where(logits < 0, logits * repetition, logits / repetition), logits)
    logits -= presence * (counts > 0) + frequency * counts
    allowed = (by.allowed[..., None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return jnp.where(allowed.reshape(len(logits), -1)[:, : logits.shape[1]], logits, -jnp.inf)


@functools.partial(jax.jit, static_argnames="width")
def draw(logits: Logits, draws: Draws, width: int) -> Int[Array, " width"]:
    """Each row's token. They are padded to one `width`, so that a step of any size can read them on the device."""
    temperature, top_k, top_p, min_p = draws.settings
    best, hot = logits.max(-1, keepdims=True), temperature > 0

    def sampled() -> Int[Array, " rows"]:
        weights = jnp.exp((logits - best) / jnp.where(hot, temperature, 1)[:, None])
        weights = _heaviest(weights, hot & (top_k > 0), lambda kept: kept.sum(-1) >= top_k)
        wanted = top_p * weights.sum(-1)
        weights = _heaviest(weights, hot & (top_p < 1), lambda kept: jnp.where(kept, weights, 0).sum(-1) >= wanted)
        return jax.vmap(_pick, (0, 1))(jnp.where(weights >= min_p[:, None], weights, 0), draws.counters)

    greedy = jnp.where(logits == best, jnp.arange(logits.shape[1]), logits.shape[1]).min(-1)
    tokens = jnp.where(hot, jax.lax.cond(hot.any(), sampled, lambda: greedy), greedy)
    sound = jnp.isfinite(best[:, 0]) & ~jnp.isnan(logits).any(-1)
    return jnp.pad(jnp.where(sound, tokens, NOT_FINITE), (0, width - len(tokens)))


@jax.jit
def report(logits: Logits, tokens: Int[Array, " width"]) -> Report:
    total = jax.nn.logsumexp(logits, -1, keepdims=True)
    top, ids = jax.lax.top_k(logits, min(MAX_LOGPROBS, logits.shape[1]))
    return Report((jnp.take_along_axis(logits, tokens[: len(logits), None], -1) - total)[:, 0], ids, top - total)


@jax.jit
def entropy(logits: Logits, draws: Draws) -> PerRow:
    temperature = draws.settings[0]
    scaled = (logits - logits.max(-1, keepdims=True)) / jnp.where(temperature > 0, temperature, 1)[:, None]
    weights = jnp.exp(scaled)
    total = weights.sum(-1)
    return jnp.where(temperature > 0, jnp.log(total) - jnp.where(weights > 0, weights * scaled, 0).sum(-1) / total, 0)


def _heaviest(
    weights: Logits, rows: Bool[Array, " rows"], suffice: Callable[[Bool[Array, "rows vocab"]], Bool[Array, " rows"]]
) -> Logits:
    """Keeps, in `rows`, the fewest of the largest weights that `suffice`, and any that tie with the last of them.

    Weights lie between 0 and 1, where floats are ordered as their bits are. So the cut is found a bit at a time.
    """
    bits, one = jax.lax.bitcast_convert_type(weights, jnp.int32), 0x3F800000

    def refine(index: Int[Array, ""], cut: Int[Array, " rows"]) -> Int[Array, " rows"]:
        higher = cut | (1 << 29 >> index)
        return jnp.where(rows & (higher <= one) & suffice(bits >= higher[:, None]), higher, cut)

    cut = jax.lax.fori_loop(0, 30 * rows.any(), refine, jnp.zeros(len(weights), jnp.int32))
    return jnp.where(bits >= cut[:, None], weights, 0)


def _pick(weights: Float[Array, " vocab"], counters: UInt32[Array, " 4"]) -> Int[Array, ""]:
    """A group of tokens, then one of that group: the same distribution, for the root of as many random numbers."""
    key = jax.random.wrap_key_data(counters[:2], impl="threefry2x32")
    key = jax.random.fold_in(jax.random.fold_in(key, counters[2]), counters[3])
    side = math.isqrt(len(weights) - 1) + 1
    groups = jnp.pad(weights, (0, side**2 - len(weights))).reshape(side, side)
    noise = jax.random.gumbel(key, (2, side))
    group = (jnp.log(groups.sum(-1)) + noise[0]).argmax()
    return group * side + (jnp.log(groups[group]) + noise[1]).argmax()
