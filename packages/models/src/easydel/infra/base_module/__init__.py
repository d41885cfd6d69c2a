"""What every model shares, whatever its architecture: weights in and out, sharding, layer stacks, generation."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .config import ModelConfig
    from .generation.loop import Features, GenerativeModule
    from .hf.table import WeightTable
    from .module import EasyDeLBaseModule
    from .runtime import Runtime
    from .tracing import compiled

__all__ = ["EasyDeLBaseModule", "Features", "GenerativeModule", "ModelConfig", "Runtime", "WeightTable", "compiled"]

_HOMES = {
    "EasyDeLBaseModule": ".module",
    "Features": ".generation.loop",
    "GenerativeModule": ".generation.loop",
    "ModelConfig": ".config",
    "Runtime": ".runtime",
    "WeightTable": ".hf.table",
    "compiled": ".tracing",
}


def __getattr__(name: str) -> object:
    """Imports on first use, so that `text` can be had without waiting for JAX."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)


def __dir__() -> list[str]:
    return __all__
