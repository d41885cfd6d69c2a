"""Float8 (e4m3) weights, with a scale for each tile as in DeepSeek-V3, for each output, or for the whole matrix."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from easydel.infra.factory.hub import Json

from .format import Parts
from .published import Arrays, PublishedFormat, Shapes, Stored, block_size, in_blocks, modules, setting


@dataclass(frozen=True)
class FP8(PublishedFormat):
    """In memory each output has its own copy of a tile's scale, so the outputs shard anywhere."""

    # Despite its name, `scale_inv` multiplies too.
    roles: ClassVar = {"{weight}": "codes", "{weight}_scale_inv": "scales", "{weight}_scale": "scales"}
    keeps_layout: ClassVar = True
    block_size: int = 128
    tile_outputs: int = 1

    @classmethod
    def from_checkpoint(cls, config: Json) -> Self:
        setting(config, "fmt", "e4m3", "float8_e4m3fn")
        setting(config, "expert_dtype", "fp8")
        outputs, inputs = (block_size("weight_block_size", n) for n in config.get("weight_block_size") or (128, 128))
        skipped = modules(config.get("modules_to_not_convert") or config.get("ignored_layers"))
        return cls(inputs, skipped=skipped, tile_outputs=outputs)

    def parts(self, inputs: int, outputs: int) -> Shapes:
        return self.shapes(inputs, outputs, codes=(self.block_size, jnp.float8_e4m3fn), scales=(1, jnp.float32))

    def sizes(self, tensors: Mapping[str, Stored]) -> tuple[int, ...]:
        *experts, outputs, inputs = tensors["codes"].shape
        return (*experts, inputs, outputs)

    def unpack(self, tensors: Arrays, inputs: int, outputs: int) -> Arrays:
        scales = tensors["scales"]
        scales = np.exp2(scales - np.float32(127)) if scales.dtype == np.uint8 else scales.astype(np.float32)
        scales = scales.reshape(len(scales) if scales.ndim else 1, -1).T
        if (tiles := scales.shape[1]) not in (1, -(-outputs // self.tile_outputs)):
            raise ValueError(f"{outputs} outputs don't make {tiles} tiles of {self.tile_outputs}")
        scales = scales.repeat(self.tile_outputs if tiles > 1 else outputs, 1)[:, :outputs]
        return {"codes": in_blocks(tensors["codes"].T, self.block_size), "scales": self.for_each_block(scales, inputs)}

    def decode(self, parts: Parts) -> Float[Array, "padded_inputs outputs"]:
        return jnp.reshape(parts["codes"].astype(jnp.float32) * parts["scales"], (-1, parts["codes"].shape[-1]))
