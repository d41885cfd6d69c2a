"""AWQ (Lin et al., 2023) in four bits, in AutoAWQ's "gemm" layout."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Self

import numpy as np

from easydel.infra.factory.hub import Json

from .int4 import Int4, group_size
from .nibbles import split
from .published import Arrays, Stored, modules, setting


@dataclass(frozen=True)
class AWQ(Int4):
    roles: ClassVar = {"{module}.qweight": "codes", "{module}.qzeros": "zeros", "{module}.scales": "scales"}

    @classmethod
    def from_checkpoint(cls, config: Json) -> Self:
        setting(config, "bits", 4)
        setting(config, "version" if config.get("version") else "format", "gemm")
        if config.get("backend") == "llm-awq":
            setting(config, "backend", "autoawq")
        return cls(group_size(config.get("group_size", 128)), skipped=modules(config.get("modules_to_not_convert")))

    def sizes(self, tensors: Mapping[str, Stored]) -> tuple[int, ...]:
        inputs, words = tensors["codes"].shape
        return inputs, 8 * words

    def unpack(self, tensors: Arrays, inputs: int, outputs: int) -> Arrays:
        words = tensors["codes"].view(np.uint32)
        first, second = _by_output(words[::2]), _by_output(words[1::2])
        return self.arrange(inputs, first | second << 4, _by_output(tensors["zeros"]), tensors["scales"])


def _by_output(words: np.ndarray) -> np.ndarray:
    """A word holds eight outputs: the even ones, and then the odd ones."""
    return split(words).reshape(len(words), -1, 2, 4).swapaxes(2, 3).reshape(len(words), -1)
