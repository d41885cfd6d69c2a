"""A call of RMS normalization, as it is checked and timed."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from .._trial import Arrays, Trial, rounded_up
from . import reference

# In order of preference: XLA fuses the plain version with its neighbours.
NORMS = {"jax": ["jax"], "triton": ["triton"]}


@dataclass(frozen=True)
class NormTrial(Trial):
    operation = "rms_norm"
    reference = "jax"

    rows: int
    width: int
    dtype: DTypeLike
    precision: PrecisionLike = "highest"  # There is no product to round.

    def describe(self) -> str:
        return f"{rounded_up(self.rows)} x {self.width} {jnp.dtype(self.dtype).name}"

    def small(self) -> Self:
        return replace(self, rows=min(self.rows, 300))

    def inputs(self) -> tuple[dict[str, ShapeDtypeStruct], dict[str, Any]]:
        x, gain = ShapeDtypeStruct((self.rows, self.width), self.dtype), ShapeDtypeStruct((self.width,), jnp.float32)
        return {"x": x, "gain": gain}, {}

    def run(self, name: str, arrays: Arrays, fixed: Arrays) -> Array:
        if name == self.reference:
            return reference.rms_norm(arrays["x"], arrays["gain"], 1e-6)
        from . import triton

        return triton.rms_norm(arrays["x"], arrays["gain"], 1e-6)
