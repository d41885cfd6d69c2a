"""A feed-forward block on long rows, a chunk at a time. Its inner values are the widest of a layer."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from easydel.infra.base_module.dropout import drawing_from, next_key
from easydel.infra.base_module.runtime import Runtime
from easydel.infra.base_module.shapes import Hidden, Real

LONGEST = 8192  # tokens of one row, on one device

Result = tuple[Hidden, Float[Array, "..."] | None]


def in_chunks(block: Callable[[Hidden, Real], Result], x: Hidden, real: Real, runtime: Runtime) -> Result:
    """`block(x, real)`: an output for each token, and perhaps a mean over the real ones.

    Chunks save memory only if the backward pass computes the block again, so otherwise it runs whole.
    """
    (batch, length), mesh = real.shape, runtime.mesh
    shards = math.prod(mesh.shape.get(axis, 1) for axis in runtime.mesh_axes("sequence")) if mesh else 1
    shards = 1 if length % shards else shards
    count = -(-length // (shards * LONGEST))
    if count == 1 or not runtime.remat.recomputes_mlp:
        return block(x, real)

    def cut(array: Shaped[Array, "batch length ..."]) -> Shaped[Array, "chunks batch chunk width"]:
        """A chunk has a piece of every device's stretch, so no token moves."""
        array = array.reshape(batch, shards, length // shards, -1)
        array = jnp.pad(array, ((0, 0), (0, 0), (0, -array.shape[2] % count), (0, 0)))
        array = jnp.moveaxis(array.reshape(batch, shards, count, -1, array.shape[3]), 2, 0)
        return runtime.constrain(array.reshape(count, batch, -1, array.shape[4]), None, "batch", "sequence")

    def run(chunk: tuple[Hidden, Real, Int[Array, ""]]) -> Result:
        x, real, index = chunk
        with drawing_from(None if key is None else jax.random.fold_in(key, index)):
            y, mean = block(x, real)
        return runtime.constrain(y, "batch", "sequence"), None if mean is None else mean * real.sum()

    key = next_key()
    y, sums = jax.lax.map(jax.checkpoint(run, prevent_cse=False), (cut(x), cut(real)[..., 0], jnp.arange(count)))
    y = jnp.moveaxis(y.reshape(count, batch, shards, -1, y.shape[3]), 0, 2).reshape(batch, shards, -1, y.shape[3])
    mean = None if sums is None else sums.sum(0) / jnp.maximum(real.sum(), 1)
    return y[:, :, : length // shards].reshape(batch, length, -1), mean
