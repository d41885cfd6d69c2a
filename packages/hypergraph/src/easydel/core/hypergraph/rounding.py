"""Stochastic rounding: right on average, so that steps too small for a number's precision still add up."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np


def rounding_noise(shape: tuple[int, ...], step: jax.Array, name: str) -> jax.Array:
    """Uniform uint32 that depend only on an element's index, the step and the name, and so not on the mesh.

    It is MurmurHash3's finalizer, which XLA fuses into the update. JAX's generator would cost more than the update.
    """

    def mix(x: jax.Array) -> jax.Array:
        x = (x ^ x >> 16) * np.uint32(0x85EBCA6B)
        x = (x ^ x >> 13) * np.uint32(0xC2B2AE35)
        return x ^ x >> 16

    index = jnp.zeros(shape, jnp.uint32)
    for axis, size in enumerate(shape):
        index = index * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, shape, axis)
    seed = mix(mix(step.astype(jnp.uint32)) + np.uint32(zlib.crc32(name.encode())))
    return mix(index * np.uint32(0x9E3779B1) + seed)


def round_stochastically(x: jax.Array, dtype: np.dtype, noise: jax.Array) -> jax.Array:
    """Float32 to a 16-bit float: to each of its two neighbours with a chance in proportion to its nearness."""
    dropped = 23 - jnp.finfo(dtype).nmant
    bits = jax.lax.bitcast_convert_type(x, jnp.uint32) + (noise >> (32 - dropped))
    rounded = jax.lax.bitcast_convert_type(bits >> dropped << dropped, jnp.float32)
    return jnp.where(jnp.isfinite(x), rounded, x).astype(dtype)
