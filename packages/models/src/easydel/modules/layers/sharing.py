"""Sequences of a row that begin alike, whose common tokens are computed once."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from easydel.infra.base_module.shapes import Ids, Real


class Sharing(NamedTuple):
    """Leads between the plain layout, where every sequence is whole, and its distinct tokens. The default is plain.

    With fewer groups than rows, a group is as many neighbouring rows as fall to it, and its positions run through them.
    """

    distinct: Int[Array, "groups distinct"] | None = None  # the positions that are computed
    source: Ids | None = None  # for each position, the index into `distinct` of the token that stands for it

    def pick(self, x: Shaped[Array, "#batch length ..."]) -> Shaped[Array, "groups distinct ..."]:
        if self.distinct is None or self.source is None:
            return x
        x = jnp.broadcast_to(x, (*self.source.shape, *x.shape[2:]))
        return _taken(x.reshape(len(self.distinct), -1, *x.shape[2:]), self.distinct)

    def spread(self, x: Float[Array, "groups distinct ..."]) -> Float[Array, "batch length ..."]:
        """The gradients of a token's copies add up in float32."""
        if self.source is None:
            return x
        copies = _taken(x.astype(jnp.promote_types(x.dtype, jnp.float32)), self.source.reshape(len(x), -1))
        return copies.astype(x.dtype).reshape(*self.source.shape, *x.shape[2:])

    def copies(self, real: Real) -> Real | Int[Array, "groups distinct"]:
        """How many real tokens each computed one stands for."""
        if self.distinct is None or self.source is None:
            return real
        groups, width = self.distinct.shape
        counts, source = real.astype(jnp.int32).reshape(groups, -1), self.source.reshape(groups, -1)
        return jax.vmap(lambda row, ids: jax.ops.segment_sum(row, ids, width))(counts, source)


def reads_distinct(block: Any) -> bool:
    """Whether a block's own class sets `reads_distinct`. A subclass may mix positions anywhere, so none inherits it."""
    return vars(type(block)).get("reads_distinct", False)


def _taken(x: Shaped[Array, "batch _ ..."], indices: Ids) -> Shaped[Array, "batch length ..."]:
    return jax.vmap(lambda row, wanted: jnp.take(row, wanted, 0, mode="clip"))(x, indices)
