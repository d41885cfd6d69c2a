"""Putting a model class in the registry."""

from collections.abc import Callable
from typing import TypeVar

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.factory import TaskType, register_config, register_module

Model = TypeVar("Model", bound=type[EasyDeLBaseModule])


def register(*tasks: TaskType) -> Callable[[Model], Model]:
    """Registers a model for some tasks, and its `config_class`, under that config's `model_type`."""

    def decorate(model: Model) -> Model:
        config = model.config_class
        register_config(config.model_type)(config)
        for task in tasks:
            register_module(task, config, config.model_type)(model)
        return model

    return decorate
