"""A call of the grouped product, as it is checked and timed."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from .._trial import Arrays, Trial, rounded_up
from . import back_ends, reference
from .problem import Options


@dataclass(frozen=True)
class GroupedTrial(Trial):
    operation = "grouped_matmul"

    rows: int
    weights: tuple[int, ...]
    dtype: DTypeLike
    precision: PrecisionLike
    interpret: bool = False
    float8: bool = False
    spare: float = 0.02  # of the rows

    @property
    def options(self) -> Options:
        return Options(self.dtype, self.precision, self.interpret, self.float8)

    def describe(self) -> str:
        dtype = "float8" if self.float8 else jnp.dtype(self.dtype).name
        precision = f", precision {self.precision}" if self.precision else ""
        return f"{rounded_up(self.rows)} rows by {' x '.join(map(str, self.weights))} {dtype}{precision}"

    def small(self) -> Self:
        """The mean group keeps its size up to 512 rows, and with it the size of a tile. Whole tiles are spare."""
        groups, k, n = self.weights
        few = min(groups, 4)
        widths = (size if size <= 1024 else 512 + size % 512 for size in (k, n))
        return replace(self, rows=few * min(-(-self.rows // groups), 512), weights=(few, *widths), spare=0.4)

    def inputs(self) -> tuple[dict[str, ShapeDtypeStruct], dict[str, Any]]:
        """Uneven groups, of which the second is empty, and spare rows."""
        shares = np.random.default_rng(0).uniform(0.5, 1.5, self.weights[0])
        shares[1:2] = 0
        sizes = np.random.default_rng(0).multinomial(self.rows - int(self.spare * self.rows), shares / shares.sum())
        shapes = {"x": (self.rows, self.weights[1]), "weights": self.weights}
        return {name: ShapeDtypeStruct(shape, self.dtype) for name, shape in shapes.items()}, {"sizes": np.int32(sizes)}

    def run(self, name: str, arrays: Arrays, fixed: Arrays) -> Array:
        if name == self.reference:
            return reference.multiply(arrays["x"], arrays["weights"], fixed["sizes"])
        return back_ends.multiply(name, arrays["x"], arrays["weights"], fixed["sizes"], self.options)
