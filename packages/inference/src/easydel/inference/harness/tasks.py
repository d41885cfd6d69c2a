"""Finds and loads lm-eval's tasks. Its own 14,000 files take seconds to index, so a job that needs none skips them."""

import fnmatch
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lm_eval.tasks import TaskManager

from easydel.infra.elarge_model.problems import did_you_mean

_FILES = (".yaml", ".yml")


def load_tasks(tasks: str | Sequence[str], include_path: str | Sequence[str] | None, metadata: dict[str, Any]) -> Any:
    """lm-eval's `TaskDict`, with each task's data. A name may be a group, a tag, a pattern or a YAML file."""
    given = [tasks] if isinstance(tasks, str) else tasks
    if not (names := [name.strip() for some in given for name in some.split(",") if name.strip()]):
        raise ValueError("No task is named.")
    paths = [include_path] if isinstance(include_path, str) else include_path or ()
    folders = [Path(path).expanduser() for path in paths]
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise NotADirectoryError(f"The include path {missing[0]} is not a folder.")
    if lost := [name for name in names if name.endswith(_FILES) and not Path(name).expanduser().is_file()]:
        raise FileNotFoundError(f"There is no task file {lost[0]}.")
    manager = TaskManager(include_path=folders, include_defaults=False, metadata=metadata)
    index = manager.task_index
    if not _is_within(names, index):
        index.update(_built_in() | index)  # The user's win, as in lm-eval.
    found = list(dict.fromkeys(task for name in names for task in _matches(name, index)))
    try:
        return manager.load(found)
    except Exception as error:  # Task files, their templates and their data sets share no narrower one.
        why = _cause(error, [index[name].cfg or {} for name in found if name in index], index)
        raise ValueError(f"lm-eval can't load {', '.join(names)}: {why}") from error


def _cause(error: Exception, configs: list[dict[str, Any]], index: Mapping[str, Any]) -> str:
    """lm-eval meets an unknown member of a group, or an unknown metric, only as a None somewhere later."""
    for config in (config for config in configs if "group" in config and isinstance(config.get("task"), list)):
        if name := next((name for name in config["task"] if isinstance(name, str) and name not in index), None):
            return f"the group {config['group']} names an unknown task, {name!r}{did_you_mean(name, sorted(index))}"
    if isinstance(error, KeyError) and error.args == (None,):
        return "its metric_list has a metric that is unknown, or that needs an aggregation"
    return f"{type(error).__name__}: {error}"


@functools.cache
def _built_in() -> dict[str, Any]:
    return TaskManager().task_index


def _is_within(members: object, index: Mapping[str, Any]) -> bool:
    """Whether `members` is a list of plain names that `index` has, as are the members of any group among them."""
    if not (isinstance(members, list) and all(isinstance(name, str) and name in index for name in members)):
        return False
    others = {name: entry for name, entry in index.items() if name not in members}  # A group may hold itself.
    configs = (index[name].cfg or {} for name in members)
    return all(_is_within(config.get("task"), others) for config in configs if "group" in config)


def _matches(name: str, index: Mapping[str, Any]) -> list[str]:
    if name in index or name.endswith(_FILES):
        return [name]
    if found := sorted(fnmatch.filter(index, name)):
        return found
    cure = "; a file that isn't valid YAML, or whose name doesn't end in .yaml, is passed over"
    raise ValueError(f"lm-eval has no task {name!r}{did_you_mean(name, sorted(index)) or cure}")
