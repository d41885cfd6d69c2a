"""The grouped product as JAX's ragged dot."""

import jax
from jax import Array
from jax.lax import PrecisionLike

from .._arrays import wide


def multiply(x: Array, weights: Array, sizes: Array, precision: PrecisionLike) -> Array:
    return jax.lax.ragged_dot(x, weights, sizes, precision, preferred_element_type=wide(x)).astype(x.dtype)
