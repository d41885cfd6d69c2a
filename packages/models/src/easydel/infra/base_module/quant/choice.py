"""Which format a checkpoint is read in, and which its kernels are held in."""

import re
from collections.abc import Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any, NamedTuple

from easydel.infra.factory.hub import Json

from .awq import AWQ
from .bitsandbytes import BitsAndBytes
from .compressed import CompressedTensors
from .format import WeightFormat
from .fp8 import FP8
from .gptq import GPTQ
from .mxfp4 import MXFP4
from .published import PublishedFormat, UnsupportedError

# By `quant_method`. They are no entry points, since `quantization.model` can't ask for them.
_PUBLISHED: dict[str, type[WeightFormat]] = {
    "fp8": FP8,
    "mxfp4": MXFP4,
    "bitsandbytes": BitsAndBytes,
    "gptq": GPTQ,
    "awq": AWQ,
    "compressed-tensors": CompressedTensors,
}
_READABLE = "FP8, MXFP4, bitsandbytes NF4, 4-bit GPTQ and AWQ, and compressed-tensors in FP8 or int4"


class Formats(NamedTuple):
    held_as: WeightFormat | None
    stored_as: WeightFormat | None


def take_quantization(config: Json) -> Any:
    """Removes what a config.json says of quantization, which would be false of an export, and gives it."""
    levels = [config, *(value for key, value in config.items() if key.endswith("_config") and isinstance(value, dict))]
    found = [level.pop(key, None) for level in levels for key in ("quantization_config", "compression_config")]
    return next(filter(None, found), None)


def find_formats(
    settings: Mapping[str, Any] | None, quantization: Any = None, source: object = None, widen: bool = False
) -> Formats:
    """`settings` is a config's `quantization` section, and `quantization` what the config.json of `source` says."""
    name, size = (settings or {}).get("model"), (settings or {}).get("block_size") or 64
    if not name and not quantization:
        return Formats(None, None)
    points = entry_points(group="easydel.weight_formats")
    # Another package's format wins over ours of the same name.
    known = {point.name: point for point in sorted(points, key=lambda point: not point.module.startswith(__package__))}
    stored = _stored_format(quantization, known, source) if quantization else None
    if not name:
        return Formats(stored if isinstance(stored, PublishedFormat) and not widen else None, stored)
    if stored and name == _method(quantization):
        return Formats(stored, stored)
    if name not in known:
        raise ValueError(f"quantization.model must be {' or '.join(sorted(known, reverse=True))}, not {name!r}")
    if not isinstance(size, int) or size < 2:
        raise ValueError(f"quantization.block_size must be at least 2, not {size!r}")
    return Formats(known[name].load()(block_size=size), stored)


def _method(quantization: Any) -> str | None:
    if not isinstance(quantization, dict):
        return None
    early = "bitsandbytes" if quantization.get("load_in_4bit") or quantization.get("load_in_8bit") else None
    return str(method).lower() if (method := quantization.get("quant_method") or early) else None


def _stored_format(quantization: Any, known: Mapping[str, EntryPoint], source: object) -> WeightFormat:
    method = _method(quantization) or ""
    scheme = f"the quant_method {method!r}" if method else "a quantization_config that has no quant_method"
    cls = known[method].load() if method in known else _PUBLISHED.get(method)
    try:
        if found := cls and cls.from_checkpoint(quantization):
            return found
    except UnsupportedError as error:
        scheme += f" with {error}"
    except (AttributeError, KeyError, TypeError, ValueError, re.error) as error:
        raise ValueError(f"{source}: the quantization_config for {method} is malformed ({error!r})") from error
    raise ValueError(
        f"{source} holds quantized weights, by {scheme}, which is not supported. These are: {_READABLE}. "
        "Load one of those or the unquantized model, which quantization.model can quantize."
    )
