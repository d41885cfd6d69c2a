"""Look-up tables."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from .params import Init, param
from .runtime import Runtime


class Embed(nnx.Module):
    """An id outside the table gives NaN, never a neighbour's row. As in PyTorch, `padding_id` gets no gradient.

    `rows` may hold an adapter's `TokenRows`, which stand in for those of `weight`.
    """

    def __init__(
        self, count: int, width: int, runtime: Runtime, *, padding_id: int | None = None, init: Init = "normal"
    ) -> None:
        self.runtime = runtime
        self.padding_id = padding_id
        self.weight = param((count, width), runtime, kind="embedding", axes=("vocab", "embed"), init=init)
        self.rows: Any = nnx.data(None)

    def __call__(self, ids: Int[Array, "*shape"]) -> Float[Array, "*shape embed"]:
        # If the width stayed split, every device would look up its columns for the whole batch.
        table = self.runtime.constrain(self.weight[...], "vocab")
        rows = table.at[ids].get(mode="fill", wrap_negative_indices=False).astype(self.runtime.dtype)
        if self.rows is not None:
            rows = self.rows.look_up(ids, rows)
        if self.padding_id is None:
            return rows
        return jnp.where((ids == self.padding_id)[..., None], jax.lax.stop_gradient(rows), rows)

    def as_head(
        self, x: Float[Array, "*shape embed"]
    ) -> tuple[Float[Array, "*shape width"], Float[Array, "count width"]]:
        """`hidden` and `weight` such that `hidden @ weight.T` are the logits of a head that is tied to this table."""
        return (x, self.weight[...]) if self.rows is None else self.rows.as_head(x, self.weight[...])

    def merged(self) -> Float[Array, "count embed"]:
        return self.weight.get_value() if self.rows is None else self.rows.merged(self.weight[...])
