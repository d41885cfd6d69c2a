"""The training methods. Each is named by its settings, which the entry points of `easydel.method_settings` list."""

import pkgutil

from easydel.infra.elarge_model import Settings
from easydel.infra.factory import TaskType
from easydel.trainers.data import data_kind
from easydel.trainers.methods.base import Method, Terms

__all__ = ["Method", "Terms"]


def find_method(settings: Settings, task: TaskType) -> Method:
    trainer, traits = settings.trainer, settings.trainer.method_traits
    if not traits.method:
        name = trainer.trainer_type
        raise ValueError(f"No installed package has trainer_type {name!r} in the easydel.methods entry-point group.")
    method = pkgutil.resolve_name(traits.method)
    return method(trainer.to_dict()) if traits.takes_dict else method(trainer, data_kind(settings, task))
