"""The names that every part of the stack shares: enums, their literal types, and command-line flags."""

from .choices import (
    AVAILABLE_ATTENTION_MECHANISMS,
    AVAILABLE_GRADIENT_CHECKPOINT_TARGETS,
    AVAILABLE_GRADIENT_CHECKPOINTS,
    AVAILABLE_OPTIMIZERS,
    AVAILABLE_SCHEDULERS,
    AVAILABLE_SPARSE_MODULE_TYPES,
    DEFAULT_ATTENTION_MECHANISM,
    EasyDeLBackends,
    EasyDeLGradientCheckPointers,
    EasyDeLOptimizers,
    EasyDeLPlatforms,
    EasyDeLSchedulers,
)
from .flags import StoreTupleAction, define_flags_with_default

__all__ = [
    "AVAILABLE_ATTENTION_MECHANISMS",
    "AVAILABLE_GRADIENT_CHECKPOINTS",
    "AVAILABLE_GRADIENT_CHECKPOINT_TARGETS",
    "AVAILABLE_OPTIMIZERS",
    "AVAILABLE_SCHEDULERS",
    "AVAILABLE_SPARSE_MODULE_TYPES",
    "DEFAULT_ATTENTION_MECHANISM",
    "EasyDeLBackends",
    "EasyDeLGradientCheckPointers",
    "EasyDeLOptimizers",
    "EasyDeLPlatforms",
    "EasyDeLSchedulers",
    "StoreTupleAction",
    "define_flags_with_default",
]
