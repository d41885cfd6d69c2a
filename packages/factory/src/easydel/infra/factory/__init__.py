"""The registry that finds a model's classes from its task and its `model_type`."""

from .catalog import Registry
from .registration import ModuleRegistration
from .tasks import ConfigType, TaskType

__all__ = ["ConfigType", "ModuleRegistration", "Registry", "TaskType", "register_config", "register_module", "registry"]

registry = Registry(entry_point_group="easydel.models")
register_config = registry.register_config
register_module = registry.register_module
