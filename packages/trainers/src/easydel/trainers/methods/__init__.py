"""The training methods. Each is named by its settings, which the entry points of `easydel.method_settings` list."""

import pkgutil

from easydel.infra.elarge_model import Settings
from easydel.infra.elarge_model.functions import PLACEHOLDER
from easydel.infra.factory import TaskType
from easydel.trainers.data import data_kind
from easydel.trainers.methods.base import Method, Terms
from easydel.trainers.methods.passed import instantiate

__all__ = ["Method", "Terms"]


def find_method(settings: Settings, task: TaskType, passed: type[Method] | None = None) -> Method:
    method = _made(settings, task, passed)
    method.look_up_model(settings)
    return method


def _made(settings: Settings, task: TaskType, passed: type[Method] | None) -> Method:
    trainer, traits, name = settings.trainer, settings.trainer.method_traits, settings.trainer.trainer_type
    if passed:
        return instantiate(passed, trainer, data_kind(settings, task))
    if PLACEHOLDER.fullmatch(name):
        raise ValueError(f"The method {name} was passed from Python, and must be again: train(config, method=...).")
    if not traits.method:
        raise ValueError(f"No installed package has trainer_type {name!r} in the easydel.methods entry-point group.")
    method = pkgutil.resolve_name(traits.method)
    return method(trainer.to_dict()) if traits.takes_dict else method(trainer, data_kind(settings, task))
