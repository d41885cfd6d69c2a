"""The grouped product as XLA's ragged dot, which only its TPU compiler does without waste."""

import jax

from .._arrays import wide
from .problem import Options, Products, Rows, Sizes, Weights, zero_spare_rows

_OVER_ROWS = jax.lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])


def by_row(x: Rows, weights: Weights, sizes: Sizes, options: Options, transposed: bool) -> Products:
    weights = weights.mT if transposed else weights
    return zero_spare_rows(jax.lax.ragged_dot(x, weights, sizes, options.precision, wide(x)), sizes).astype(
        options.dtype
    )


def by_group(x: Rows, d_out: Products, sizes: Sizes, options: Options) -> Weights:
    return jax.lax.ragged_dot_general(x, d_out, sizes, _OVER_ROWS, options.precision, wide(x)).astype(options.dtype)
