"""MXFP4 (Open Compute Project, 2023), as in gpt-oss's experts: 32 floats of four bits share a power of two."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from easydel.infra.factory.hub import Json

from .format import Parts
from .nibbles import nibbles
from .published import Arrays, PublishedFormat, Shapes, Stored, modules


@dataclass(frozen=True)
class MXFP4(PublishedFormat):
    roles: ClassVar = {"{weight}_blocks": "codes", "{weight}_scales": "scales"}
    block_size: int = 32

    @classmethod
    def from_checkpoint(cls, config: Json) -> Self:
        return cls(only=modules(["experts"]), skipped=modules(config.get("modules_to_not_convert")))

    def parts(self, inputs: int, outputs: int) -> Shapes:
        return self.shapes(inputs, outputs, codes=(self.block_size // 2, jnp.uint8), scales=(1, jnp.uint8))

    def sizes(self, tensors: Mapping[str, Stored]) -> tuple[int, ...]:
        *experts, outputs, blocks, _ = tensors["codes"].shape
        return (*experts, blocks * self.block_size, outputs)

    def unpack(self, tensors: Arrays, inputs: int, outputs: int) -> Arrays:
        return {"codes": np.moveaxis(tensors["codes"], 0, -1), "scales": tensors["scales"].view(np.uint8).T[:, None]}

    def decode(self, parts: Parts) -> Float[Array, "padded_inputs outputs"]:
        codes = nibbles(parts["codes"]).astype(jnp.uint32)
        # The magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6 are three straight lines, each steeper than the last.
        rank = (codes & 7).astype(jnp.float32)
        magnitudes = jnp.maximum(rank / 2, jnp.maximum(rank - 2, 2 * rank - 8))
        # A scale is the exponent of a float32, which takes the code's sign too.
        signed = (codes & 8) << 28 | parts["scales"].astype(jnp.uint32) << 23
        return (magnitudes * jax.lax.bitcast_convert_type(signed, jnp.float32)).reshape(-1, codes.shape[-1])
