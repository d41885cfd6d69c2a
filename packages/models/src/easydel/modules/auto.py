"""Loading a model without naming its class."""

import os
from contextlib import suppress
from difflib import get_close_matches
from typing import Any

from easydel.infra.base_module import GenerativeModule
from easydel.infra.base_module.hf.source import Source
from easydel.infra.factory import TaskType, registry


def load_model(name_or_path: str | os.PathLike[str], task: TaskType | str | None = None, **options: Any) -> Any:
    """Loads a folder or a Hub model for `task`, by default the one that it was saved for.

    `options` are those of `EasyDeLBaseModule.from_pretrained`.
    """
    source = Source(name_or_path, options.get("revision"), options.get("token"), options.get("cache_dir"))
    config = source.config()
    model_type = str(config.get("model_type"))
    classes = {}
    for candidate in TaskType:
        with suppress(AssertionError):
            classes[candidate] = registry.get_module_registration(candidate, model_type).module
    if not classes:
        known = sorted(registry.model_types())
        near = get_close_matches(model_type, known) or known
        raise ValueError(f"{source} has the model_type {model_type!r}, which is not supported; see {', '.join(near)}")
    if task is None or TaskType(task) is TaskType.AUTO_BIND:
        saved_as = config.get("architectures") or ()
        chosen = max(classes.values(), key=lambda cls: (cls.__name__ in saved_as, issubclass(cls, GenerativeModule)))
    elif (chosen := classes.get(TaskType(task))) is None:  # type: ignore[assignment]
        tasks = ", ".join(known_task.value for known_task in classes)
        raise ValueError(f"A {model_type} model can't do the task {TaskType(task).value}, only {tasks}")
    return chosen.from_pretrained(name_or_path, **options)
