"""NF4 as bitsandbytes saves it. Doubly quantized scales are widened as they load."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np
from jaxtyping import Array, Float

from easydel.infra.factory.hub import Json

from .format import Parts
from .nibbles import look_up, nibbles
from .published import Arrays, PublishedFormat, Shapes, Stored, modules, setting

# fmt: off
_LEVELS = (
    -1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
    -0.09105003625154495, 0.0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
    0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0,
)
# fmt: on


@dataclass(frozen=True)
class BitsAndBytes(PublishedFormat):
    """Its blocks run on from one output to the next. Ours don't, so they are smaller where 64 doesn't divide a row."""

    roles: ClassVar = {
        "{weight}": "codes",
        "{weight}.absmax": "scales",
        "{weight}.quant_map": "levels",
        "{weight}.nested_absmax": "outer_scales",
        "{weight}.nested_quant_map": "scale_levels",
        "{weight}.quant_state.bitsandbytes__nf4": "state",
    }

    @classmethod
    def from_checkpoint(cls, config: Json) -> Self:
        setting(config, "load_in_8bit", False)
        setting({"bnb_4bit_quant_type": "fp4"} | config, "bnb_4bit_quant_type", "nf4")
        return cls(skipped=modules(config.get("llm_int8_skip_modules")))

    def parts(self, inputs: int, outputs: int) -> Shapes:
        size = math.gcd(inputs, self.block_size)
        return replace(self, block_size=size).shapes(inputs, outputs, codes=(size // 2, np.uint8), scales=(1, "f4"))

    def sizes(self, tensors: Mapping[str, Stored]) -> tuple[int, ...]:
        outputs, inputs = json.loads(tensors["state"].raw().tobytes())["shape"]
        if inputs % 2:
            raise ValueError(f"its {inputs} inputs are an odd number")
        return inputs, outputs

    def unpack(self, tensors: Arrays, inputs: int, outputs: int) -> Arrays:
        state, scales = json.loads(tensors["state"].tobytes()), tensors["scales"]
        if not np.allclose(tensors["levels"].astype(np.float32), _LEVELS, rtol=2**-7):
            raise ValueError("its quant_map doesn't hold the levels of NF4")
        if "nested_offset" in state:
            outer = tensors["outer_scales"][np.arange(len(scales)) // state["nested_blocksize"]]
            scales = tensors["scale_levels"][scales] * outer + np.float32(state["nested_offset"])
        size, stored = math.gcd(inputs, self.block_size), state["blocksize"]
        if stored % size or len(scales) != -(-inputs * outputs // stored):
            raise ValueError(f"its blocksize is {stored}, with {len(scales)} scales")
        scales = scales.astype(np.float32)[np.arange(0, inputs * outputs, size) // stored]
        codes = tensors["codes"].ravel().view(np.uint8)  # For FSDP, the bytes are saved as floats.
        parts = {"codes": codes.reshape(outputs, -1, size // 2), "scales": scales.reshape(outputs, -1, 1)}
        return {name: np.moveaxis(part, 0, -1) for name, part in parts.items()}

    def decode(self, parts: Parts) -> Float[Array, "inputs outputs"]:
        values = look_up(_LEVELS, nibbles(parts["codes"], high_first=True)) * parts["scales"]
        return values.reshape(-1, values.shape[-1])
