"""ELM configs: one file that describes a model, its data and its training. Needs no JAX."""

from .builders import build_model, find_model
from .defaults import DEFAULTS
from .elarge_model import eLargeModel
from .files.writing import to_jsonable
from .normalizer import materialize_base_config, normalize, resolve_task, validate
from .problems import ConfigError
from .schema import Settings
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
from .validation import check_training, load_settings, resolve_config

__all__ = [
    "DEFAULTS",
    "ConfigError",
    "ELMConfig",
    "Settings",
    "as_map",
    "build_model",
    "check_training",
    "coerce_dtype",
    "coerce_precision",
    "deep_merge",
    "eLargeModel",
    "find_model",
    "infer_task_from_hf_config",
    "load_elm_config",
    "load_settings",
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
