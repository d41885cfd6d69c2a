"""A call of a recurrence, as it is checked and timed."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from .._device import current_device
from .._trial import Arrays, Trial, rounded_up
from . import chunked, reference
from .problem import Options, Tokens

FORMS = {"chunked": chunked.scan, "reference": reference.scan}

# The tokens of a chunk, and the chunks of a span. A CPU wants them in its cache, and an accelerator few, large steps.
CPU_SIZES = 32, 1
ACCELERATOR_SIZES = 64, 64


@dataclass(frozen=True)
class RecurrenceTrial(Trial):
    delta: bool
    sizes: tuple[int, ...]  # batch, length, groups, and the heads of a group
    dims: tuple[int, int]  # of a key and of a value
    dtype: DTypeLike
    precision: PrecisionLike
    chunk: int | None = None

    @property
    def operation(self) -> str:  # type: ignore[override]
        return "gated_delta_rule" if self.delta else "mamba2_scan"

    @property
    def options(self) -> Options:
        chunk, span = CPU_SIZES if current_device().backend == "cpu" else ACCELERATOR_SIZES
        return Options(self.delta, self.precision, self.chunk or chunk, span)

    def describe(self) -> str:
        batch, length, groups, heads = self.sizes
        return (
            f"{rounded_up(batch)} x {rounded_up(length)} tokens in chunks of {self.options.chunk}, {groups} x {heads} "
            f"heads of {self.dims[0]} x {self.dims[1]} {jnp.dtype(self.dtype).name}, precision {self.precision}"
        )

    def small(self) -> Self:
        return replace(self, sizes=(1, 150, *(min(size, 2) for size in self.sizes[2:])))

    def inputs(self) -> tuple[dict[str, ShapeDtypeStruct], dict[str, Any]]:
        batch, length, groups, _ = self.sizes
        keys = ShapeDtypeStruct((batch, length, groups, self.dims[0]), self.dtype)
        values = ShapeDtypeStruct((*self.sizes, self.dims[1]), self.dtype)
        gates = ShapeDtypeStruct(self.sizes, jnp.float32)
        restarts = np.broadcast_to(np.arange(length) == length // 3, (batch, length))
        return {"q": keys, "k": keys, "v": values, "decay": gates, "rate": gates}, {"restarts": restarts}

    def run(self, name: str, arrays: Arrays, fixed: Arrays) -> Array:
        (batch, _, groups, heads), (key_dim, value_dim) = self.sizes, self.dims
        k = arrays["k"] / rounded_up(int(2 * key_dim**0.5))  # shorter than 1, and not rounded
        gates = -jnp.exp(arrays["decay"]) / 32, jax.nn.sigmoid(arrays["rate"])
        state = jnp.zeros((batch, groups, key_dim, heads, value_dim))
        return FORMS[name](state, Tokens(arrays["q"], k, arrays["v"], *gates, fixed["restarts"]), self.options)[1]
