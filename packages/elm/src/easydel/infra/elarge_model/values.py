"""Conversions between the values that people write and plain data."""

import dataclasses
import os
import re
import sys
from collections.abc import Iterable, Mapping
from enum import Enum
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from easydel.infra.etils.choices import fold
from easydel.infra.factory import TaskType

from .problems import did_you_mean

if TYPE_CHECKING:
    import jax
    import numpy as np

MAX_DEPTH = 64

_FP8_FORMATS = ("e5m2", "e4m3", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2fnuz", "e3m4", "e8m0fnu")
_SHORT_DTYPES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp32": "float32",
    "fp64": "float64",
    "f16": "float16",
    "f32": "float32",
    "f64": "float64",
    "fp8": "float8_e5m2",
    "float8": "float8_e5m2",
} | {f"fp8_{name}": f"float8_{name}" for name in _FP8_FORMATS}
DTYPES = {name: name for name in _SHORT_DTYPES.values()} | _SHORT_DTYPES
PRECISIONS = {name: name for name in ("default", "high", "highest")} | {
    "fastest": "default",
    "bfloat16": "default",
    "bfloat16_3x": "high",
    "tensorfloat32": "high",
    "float32": "highest",
}
# The Hub's pipelines, and PEFT's name, for the tasks that we spell otherwise.
TASK_NAMES = {
    fold(name): task
    for task, names in {
        TaskType.CAUSAL_LM: "text-generation conversational",
        TaskType.SEQUENCE_CLASSIFICATION: "text-classification sentiment-analysis zero-shot-classification",
        TaskType.SEQUENCE_TO_SEQUENCE: "text2text-generation translation summarization seq_2_seq_lm",
        TaskType.SPEECH_SEQUENCE_TO_SEQUENCE: "automatic-speech-recognition",
        TaskType.IMAGE_TEXT_TO_TEXT: "image-to-text visual-question-answering",
        TaskType.BASE_MODULE: "feature-extraction sentence-similarity",
        TaskType.BASE_VISION: "image-feature-extraction",
    }.items()
    for name in names.split()
} | {"text_ranking": TaskType.SEQUENCE_CLASSIFICATION}

_INTEGER = re.compile(r"[-+]?(0|[1-9](_?\d){0,99})", re.ASCII)
_FLOAT = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=e))(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)


class Bare(str):
    """A scalar written with no quotes. The schema decides what it is: `1e5` is a number as a rate, text as a name."""

    def guess(self) -> bool | int | float | str:
        """Its value where the schema allows anything."""
        if self.lower() in ("true", "false"):
            return self.lower() == "true"
        if _INTEGER.fullmatch(self):
            return int(self)
        return float(self) if _FLOAT.fullmatch(self) else str(self)


def plain(value: Any, depth: int = 0) -> Any:
    """A copy made of dicts, lists and scalars: enums, dtypes and paths become text. Other objects pass through."""
    if depth > MAX_DEPTH:
        raise ValueError(f"The config nests deeper than {MAX_DEPTH} levels, or contains itself")
    if isinstance(value, Bare):
        return value.guess()
    if isinstance(value, Enum):
        return value.value if isinstance(value.value, str) else value.name.lower()
    if is_record(value):
        return {str(getattr(key, "value", key)): plain(item, depth + 1) for key, item in fields_of(value).items()}
    if isinstance(value, list | tuple):
        return [plain(item, depth + 1) for item in value]
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    if hasattr(value, "read_text"):
        return str(value)
    if numpy := sys.modules.get("numpy"):  # otherwise none of its objects can exist
        if isinstance(value, numpy.generic):
            return value.item()
        if isinstance(value, numpy.dtype) or (isinstance(value, type) and hasattr(value, "dtype")):
            return numpy.dtype(value).name
    return value


def is_record(value: Any) -> bool:
    """Whether a value is a mapping, typed settings, or a dataclass instance that is data rather than a function."""
    is_data = dataclasses.is_dataclass(value) and not callable(value)
    return is_data or isinstance(value, Mapping) or _is_settings(value)


def is_rows(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping)
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


def _is_settings(value: object) -> bool:
    return isinstance(value, BaseModel) and hasattr(value, "to_dict")


