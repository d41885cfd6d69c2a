"""RMS normalization in plain JAX, which XLA fuses with its neighbours."""

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .._arrays import wide


def rms_norm(x: Float[Array, "*tokens width"], gain: Float[Array, "width"], eps: float) -> Array:
    exact = x.astype(wide(x))
    return (exact * jax.lax.rsqrt(jnp.square(exact).mean(-1, keepdims=True) + eps) * gain).astype(x.dtype)
