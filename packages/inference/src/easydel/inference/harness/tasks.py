"""Finds and loads lm-eval's tasks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager

from easydel.infra.elarge_model.problems import did_you_mean


def load_tasks(tasks: str | Sequence[str], include_path: str | Sequence[str] | None, metadata: dict[str, Any]) -> Any:
    """lm-eval's `TaskDict`, with each task's data. A name may be a group, a tag, a pattern or a YAML file."""
    given = [tasks] if isinstance(tasks, str) else tasks
    if not (names := [name.strip() for some in given for name in some.split(",") if name.strip()]):
        raise ValueError("No task is named.")
    paths = [include_path] if isinstance(include_path, str) else include_path or ()
    folders = [Path(path).expanduser() for path in paths]
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise NotADirectoryError(f"The include path {missing[0]} is not a folder.")
    # lm-eval's own tasks are 14,000 files, which take many seconds to read.
    manager = TaskManager(include_path=folders, include_defaults=False, metadata=metadata)
    if not all(_is_whole(name, manager.task_index) for name in names):
        manager = TaskManager(include_path=folders, metadata=metadata)
    found = list(dict.fromkeys(task for name in names for task in _matches(name, manager, folders)))
    try:
        return manager.load(found)
    except Exception as error:  # Task files, their templates and their data sets share no narrower one.
        raise ValueError(f"lm-eval can't load {', '.join(names)}: {type(error).__name__}: {error}") from error


def _is_whole(name: Any, index: dict[str, Any], within: tuple[str, ...] = ()) -> bool:
    """Whether `index` has this name, and all members if it is a group. Other tasks could match a pattern or a tag."""
    entry = index.get(name) if isinstance(name, str) and name not in within else None
    if entry is None or entry.cfg is None:
        return False
    members = entry.cfg.get("task") if "group" in entry.cfg else []
    return isinstance(members, list) and all(_is_whole(member, index, (*within, name)) for member in members)


def _is_file(name: str) -> bool:
    return name.endswith((".yaml", ".yml")) and Path(name).expanduser().is_file()


def _matches(name: str, manager: TaskManager, folders: list[Path]) -> list[str]:
    if found := [name] if _is_file(name) or name in manager.task_index else manager.match_tasks([name]):
        return found
    cure = "; a file that isn't valid YAML, or whose name doesn't end in .yaml, is passed over" if folders else ""
    raise ValueError(f"lm-eval has no task {name!r}{did_you_mean(name, manager.all_tasks) or cure}")