def fields_of(record: Any) -> Mapping[Any, Any]:
    """A mapping itself, or the fields of a dataclass that aren't None. Nothing is copied."""
    if isinstance(record, Mapping):
        return record
    if _is_settings(record):
        return record.to_dict()
    if not is_record(record):
        raise TypeError(f"A config is a mapping or a dataclass instance, not {type(record).__name__}")
    values = {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}
    return {name: value for name, value in values.items() if value is not None}


def lookup(config: object, path: str) -> Any:
    """The value at a dotted path in dicts or typed settings, or None."""
    for name in path.split("."):
        values = vars(config) if _is_settings(config) else config
        config = values.get(name) if isinstance(values, dict) else None
    return config


def as_map(cfg: object) -> dict[str, Any]:
    """A new dict with the contents of a mapping, or of a dataclass without its `None` values.

    Raises:
        TypeError: `cfg` is neither.
    """
    if dataclasses.is_dataclass(cfg) and not callable(cfg) and not isinstance(cfg, Mapping):
        return prune_nones(dataclasses.asdict(cfg))
    return _rebuild(fields_of(cfg), keep_nones=True)


def prune_nones(obj: Any) -> Any:
    """A copy whose dicts, at any depth, have no `None` values. Lists and tuples keep their length and type."""
    return _rebuild(obj, keep_nones=False)


def deep_merge(base: Mapping[str, Any], overlay: Mapping[str, Any]) -> dict[str, Any]:
    """A new dict in which `overlay` wins. Two mappings under one key are merged; anything else is replaced."""
    return _rebuild(layered(base, overlay), keep_nones=True)


def layered(base: Any, overlay: Any) -> Any:
    """`deep_merge` without the copy: the result shares the parts that only one side has."""
    if not (isinstance(base, Mapping) and isinstance(overlay, Mapping)):
        return overlay
    return {**base, **{key: layered(base.get(key), value) for key, value in overlay.items()}}


def _rebuild(value: Any, keep_nones: bool) -> Any:
    if isinstance(value, Mapping):
        return {key: _rebuild(item, keep_nones) for key, item in value.items() if keep_nones or item is not None}
    if isinstance(value, list | tuple):
        return getattr(value, "_make", type(value))(_rebuild(item, keep_nones) for item in value)
    return value.copy() if isinstance(value, set) else value


def coerce_dtype(x: Any) -> "np.dtype[Any]":
    """The NumPy dtype, equal to JAX's, for a name such as `"bf16"`, a dtype or a scalar type. `None` is float32.

    Raises:
        ValueError: `x` names no dtype.
    """
    import ml_dtypes  # noqa: F401 - teaches NumPy the names of bfloat16 and the 8-bit floats
    import numpy as np

    if x is None:
        return np.dtype("float32")
    name = DTYPES.get(fold(x), fold(x)) if isinstance(x, str) else x
    try:
        dtype = np.dtype(name)
        # NumPy also reads type codes, which would let typos such as "b" and "f8" through.
        if not dtype.hasobject and (not isinstance(x, str) or dtype.name == name):
            return dtype
    except (TypeError, ValueError, SyntaxError):
        pass
    raise ValueError(f"Unknown dtype {x!r}{did_you_mean(str(x), DTYPES)}")


def coerce_precision(p: Any) -> "jax.lax.Precision | None":
    """The `jax.lax.Precision` for a name in any letter case. `None` stays `None`, and needs no JAX.

    Raises:
        ValueError: `p` names no precision.
    """
    if p is None:
        return None
    name = fold(str(plain(p)))
    if name not in PRECISIONS:
        raise ValueError(f"Unknown precision {p!r}{did_you_mean(name, PRECISIONS)}")
    try:
        import jax
    except ImportError as error:
        raise ImportError("A precision is a JAX object: install easydel-models, or jax alone") from error
    return jax.lax.Precision[PRECISIONS[name].upper()]


def normalize_task(t: TaskType | str | None) -> TaskType | None:
    """The task that a value, a member's name, a short name such as `"lm"` or a Hub pipeline means; else `None`."""
    try:
        return TASK_NAMES.get(fold(str(t))) or TaskType(t)
    except ValueError:
        return None
