"""The inference engine: many requests at once, over a paged cache."""

from importlib import import_module
from typing import TYPE_CHECKING

from .outputs import CompletionOutput, Delta, Logprob, RequestOutput
from .params import Prompt, SamplingParams

if TYPE_CHECKING:
    from .engine import eSurge

__all__ = ["CompletionOutput", "Delta", "Logprob", "Prompt", "RequestOutput", "SamplingParams", "eSurge"]


def __getattr__(name: str) -> object:
    """Imports on first use, so that a command reads its arguments without waiting for JAX."""
    if name != "eSurge":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return import_module(".engine", __name__).eSurge


def __dir__() -> list[str]:
    return __all__
