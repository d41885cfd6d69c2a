"""compressed-tensors, which LLM Compressor writes: float8, and four-bit integers."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from easydel.infra.factory.hub import Json

from .fp8 import FP8
from .int4 import Int4, group_size
from .nibbles import split
from .published import Arrays, PublishedFormat, Stored, UnsupportedError, any_of, block_size, setting

_OFFSET = 8  # Codes and zeros are signed, and are packed with this added.


@dataclass(frozen=True)
class CompressedTensors(Int4):
    """Its integers. Its float8 tensors are laid out as `FP8`'s."""

    roles: ClassVar = {
        "{weight}_packed": "codes",
        "{weight}_scale": "scales",
        "{weight}_shape": "shape",
        "{weight}_zero_point": "zeros",
        "{weight}_g_idx": "groups",
    }
    symmetric: bool = True

    @classmethod
    def from_checkpoint(cls, config: Json) -> PublishedFormat:  # type: ignore[override]
        layout = setting(config, "format", "pack-quantized", "float-quantized", "naive-quantized")
        if sparsity := config.get("sparsity_config"):
            setting({"sparsity_config": sparsity.get("format")}, "sparsity_config", "dense")
        if config.get("transform_config"):
            raise UnsupportedError("a transform_config")
        groups = [group for group in config["config_groups"].values() if group.get("weights")]
        if len(formats := {_weights(layout, group["weights"]) for group in groups}) != 1:
            raise UnsupportedError(f"{len(formats)} kinds of weights in its config_groups")
        targets = [target for group in groups for target in group["targets"]]
        by_class = any(target.isidentifier() and target[0].isupper() for target in targets)
        return replace(formats.pop(), only="" if by_class else _named(targets), skipped=_named(config.get("ignore")))

    def sizes(self, tensors: Mapping[str, Stored]) -> tuple[int, ...]:
        outputs, inputs = tensors["shape"].raw().tolist()
        return inputs, outputs

    def unpack(self, tensors: Arrays, inputs: int, outputs: int) -> Arrays:
        def by_group(values: np.ndarray) -> np.ndarray:
            return np.broadcast_to(values, (1, outputs)) if values.size == 1 else values.T

        scales = by_group(tensors["scales"])
        zeros = np.zeros(scales.shape, np.int8).T if self.symmetric else tensors["zeros"]
        zeros = split(zeros.T)[:, :outputs] if zeros.dtype == np.int32 else by_group(zeros + _OFFSET).astype(np.uint8)
        return self.arrange(inputs, tensors["codes"].view(np.uint8).T, zeros, scales, tensors.get("groups"))


def _weights(layout: str, weights: Json) -> PublishedFormat:
    kind, packed = f"{weights.get('type', 'int')}{weights.get('num_bits', 8)}", layout == "pack-quantized"
    if kind != ("int4" if packed else "float8"):
        raise UnsupportedError(f"{kind} weights in the format {layout!r}")
    if not packed:
        setting(weights, "symmetric", True)
    strategy = setting(weights, "strategy", "tensor", "channel", "group", *["block"] * (not packed))
    if strategy == "block":
        outputs, inputs = (block_size("block_structure", size) for size in weights["block_structure"])
        return FP8(inputs, tile_outputs=outputs)
    size = group_size(weights.get("group_size"))
    if not packed:
        return FP8(size)
    reordered = weights.get("actorder") in (True, "group", "dynamic")
    return CompressedTensors(size, reordered=reordered, symmetric=setting(weights, "symmetric", True, False))


def _named(names: Iterable[str] | None) -> str:
    return any_of(f"^(?:{name[3:]})" if name.startswith("re:") else f"^{re.escape(name)}$" for name in names or ())
