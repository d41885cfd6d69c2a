"""Registration and look-up."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from .registration import ModuleRegistration
from .tasks import ConfigType, TaskType

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

Class = TypeVar("Class", bound=type[Any])


class Registry:
    """Model classes by task and `model_type`, and config classes by `model_type`.

    In `entry_point_group`, each entry point is named after a `model_type` and points to the module that registers it.
    That module is imported when the type is first looked up.
    """

    # The classes imported so far.
    config_registry: dict[ConfigType, dict[str, type[Any]]]
    task_registry: dict[TaskType, dict[str, ModuleRegistration]]

    def __init__(self, entry_point_group: str | None = None) -> None:
        self._group = entry_point_group
        self.config_registry = {field: {} for field in ConfigType}
        self.task_registry = {task: {} for task in TaskType}

    def model_types(self) -> list[str]:
        """Every `model_type` that is registered or installed. Imports none of them."""
        return sorted({point.name for point in self._entry_points}.union(*self.task_registry.values()))

    def classes(self, model_type: str) -> dict[TaskType, type[Any]]:
        """The model class for each task that a `model_type` can do."""
        self.load(model_type)
        return {task: held[model_type].module for task, held in self.task_registry.items() if model_type in held}

    def register_config(
        self, config_type: str, config_field: ConfigType = ConfigType.MODULE_CONFIG
    ) -> Callable[[Class], Class]:
        """A class decorator. A class with no text form of its own gets one that shows its values."""

        def register(cls: Any) -> Any:
            if cls.__repr__ is object.__repr__:
                cls.__repr__ = _show_values
            self.config_registry[ConfigType(config_field)][config_type] = cls
            return cls

        return register

    def register_module(
        self,
        task_type: TaskType | str,
        config: type[Any],
        model_type: str,
        embedding_layer_names: list[str] | None = None,
        layernorm_names: list[str] | None = None,
    ) -> Callable[[Class], Class]:
        """A class decorator that also sets `_model_task` and `_model_type`. The latest registration wins."""
        task = TaskType(task_type)

        def register(cls: Any) -> Any:
            cls._model_task, cls._model_type = task, model_type
            registration = ModuleRegistration(cls, config, embedding_layer_names, layernorm_names)
            self.task_registry[task][model_type] = registration
            return cls

        return register

    def get_config(self, config_type: str, config_field: ConfigType = ConfigType.MODULE_CONFIG) -> type[Any]:
        """The config class of a `model_type`. Raises `KeyError` if there is none."""
        configs = self.config_registry[ConfigType(config_field)]
        if config_type not in configs:
            self.load(config_type)
        if config_type not in configs:
            raise KeyError(f"No config is registered as {config_type!r}. {self._advice(config_type, configs)}")
        return configs[config_type]

    def get_module_registration(self, task_type: TaskType | str, model_type: str) -> ModuleRegistration:
        """The classes of a `model_type` for one task. Raises `AssertionError` if there are none."""
        try:
            task = TaskType(task_type)
        except ValueError:
            tasks = [task.value for task in TaskType]
            near = get_close_matches(str(task_type), tasks) or tasks
            raise AssertionError(f"Unknown task {task_type!r}. Did you mean {' or '.join(near)}?") from None
        if model_type not in self.task_registry[task]:
            self.load(model_type)
        if model_type in self.task_registry[task]:
            return self.task_registry[task][model_type]
        others = [other.value for other in self.classes(model_type)]
        advice = f"Its tasks are: {', '.join(others)}." if others else self._advice(model_type)
        raise AssertionError(f"No {task.value} model is registered as {model_type!r}. {advice}")

    @cached_property
    def _entry_points(self) -> tuple["EntryPoint", ...]:
        from importlib.metadata import entry_points  # costs more than the rest of this package

        return tuple(entry_points(group=self._group)) if self._group else ()

    def load(self, model_type: str) -> None:
        """Imports the modules that installed packages name for a `model_type`. Look-ups do this themselves."""
        for point in self._entry_points:
            if point.name == model_type:
                point.load()

    def _advice(self, name: str, also: Iterable[str] = ()) -> str:
        known = sorted({*self.model_types(), *also} - {name})
        if near := get_close_matches(str(name).lower(), known):
            return f"Did you mean {' or '.join(near)}?"
        return f"Known: {', '.join(known)}." if known else "No models are installed: install easydel-models."


def _show_values(config: object) -> str:
    values = (f"{name}={value!r}" for name, value in vars(config).items() if not name.startswith("_"))
    return f"{type(config).__name__}({', '.join(values)})"
