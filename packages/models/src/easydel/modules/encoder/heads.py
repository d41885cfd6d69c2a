"""What follows an encoder."""

from typing import NamedTuple

from flax import nnx
from jaxtyping import Array, Float

from easydel.infra.base_module import Runtime
from easydel.infra.base_module.shapes import Hidden

from ..layers import Dropout, Linear, activation


class Pooled(NamedTuple):
    last_hidden_state: Hidden
    pooler_output: Float[Array, "batch embed"] | None = None


class Projector(nnx.Module):
    """Two projections around an activation: a classifier, or the bridge from one tower to another."""

    def __init__(
        self, sizes: tuple[int, int, int], act: str, runtime: Runtime, *, bias: bool = True, dropout: float = 0.0
    ) -> None:
        activation(act)
        self.act = act
        self.linear_1 = Linear(*sizes[:2], runtime, bias=bias)
        self.dropout = Dropout(dropout)
        self.linear_2 = Linear(*sizes[1:], runtime, bias=bias)

    def __call__(self, x: Float[Array, "*rows inputs"]) -> Float[Array, "*rows outputs"]:
        return self.linear_2(self.dropout(activation(self.act)(self.linear_1(x))))
