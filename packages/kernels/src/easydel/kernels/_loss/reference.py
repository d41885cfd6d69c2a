"""The output head and its log-softmax written plainly: all logits at once."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float, Int

from .._arrays import cap, product
from .problem import IGNORED


def token_logprobs(
    hidden: Float[Array, "*tokens width"],
    weight: Float[Array, "vocabulary width"],
    labels: Int[Array, "*tokens"],
    softcap: float | None = None,
) -> Array:
    logits = cap(product("...w,vw->...v", hidden, weight), softcap)
    picked = jnp.take_along_axis(logits, jnp.maximum(labels, 0)[..., None], -1)[..., 0]
    return jnp.where(labels == IGNORED, 0, picked - jax.nn.logsumexp(logits, -1))
