"""Finds and loads lm-eval's tasks. It has 14,000 files of its own, so only the folders that matter are parsed."""

import fnmatch
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import lm_eval.tasks
from lm_eval.tasks import TaskManager

from easydel.infra.elarge_model.problems import did_you_mean

_NAMING = re.compile(r"""^["']?(?:task|group|tag)["']? *:(.*(?:\n(?:[-\s#].*)?)*)""", re.MULTILINE)
_BORROWED = re.compile(r"""^["']?include["']? *: *["']?(\.\./[^\s"']+)""", re.MULTILINE)
_WORD = re.compile(r"""[^\s"',\[\]{}]+""")


def load_tasks(tasks: str | Sequence[str], include_path: str | Sequence[str] | None, metadata: dict[str, Any]) -> Any:
    """lm-eval's `TaskDict`, with each task's data. A name may be a group, a tag, a pattern or a YAML file."""
    given = [tasks] if isinstance(tasks, str) else tasks
    if not (names := [name.strip() for some in given for name in some.split(",") if name.strip()]):
        raise ValueError("No task is named.")
    paths = [include_path] if isinstance(include_path, str) else include_path or ()
    folders = [Path(path).expanduser() for path in paths]
    if missing := [folder for folder in folders if not folder.is_dir()]:
        raise NotADirectoryError(f"The include path {missing[0]} is not a folder.")
    manager = TaskManager(include_path=folders, include_defaults=False, metadata=metadata)
    index = Index(manager.task_index)
    found = list(dict.fromkeys(task for name in names for task in index.matches(name)))
    try:
        return manager.load(found)
    except Exception as error:  # Task files, their templates and their data sets share no narrower one.
        raise ValueError(f"lm-eval can't load {', '.join(names)}: {type(error).__name__}: {error}") from error


class Index:
    """Adds lm-eval's own tasks to a `TaskManager`'s entries as they are needed. The user's win, as in lm-eval."""

    def __init__(self, entries: dict[str, Any]) -> None:
        self._entries, self._users = entries, set(entries)
        self._seen: set[str] = set()
        self._parsed: dict[Path, dict[str, Any]] = {}

    def matches(self, name: str) -> list[str]:
        if name.endswith((".yaml", ".yml")) and (path := Path(name).expanduser()).is_file():
            for word in _names_in(_read(path)):
                self._add(word)
            return [name]
        is_pattern = not set("*?[").isdisjoint(name)
        candidates = fnmatch.filter({*self._users, *_mentions()}, name) if is_pattern else [name]
        if found := sorted(filter(self._add, candidates)):
            return found
        cure = "; a file that isn't valid YAML, or whose name doesn't end in .yaml, is passed over"
        hint = did_you_mean(name, sorted({*self._users, *_mentions()} - {name}))
        raise ValueError(f"lm-eval has no task {name!r}{hint or cure}")

    def _add(self, name: str) -> bool:
        """With all its members. Whether there is such a task, group or tag."""
        if name not in self._seen:
            self._seen.add(name)
            for folder in () if name in self._users else sorted(_mentions().get(name, ())):
                if folder not in self._parsed:
                    self._parsed[folder] = TaskManager(include_path=folder, include_defaults=False).task_index
                if (own := self._parsed[folder].get(name)) and self._entries.setdefault(name, own).cfg is None:
                    self._entries[name].tags |= own.tags  # A tag has tasks in several folders.
            if entry := self._entries.get(name):
                for member in entry.tags if entry.cfg is None else _members(entry.cfg):
                    self._add(member)
        return name in self._entries


def _members(config: Any) -> Iterator[str]:
    if isinstance(config, str):
        yield config
    elif isinstance(config, list | dict):
        for part in config if isinstance(config, list) else (config.get("group"), config.get("task")):
            yield from _members(part)


@functools.cache
def _mentions() -> dict[str, set[Path]]:
    """For each word that may name one of lm-eval's tasks, groups or tags, the top folders whose files have it."""
    found = defaultdict(set)
    for top in Path(lm_eval.tasks.__file__).parent.iterdir():
        for folder, _, files in os.walk(top):
            # A tag is often in a template, which may have any name.
            for file in (file for file in files if not file.endswith((".py", ".pyc", ".md", ".json", ".csv"))):
                text = _read(Path(folder, file))
                included = [path for name in _BORROWED.findall(text) if (path := Path(folder, name)).is_file()]
                for word in _names_in("\n".join([text, *map(_read, included)])):
                    found[word].add(top)
    return dict(found)


def _names_in(text: str) -> Iterator[str]:
    return (word for value in _NAMING.findall(text) for word in _WORD.findall(value))


def _read(path: Path) -> str:
    return path.read_text("utf-8", "replace")
