"""`(code - zero) * scale` in four bits, for groups of inputs. GPTQ, AWQ and compressed-tensors pack it differently."""

from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .format import Parts
from .nibbles import nibbles
from .published import Arrays, PublishedFormat, Shapes, block_size, in_blocks


@dataclass(frozen=True)
class Int4(PublishedFormat):
    reordered: bool = False  # "Act-order": a group's inputs are not neighbours, so the part `groups` has each one's.

    def parts(self, inputs: int, outputs: int) -> Shapes:
        size = self.block_size
        parts = self.shapes(inputs, outputs, codes=(size // 2, np.uint8), zeros=(1, np.uint8), scales=(1, np.float32))
        return parts | self.shapes(inputs, 1, groups=(size, np.int32)) if self.reordered else parts

    def arrange(
        self, inputs: int, pairs: np.ndarray, zeros: np.ndarray, scales: np.ndarray, groups: np.ndarray | None = None
    ) -> Arrays:
        """`pairs` has a byte for two inputs, the first in its low half. `zeros` and `scales` have a row a group."""
        parts = {
            "codes": in_blocks(pairs[: -(-inputs // 2)], self.block_size // 2),
            "zeros": self.for_each_block(zeros, inputs),
            "scales": self.for_each_block(scales.astype(np.float32), inputs),
        }
        in_order = np.arange(inputs) // self.block_size
        if groups is None or len(scales) == 1:
            groups = in_order
        elif groups.shape != (inputs,) or not 0 <= groups.min() <= groups.max() < len(scales):
            raise ValueError(f"its g_idx doesn't put {inputs} inputs in {len(scales)} groups")
        if self.reordered:
            parts["groups"] = in_blocks(groups.astype(np.int32)[:, None], self.block_size)
        elif not np.array_equal(groups, in_order):
            raise ValueError("its g_idx reorders the inputs, though act-order is off")
        return parts

    def decode(self, parts: Parts) -> Float[Array, "padded_inputs outputs"]:
        zeros, scales = parts["zeros"], parts["scales"]
        if self.reordered:
            zeros, scales = (part[:, 0].at[parts["groups"][..., 0]].get(mode="clip") for part in (zeros, scales))
        values = (nibbles(parts["codes"]).astype(jnp.float32) - zeros) * scales
        return values.reshape(-1, values.shape[-1])


def group_size(value: Any) -> int:
    """A matrix with one group has a copy of its scales for every 128 inputs, so that its inputs can be sharded."""
    return 128 if value in (None, -1) else block_size("group_size", value, multiple=2)
