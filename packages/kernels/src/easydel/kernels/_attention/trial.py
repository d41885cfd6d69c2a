"""A call of attention, as it is checked and timed."""

from dataclasses import dataclass, replace
from typing import Any, Self

import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from .._arrays import UNLIMITED
from .._trial import Arrays, Trial, rounded_up
from . import back_ends
from .problem import Mask, Operands, Options

_SMALL = 1100  # More than two of the largest blocks, and a multiple of none.


@dataclass(frozen=True)
class AttentionTrial(Trial):
    operation = "attention"
    reference = "vanilla"

    scores: tuple[int, ...]  # batch, heads, queries, keys
    group: int
    dims: tuple[int, int]
    dtype: DTypeLike
    precision: PrecisionLike
    options: Options
    causal: bool = True
    segments: bool = True
    offset: int | None = 0  # None is traced
    window: int | None = UNLIMITED
    bias: tuple[bool, ...] | None = None  # which axes of the scores it has
    sinks: bool = False

    @classmethod
    def of(cls, operands: Operands, mask: Mask, options: Options) -> Self:
        q, k, v, bias, sinks = operands
        offset, window = (x if isinstance(x, int) else None for x in (mask.offset, mask.window))
        return cls(
            scores=(len(q), q.shape[2], q.shape[1], k.shape[1]),
            group=q.shape[2] // k.shape[2],
            dims=(q.shape[3], v.shape[3]),
            dtype=q.dtype,
            precision=options.precision,
            options=options,
            causal=mask.causal,
            segments=mask.q_segments is not None,
            offset=offset,
            window=window,
            bias=None if bias is None else tuple(size > 1 for size in bias.shape),
            sinks=sinks is not None,
        )

    def describe(self) -> str:
        batch, heads, queries, keys = self.scores
        features = {
            "causal": self.causal,
            "segments": self.segments,
            f"window {self.window or 'traced'}": self.window != UNLIMITED,
            "offset" if self.offset else "offset traced": self.offset != 0,
            "soft cap": self.options.softcap,
            f"bias {self.bias}": self.bias,
            "sinks": self.sinks,
            f"precision {self.precision}": self.precision,
        }
        sizes = f"{rounded_up(batch)} x {rounded_up(queries)} x {rounded_up(keys)}"
        widths = f"{heads}/{heads // self.group} heads of {self.dims[0]}/{self.dims[1]} {jnp.dtype(self.dtype).name}"
        return ", ".join([sizes, widths, *(name for name, present in features.items() if present)])

    def small(self) -> Self:
        batch, heads, queries, keys = self.scores
        queries, keys, group = min(queries, _SMALL), min(keys, _SMALL), min(self.group, 2)
        return replace(
            self,
            scores=(min(batch, 2), min(heads // self.group, 2) * group, queries, keys),
            group=group,
            offset=self.offset and keys - queries,
            window=self.window if self.window in (None, UNLIMITED) else min(self.window, _SMALL // 4),
        )

    def inputs(self) -> tuple[dict[str, ShapeDtypeStruct], dict[str, Any]]:
        batch, heads, queries, keys = self.scores
        shapes = {
            "q": ShapeDtypeStruct((batch, queries, heads, self.dims[0]), self.dtype),
            "k": ShapeDtypeStruct((batch, keys, heads // self.group, self.dims[0]), self.dtype),
            "v": ShapeDtypeStruct((batch, keys, heads // self.group, self.dims[1]), self.dtype),
        }
        if self.bias:
            sizes = (size if present else 1 for size, present in zip(self.scores, self.bias, strict=True))
            shapes["bias"] = ShapeDtypeStruct(tuple(sizes), self.dtype)
        if self.sinks:
            shapes["sinks"] = ShapeDtypeStruct((heads,), jnp.float32)
        fixed: dict[str, Any] = {"offset": np.int32(keys - queries), "window": np.int32(keys // 4 + 1)}
        if self.segments:
            # Documents of a half, a quarter, an eighth and a sixteenth of the row, and then padding.
            ids = 1 + np.log2(keys / (keys - np.arange(keys))).astype(np.int32)
            # Fewer queries than keys meet the row's end, so then it runs the other way.
            fixed["kv_segments"] = np.tile(np.where(ids > 4, 0, ids)[:: -1 if queries < keys else 1], (batch, 1))
            if queries != keys:
                fixed["q_segments"] = fixed["kv_segments"][:, (np.arange(queries) + keys - queries).clip(0)]
        return shapes, fixed

    def problem(self, arrays: dict[str, Any], fixed: dict[str, Any]) -> tuple[Operands, Mask, Options]:
        operands = Operands(arrays["q"], arrays["k"], arrays["v"], arrays.get("bias"), arrays.get("sinks"))
        offset, window = fixed["offset"] if self.offset is None else self.offset, self.window or fixed["window"]
        kv_segments = fixed.get("kv_segments")
        mask = Mask(fixed.get("q_segments", kv_segments), kv_segments, offset, window, self.causal)
        # A model's own scale may be 1, at which the softmax of random inputs would be one-hot.
        return operands, mask, replace(self.options, scale=self.dims[0] ** -0.5)

    def run(self, name: str, arrays: Arrays, fixed: Arrays) -> Array:
        operands, mask, options = self.problem(arrays, fixed)
        return back_ends.attend(
            name, operands, mask, replace(options, precision=None) if name == self.reference else options
        )
