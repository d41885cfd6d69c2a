"""JAX's megablox, a Pallas kernel for TPUs."""

import jax.numpy as jnp
from jax import Array
from jax.experimental.pallas.ops.tpu.megablox import gmm

from .._arrays import even_block, pad_to


def multiply(x: Array, weights: Array, sizes: Array, interpret: bool) -> Array:
    rows, *others = (even_block(size, 512, 128) for size in (len(x), *weights.shape[1:]))
    # The kernel leaves the rows past the last group unwritten, in the result and in the gradient of x.
    covered = jnp.arange(len(x))[:, None] < sizes.sum()
    padded = pad_to(jnp.where(covered, x, 0), rows)
    out = gmm(padded, weights, sizes, x.dtype, (rows, *others), interpret=interpret)
    return jnp.where(covered, out[: len(x)], 0)
