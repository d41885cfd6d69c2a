"""A config as it was written: its files layered, its overrides applied, and the origin of each key."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from easydel.infra.etils.choices import fold

from ..compat.upstream import SERVE, WRAPPERS
from ..problems import ConfigError, KeyPath, Problem, dotted
from ..schema.keys import Kind
from ..schema.registry import catalog, has_plug_ins, model_for
from ..schema.tidying import tidy
from ..values import MAX_DEPTH, Bare, fields_of, is_record, layered, plain
from . import storage
from .syntax import NULLS, Malformed, Parsed, parse

MAX_FILES = 32

ConfigSource = object  # a path, an object with `read_text`, a mapping, a dataclass or a `Settings`


@dataclass
class Document:
    """`data` shares objects with its source, and is never changed in place."""

    data: dict[str, Any] = field(default_factory=dict)
    origins: dict[KeyPath, str] = field(default_factory=dict)
    repeats: list[Problem] = field(default_factory=list)

    def locate(self, problem: Problem) -> Problem:
        """The problem with the origin of its key, or else of the nearest enclosing one."""
        for depth in range(len(problem.path), -1, -1):
            for path in (problem.path[:depth], _canonical(problem.path[:depth])):
                if path in self.origins:
                    return replace(problem, origin=self.origins[path])
        return problem

    def under(self, top: "Document") -> "Document":
        return Document(layered(self.data, top.data), self.origins | top.origins, self.repeats + top.repeats)


def read(source: ConfigSource, overrides: Sequence[str] = ()) -> Document:
    """Reads a path, a mapping or a dataclass, follows `extends`, and applies `section.key=value` overrides."""
    document = _extended(unwrap(source), "", (), []) if is_record(source) else _read_file(source, (), [])
    for override in [overrides] if isinstance(overrides, str) else overrides:
        path, value = parse_override(override)
        try:
            document.data = _assigned(document.data, path, _renamed(value, path))
        except IndexError as error:
            raise ConfigError([Problem(path, str(error), "override")]) from None
        if not isinstance(value, Mapping):
            document.origins = {key: at for key, at in document.origins.items() if key[: len(path)] != path}
        document.origins[path] = "override"
    return document


def with_server_section(document: Document) -> Document:
    """EasyDeL writes the server's keys under its action. They join the `serve` section, where that lacks them."""
    actions = document.data.get("actions")
    actions = list(actions) if isinstance(actions, list | tuple) else [actions]
    for index, action in enumerate(actions):
        match list(action.items()) if isinstance(action, Mapping) else ():
            case [(name, Mapping() as options)] if fold(str(name)) in SERVE:
                lines = {("serve", key): document.origins.get(("actions", index, name, key)) for key in options}
                actions[index] = name
                data = {"serve": layered(options, document.data.get("serve") or {}), "actions": actions}
                origins: dict[KeyPath, str] = {path: at for path, at in lines.items() if at}
                return Document(document.data | data, origins | document.origins, document.repeats)
    return document


def unwrap(config: object) -> Document:
    """Lifts the keys under `config:` to the top, and gives aliased keys their own names."""
    data = dict(fields_of(config))
    data.pop("$schema", None)  # for editors
    repeats = []
    for wrapper in WRAPPERS:
        if isinstance(data.get(wrapper), Mapping):
            inner = data.pop(wrapper)
            repeats += [Problem((key,), f"is given both inside and beside `{wrapper}`") for key in inner if key in data]
            data = {**inner, **data}
    return Document(_renamed(data, ()), {}, repeats)


def tidied(config: object) -> dict[str, Any]:
    """A copy of a mapping, unwrapped, with one spelling for each value."""
    document = unwrap(config)
    if document.repeats:
        raise ConfigError(document.repeats)
    return tidy(document.data, Kind(model_for(document.data)))


def read_mapping(location: Any, advice: str = "") -> Parsed:
    """A file as it is written. `advice` is for one that holds no mapping."""
    try:
        text = storage.read_text(location)
        parsed = parse(text, storage.syntax_of(location, text))
        if not isinstance(parsed.data, dict):
            found = "the file is empty" if parsed.data is None else "the file holds no mapping"
            raise Malformed(found + advice)
    except Malformed as error:
        raise ConfigError([Problem((), str(error), f"{location}:{error.line or ''}".rstrip(":"))]) from None
    return parsed


