"""Look-up tables."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from easydel.infra.base_module.params import Init, param
from easydel.infra.base_module.runtime import Runtime


class Embed(nnx.Module):
    """An id outside the table gives NaN, never a neighbour's row. As in PyTorch, `padding_id` gets no gradient."""

    def __init__(
        self, count: int, width: int, runtime: Runtime, *, padding_id: int | None = None, init: Init = "normal"
    ) -> None:
        self.runtime = runtime
        self.padding_id = padding_id
        self.weight = param((count, width), runtime, kind="embedding", axes=("vocab", "embed"), init=init)

    def __call__(self, ids: Int[Array, "*shape"]) -> Float[Array, "*shape embed"]:
        # If the width stayed split, every device would look up its columns for the whole batch.
        table = self.runtime.constrain(self.weight[...], "vocab")
        rows = table.at[ids].get(mode="fill", wrap_negative_indices=False).astype(self.runtime.dtype)
        if self.padding_id is None:
            return rows
        return jnp.where((ids == self.padding_id)[..., None], jax.lax.stop_gradient(rows), rows)
