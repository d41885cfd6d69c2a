"""Fine-tuning and post-training from one ELM config."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from easydel.trainers.evaluation import evaluate, score
    from easydel.trainers.methods import Method, Terms
    from easydel.trainers.prediction import predict
    from easydel.trainers.result import TrainResult
    from easydel.trainers.run.callbacks import Callback
    from easydel.trainers.shipping.exporting import export
    from easydel.trainers.shipping.pushing import push
    from easydel.trainers.training import train

__all__ = ["Callback", "Method", "Terms", "TrainResult", "evaluate", "export", "predict", "push", "score", "train"]

_HOMES = {
    "Callback": "run.callbacks",
    "Method": "methods",
    "Terms": "methods",
    "TrainResult": "result",
    "evaluate": "evaluation",
    "export": "shipping.exporting",
    "predict": "prediction",
    "push": "shipping.pushing",
    "score": "evaluation",
    "train": "training",
}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that `easydel data`, `--help` and a mistake in a config don't wait for JAX."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