def _read_file(location: Any, chain: tuple[Any, ...], seen: list[Any]) -> Document:
    parsed = read_mapping(location, "; a config needs at least model.name_or_path")
    document = unwrap(parsed.data)
    written = {path: f"{location}:{line}" for path, line in parsed.lines.items()}
    document.origins = {(): str(location)} | written | {_canonical(path): at for path, at in written.items()}
    document.repeats = [document.locate(problem) for problem in document.repeats]
    document.repeats += [replace(problem, origin=f"{location}:{line}") for line, problem in parsed.repeats]
    seen.append(location)
    return _extended(document, location, (*chain, location), seen)


def _extended(document: Document, location: Any, chain: tuple[Any, ...], seen: list[Any]) -> Document:
    def refuse(message: str) -> ConfigError:
        return ConfigError([document.locate(Problem(("extends",), message))])

    names = document.data.pop("extends", None) or ()
    base = Document()
    for name in names if isinstance(names, list | tuple) else [names]:
        name = str(name) if isinstance(name, str) else plain(name)
        if not isinstance(name, str):
            raise refuse("expected a path or a list of paths")
        parent = storage.beside(location, name)
        if storage.identity(parent) in map(storage.identity, chain):
            raise refuse(f"the files form a cycle: {' -> '.join(map(str, (*chain, parent)))}")
        if len(seen) >= MAX_FILES:
            raise refuse(f"the config is made of more than the limit of {MAX_FILES} files")
        try:
            base = base.under(_read_file(parent, chain, seen))
        except OSError as error:
            raise refuse(f"can't read {parent}: {error.strerror or error}") from None
    return base.under(document)


# A plug-in may have a key of such a name, so with one installed they are read only once the method is known.
_NEWER_ALIASES = ("num_generations", "epsilon_low")


@cache
def _renames() -> dict[KeyPath, str]:
    """Layers must agree on a key's name before they merge, or `max_steps` couldn't override `max_training_steps`."""
    paths = {tuple(path.split(".")): one.key.aliases for path, one in catalog().items()}
    left = _NEWER_ALIASES if has_plug_ins() else ()
    return {(*path[:-1], alias): path[-1] for path, aliases in paths.items() for alias in aliases if alias not in left}


def _canonical(path: KeyPath) -> KeyPath:
    result: KeyPath = ()
    for part in path[1:] if path and path[0] in WRAPPERS and len(path) > 1 else path:
        result = (*result, _renames().get((*result, part), part))
    return result


def _renamed(value: Any, path: KeyPath) -> Any:
    if not isinstance(value, Mapping) or not any(alias[:-1][: len(path)] == path for alias in _renames()):
        return value
    result: dict[Any, Any] = {}
    for spelling, item in value.items():
        name = _renames().get((*path, spelling)) or spelling
        # With both names present, both stay, for validation to compare.
        result[spelling if name in value or name in result else name] = _renamed(item, (*path, name))
    return result


def parse_override(override: str) -> tuple[KeyPath, Any]:
    key, equals, text = override.partition("=")
    parts = re.sub(r"\[(\d+)\]", r".\1", key.strip()).split(".")
    if not equals or not all(parts) or len(parts) > MAX_DEPTH:
        raise ConfigError([Problem((), f"expected section.key=value, got {key!r}", "override")])
    path = _canonical(tuple(int(part) if part.isdecimal() else part for part in parts))
    text = text.strip()
    if text.startswith(("[", "{", '"', "'")):
        try:
            parsed = parse(text, "yaml")
        except Malformed:
            return path, text  # text that only starts like YAML, such as a template or a pattern
        if parsed.repeats:
            raise ConfigError([Problem((*path, *one.path), "repeated key", "override") for _, one in parsed.repeats])
        return path, parsed.data
    return path, None if text and text in NULLS else Bare(text)


def _assigned(container: Any, path: KeyPath, value: Any, depth: int = 0) -> Any:
    if depth == len(path):
        return layered(container, value)
    key = path[depth]
    if isinstance(key, int) and not isinstance(container, Mapping):
        items = list(container) if isinstance(container, list | tuple) else [] if container is None else [container]
        if key > len(items):
            raise IndexError(f"{dotted(path[:depth])} has {len(items)} items, so the next index is {len(items)}")
        items[key : key + 1] = [_assigned(items[key] if key < len(items) else None, path, value, depth + 1)]
        return tuple(items)
    if isinstance(container, list | tuple):
        raise IndexError(f"{dotted(path[:depth])} is a list; give an index, as in {dotted(path[:depth])}.0.{key}")
    mapping = fields_of(container) if is_record(container) else {}
    return {**mapping, str(key): _assigned(mapping.get(str(key)), path, value, depth + 1)}
