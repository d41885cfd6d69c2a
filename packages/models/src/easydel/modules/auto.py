"""Loading a model without naming its class."""

import os
from difflib import get_close_matches
from typing import Any

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.factory import TaskType, registry
from easydel.infra.factory.hub import ModelFiles
from easydel.infra.factory.inference import infer_task


def load_model(
    name_or_path: str | os.PathLike[str], task: TaskType | str | None = None, **options: Any
) -> EasyDeLBaseModule:
    """Loads a folder or a Hub model for `task`, by default the one that it was saved for.

    `options` are those of `EasyDeLBaseModule.from_pretrained`.
    """
    source = ModelFiles(name_or_path, options.get("revision"), options.get("token"), options.get("cache_dir"))
    config = source.config()
    model_type = str(config.get("model_type"))
    if not (classes := registry.classes(model_type)):
        known = sorted(registry.model_types())
        near = get_close_matches(model_type, known) or known
        raise ValueError(f"{source} has the model_type {model_type!r}, which is not supported; see {', '.join(near)}")
    task = TaskType.AUTO_BIND if task is None else TaskType(task)
    if task is TaskType.AUTO_BIND:
        task = infer_task(config, registry, as_saved=True)
    if task not in classes:
        raise ValueError(f"A {model_type} model can't do the task {task.value}, only {', '.join(classes)}")
    return classes[task].from_pretrained(name_or_path, **options)
