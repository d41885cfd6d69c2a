"""lm-eval's tasks, on the engine. Importing this registers lm-eval's model `easydel`."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

if find_spec("lm_eval") is None:
    raise ImportError("Tasks need lm-eval: pip install 'easydel-inference[eval]'")

import lm_eval.models  # noqa: F401 - lm-eval registers its own models by itself only while it knows no other.
from lm_eval.api.registry import model_registry

if TYPE_CHECKING:
    from .cli import command
    from .evaluation import check, evaluate
    from .model import EasyDeLLM

__all__ = ["EasyDeLLM", "check", "command", "evaluate"]

_FILES = {"EasyDeLLM": "model", "check": "evaluation", "command": "cli", "evaluate": "evaluation"}

if "easydel" not in model_registry:
    model_registry.register("easydel", target=f"{__name__}.model:EasyDeLLM")


def __getattr__(name: str) -> object:
    """Imports on first use, so that a command reads its arguments without waiting for JAX."""
    if name not in _FILES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f".{_FILES[name]}", __name__), name)


def __dir__() -> list[str]:
    return __all__
