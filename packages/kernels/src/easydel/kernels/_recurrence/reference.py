"""One token at a time, with no matrix product and so in full float32 on any device. It also serves decoding."""

import jax
import jax.numpy as jnp

from .problem import Options, State, Tokens, Values


def scan(state: State, tokens: Tokens, options: Options) -> tuple[State, Values]:
    def step(state: State, token: Tokens) -> tuple[State, jax.Array]:
        q, k = (x.astype(state.dtype)[..., None, None] for x in (token.q, token.k))
        decay = jnp.where(token.restarts[:, None, None], 0, jnp.exp(token.log_decay))
        state *= decay[:, :, None, :, None]
        news = token.v - (k * state).sum(2) if options.delta else token.v
        state += k * (token.rate[..., None] * news)[:, :, None]
        return state, (q * state).sum(2).astype(token.v.dtype)

    state, out = jax.lax.scan(step, state, jax.tree.map(lambda x: x.swapaxes(0, 1), tokens))
    return state, out.swapaxes(0, 1)
