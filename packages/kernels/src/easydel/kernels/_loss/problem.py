"""What a loss back end provides. Chunking, ignored labels and differentiation are shared, in `chunks`."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from jax import Array
from jax.lax import PrecisionLike
from jaxtyping import Float, Int

IGNORED = -100

Hidden = Float[Array, "tokens width"]
Weight = Float[Array, "vocabulary width"]
Labels = Int[Array, "tokens"]
PerToken = Float[Array, "tokens"]
Gradients = tuple[Hidden, Weight | None]


class Softmax(NamedTuple):
    """The gradient of a chunk's capped logits is `d_lse * exp(logits - lse) + d_picked * one_hot(labels)`."""

    labels: Labels
    logits: Float[Array, "..."]
    lse: PerToken
    d_lse: PerToken
    d_picked: PerToken


class Head(Protocol):
    """The output head on one chunk of tokens. A label outside [0, len(weight)) belongs to another shard."""

    def forward(
        self, hidden: Hidden, weight: Weight, labels: Labels, options: "Options"
    ) -> tuple[PerToken, PerToken, Array]:
        """Each token's log-sum-exp, its label's logit (else 0), and the logits in a layout that `backward` reads."""

    def backward(
        self, hidden: Hidden, weight: Weight, softmax: Softmax, d_weight: Weight | None, options: "Options"
    ) -> Gradients:
        """The gradient of `hidden`, and `d_weight` (unless None) plus this chunk's share."""


@dataclass(frozen=True)
class Options:
    """The settings that are fixed when a call is traced."""

    head: Head
    softcap: float | None
    precision: PrecisionLike
    backend: str
    interpret: bool
    chunk_size: int
    vocabulary_axes: tuple[str, ...]
