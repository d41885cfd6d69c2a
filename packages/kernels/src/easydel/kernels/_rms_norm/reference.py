"""RMS normalization in plain JAX, which XLA fuses with its neighbours."""

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays import wide


def rms_norm(x: Array, gain: Array, eps: float) -> Array:
    exact = x.astype(wide(x))
    return (exact * jax.lax.rsqrt(jnp.square(exact).mean(-1, keepdims=True) + eps) * gain).astype(x.dtype)
