"""A call of paged attention, as it is checked and timed."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from .._arrays import UNLIMITED
from .._trial import Arrays, Trial, rounded_up
from . import back_ends
from .pages import Contents, Pages
from .problem import Operands, Options

_HELD = 1100  # In the longest row: more than two of the largest blocks, and a multiple of none.


@dataclass(frozen=True)
class PagedTrial(Trial):
    operation = "paged_attention"
    has_gradients = False

    tokens: tuple[int, int]  # rows, length
    table: tuple[int, int]  # max_pages, page_size
    kv_heads: int
    channels: tuple[int, int | None]
    cache_dtype: DTypeLike
    dtype: DTypeLike
    precision: PrecisionLike
    options: Options
    poisoned: bool = False  # Page 0 is NaN, at the cost of a copy.

    @classmethod
    def of(cls, operands: Operands, options: Options) -> Self:
        q, pages, table, _, _ = operands
        return cls(
            tokens=(len(q), q.shape[2] // options.group),
            table=(table.shape[1], pages.keys.shape[2]),
            kv_heads=q.shape[1],
            channels=(q.shape[3], None if pages.values is None else pages.values.shape[3]),
            cache_dtype=pages.contents.dtype,
            dtype=q.dtype,
            precision=options.precision,
            options=options,
        )

    def describe(self) -> str:
        (rows, length), (max_pages, size), options = self.tokens, self.table, self.options
        features = {
            "latent": self.channels[1] is None,
            f"window {options.window}": options.window != UNLIMITED,
            "soft cap": options.softcap,
            f"precision {self.precision}": self.precision,
        }
        parts = [
            f"{rounded_up(rows)} x {rounded_up(length)}",
            f"{self.kv_heads * options.group}/{self.kv_heads} heads of {self.channels[0]}/{options.value_dim} "
            + jnp.dtype(self.dtype).name,
            f"{rounded_up(max_pages)} pages of {size} {jnp.dtype(self.cache_dtype).name}",
        ]
        return ", ".join([*parts, *(name for name, present in features.items() if present)])

    def small(self) -> Self:
        (_, length), (max_pages, size), window = self.tokens, self.table, self.options.window
        return replace(
            self,
            tokens=(4, min(length, max(600 // self.options.group, 2))),
            table=(min(max_pages, -(-2 * _HELD // size)), size),
            kv_heads=min(self.kv_heads, 2),
            options=replace(self.options, window=window if window == UNLIMITED else min(window, _HELD // 4)),
            poisoned=True,
        )

    def inputs(self) -> tuple[dict[str, ShapeDtypeStruct], dict[str, Any]]:
        """Rows of falling lengths, in shuffled pages. The second is half full, and the third is empty."""
        (rows, length), (max_pages, size) = self.tokens, self.table
        counts = np.full(rows, min(length, max_pages * size))
        counts[1:2], counts[2:3] = -(-counts[0] // 2), 0
        held = np.minimum(_HELD * np.arange(rows, 0, -1) // rows, max_pages * size - counts)
        starts = size * np.arange(max_pages)
        live = (starts < (held + counts)[:, None]) & (starts + size > (held - self.options.window + 1)[:, None])
        table = np.zeros(live.shape, np.int32)
        table[live] = 1 + np.random.default_rng(0).permutation(live.sum())

        pool = 1 + live.sum(), self.kv_heads, size
        shapes = {
            name: ShapeDtypeStruct((*pool, dim), self.cache_dtype)
            for name, dim in zip(("keys", "values"), self.channels, strict=True)
            if dim
        }
        shapes["q"] = ShapeDtypeStruct((rows, self.kv_heads, length * self.options.group, self.channels[0]), self.dtype)
        return shapes, {"table": table, "held": np.int32(held), "counts": np.int32(counts)}

    def problem(self, arrays: dict[str, Any], fixed: dict[str, Any]) -> tuple[Operands, Options]:
        pages = Pages(arrays["keys"], arrays.get("values"), Contents(*self.channels, arrays["keys"].dtype))
        if self.poisoned:
            pages = jax.tree.map(lambda pool: pool.at[0].set(jnp.nan), pages)
        # A model's own scale may be 1, at which the softmax of random inputs would be one-hot.
        return Operands(arrays["q"], pages, **fixed), replace(self.options, scale=self.channels[0] ** -0.5)

    def run(self, name: str, arrays: Arrays, fixed: Arrays) -> Array:
        operands, options = self.problem(arrays, fixed)
        out, lse = back_ends.attend(
            name, operands, replace(options, precision=None) if name == self.reference else options
        )
        return out * jax.nn.sigmoid(lse - np.log(_HELD))[..., None]  # As a sink would, so that `lse` is checked too.
