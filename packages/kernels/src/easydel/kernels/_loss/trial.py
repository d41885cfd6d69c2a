"""A call of the loss, as it is checked and timed, and the heads by name."""

import importlib
from dataclasses import dataclass, replace
from typing import Any, Self, cast

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from .._device import current_device
from .._trial import Arrays, Trial, rounded_up
from . import chunks, reference
from .problem import IGNORED, Head, Options

# In order of preference. On a TPU, XLA fuses the softmax into the products by itself.
HEADS = {"triton": ["triton"], "jax": ["jax"], "pallas": ["pallas"]}


@dataclass(frozen=True)
class LossTrial(Trial):
    operation = "loss"

    tokens: int
    weight: tuple[int, ...]
    dtype: DTypeLike
    precision: PrecisionLike
    chunk_size: int
    softcap: float | None = None
    interpret: bool = False

    def options(self, name: str, vocabulary_axes: tuple[str, ...] = ()) -> Options:
        head = cast(Head, importlib.import_module(".tiled" if name == "jax" else f".{name}", __package__))
        backend = current_device().backend
        return Options(head, self.softcap, self.precision, backend, self.interpret, self.chunk_size, vocabulary_axes)

    def describe(self) -> str:
        extras = (", soft cap" if self.softcap else "") + (f", precision {self.precision}" if self.precision else "")
        head = f"{self.weight[0]} x {self.weight[1]} {jnp.dtype(self.dtype).name}"
        return f"{rounded_up(self.tokens)} tokens in chunks of {self.chunk_size} by {head}{extras}"

    def small(self) -> Self:
        vocabulary, width = self.weight
        sizes = min(vocabulary, 4096 + vocabulary % 4096), width if width <= 2048 else 1024 + width % 1024
        return replace(self, tokens=min(self.tokens, 300), weight=sizes, chunk_size=min(self.chunk_size, 128))

    def inputs(self) -> tuple[dict[str, ShapeDtypeStruct], dict[str, Any]]:
        labels = np.random.default_rng(0).integers(0, self.weight[0], self.tokens, np.int32)
        labels[0], labels[1::16] = self.weight[0] - 1, IGNORED
        shapes = {"hidden": (self.tokens, self.weight[1]), "weight": self.weight}
        return {name: ShapeDtypeStruct(shape, self.dtype) for name, shape in shapes.items()}, {"labels": labels}

    def run(self, name: str, arrays: Arrays, fixed: Arrays) -> Array:
        # Logits of a few units, by a factor that rounds nothing.
        hidden, weight = arrays["hidden"] / rounded_up(round(self.weight[1] ** 0.5)), arrays["weight"]
        if name == self.reference:
            return reference.token_logprobs(hidden, weight, fixed["labels"], self.softcap)
        lse, picked = chunks.statistics(hidden, weight, fixed["labels"], self.options(name))
        return picked - lse
