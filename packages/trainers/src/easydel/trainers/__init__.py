"""Fine-tuning and post-training from one ELM config."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from easydel.trainers.evaluation import evaluate
    from easydel.trainers.shipping.exporting import export
    from easydel.trainers.training import TrainResult, train

__all__ = ["TrainResult", "evaluate", "export", "train"]

_HOMES = {"TrainResult": "training", "evaluate": "evaluation", "export": "shipping.exporting", "train": "training"}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `easydel data`, `--help` and a mistake in a config don't wait for JAX."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
