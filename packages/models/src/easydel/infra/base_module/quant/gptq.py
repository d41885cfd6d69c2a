"""GPTQ (Frantar et al., 2022) in four bits, as AutoGPTQ and GPTQModel save it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from easydel.infra.factory.hub import Json

from .int4 import Int4, group_size
from .nibbles import split
from .published import Arrays, Stored, UnsupportedError, any_of, modules, setting


@dataclass(frozen=True)
class GPTQ(Int4):
    """A word of `qweight` holds eight inputs, and one of `qzeros` eight outputs."""

    roles: ClassVar = {
        "{module}.qweight": "codes",
        "{module}.qzeros": "zeros",
        "{module}.scales": "scales",
        "{module}.g_idx": "groups",
    }
    lowered_zeros: bool = True  # The first version stores each zero less one.

    @classmethod
    def from_checkpoint(cls, config: Json) -> Self:
        setting(config, "bits", 4)
        setting(config, "pack_dtype", "int32")
        setting(config, "is_marlin_format", False)
        version = setting(
            config, "checkpoint_format" if config.get("checkpoint_format") else "format", "gptq", "gptq_v2"
        )
        rules = config.get("dynamic") or {}
        for pattern, changes in rules.items():
            if any(changes.get(key, config.get(key)) != config.get(key) for key in ("bits", "group_size", "desc_act")):
                raise UnsupportedError(f"other settings for {pattern!r} under dynamic")
        return cls(
            group_size(config.get("group_size", 128)),
            only=modules(name for names in config.get("modules_in_block_to_quantize") or () for name in names),
            skipped=any_of(f"^{pattern[2:]}" for pattern in rules if pattern.startswith("-:")),
            reordered=setting(config, "desc_act", False, True),
            lowered_zeros=version == "gptq",
        )

    def sizes(self, tensors: Mapping[str, Stored]) -> tuple[int, ...]:
        words, outputs = tensors["codes"].shape
        return 8 * words, outputs

    def unpack(self, tensors: Arrays, inputs: int, outputs: int) -> Arrays:
        # GPTQModel subtracts from whole words, so a zero of 0 has borrowed from its neighbour.
        zeros = tensors["zeros"].view(np.uint32) + np.uint32(0x11111111 * self.lowered_zeros)
        pairs = tensors["codes"].view(np.uint8).reshape(-1, outputs, 4).swapaxes(1, 2).reshape(-1, outputs)
        return self.arrange(inputs, pairs, split(zeros), tensors["scales"], tensors.get("groups"))
