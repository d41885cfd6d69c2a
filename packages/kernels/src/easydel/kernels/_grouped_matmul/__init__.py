"""The matrix product of a mixture of experts."""

import jax
from jax import Array
from jax.lax import PrecisionLike


def grouped_matmul(
    x: Array,
    weights: Array,
    group_sizes: Array,
    *,
    platform: str | None = None,
    precision: PrecisionLike = None,
    interpret: bool = False,
) -> Array:
    """Multiply each run of rows by its own matrix."""
    return jax.lax.ragged_dot(x, weights.astype(x.dtype), group_sizes, precision=precision)
