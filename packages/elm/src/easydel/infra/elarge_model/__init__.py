"""ELM configs: one file that describes a model, its data and its training. Needs no JAX."""

from .builders import build_model, find_model
from .defaults import DEFAULTS
from .normalizer import materialize_base_config, normalize, resolve_task, validate
from .problems import ConfigError
from .types import ELMConfig
from .utils import (
    as_map,
    coerce_dtype,
    coerce_precision,
    deep_merge,
    infer_task_from_hf_config,
    load_elm_config,
    normalize_task,
    prune_nones,
    save_elm_config,
)
from .validation import resolve_config
from .writing import to_jsonable

__all__ = [
    "DEFAULTS",
    "ConfigError",
    "ELMConfig",
    "as_map",
    "build_model",
    "coerce_dtype",
    "coerce_precision",
    "deep_merge",
    "find_model",
    "infer_task_from_hf_config",
    "load_elm_config",
    "materialize_base_config",
    "normalize",
    "normalize_task",
    "prune_nones",
    "resolve_config",
    "resolve_task",
    "save_elm_config",
    "to_jsonable",
    "validate",
]
