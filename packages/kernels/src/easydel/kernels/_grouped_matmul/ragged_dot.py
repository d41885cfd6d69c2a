"""The grouped product as XLA's ragged dot, which only its TPU compiler does without waste."""

import jax
from jax import Array

from .._arrays import wide
from .problem import Options, zero_spare_rows

_OVER_ROWS = jax.lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])


def by_row(x: Array, weights: Array, sizes: Array, options: Options, transposed: bool) -> Array:
    weights = weights.mT if transposed else weights
    return zero_spare_rows(jax.lax.ragged_dot(x, weights, sizes, options.precision, wide(x)), sizes).astype(
        options.dtype
    )


def by_group(x: Array, d_out: Array, sizes: Array, options: Options) -> Array:
    return jax.lax.ragged_dot_general(x, d_out, sizes, _OVER_ROWS, options.precision, wide(x)).astype(options.dtype)
