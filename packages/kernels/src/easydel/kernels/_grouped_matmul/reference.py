"""The grouped product written plainly: every row by every group's matrix, and a mask."""

import jax.numpy as jnp
from jax import Array

from .._arrays import product
from .problem import Rows, Sizes, Weights


def multiply(x: Rows, weights: Weights, sizes: Sizes) -> Array:
    rows, ends = jnp.arange(len(x)), jnp.cumsum(sizes)[:, None]
    own = ((ends - sizes[:, None] <= rows) & (rows < ends))[..., None]
    return product("gmk,gkn->mn", jnp.where(own, x, 0), weights).astype(x.dtype)
