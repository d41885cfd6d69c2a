"""Reads JSON, YAML and TOML into data, with the line of every key.

Sequences come back as tuples, and YAML's unquoted scalars as `Bare` text for the schema to interpret.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..problems import KeyPath, Problem
from ..values import MAX_DEPTH, Bare

MAX_BYTES = 2**20
MAX_VALUES = 100_000
NULLS = ("", "~", "null", "Null", "NULL")


class Malformed(ValueError):
    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class Entry(NamedTuple):
    """An item of a list (`key` is its index) or of a mapping. YAML aliases share values, so these form a graph."""

    key: str | int
    line: int
    value: Any


class Items(list[Entry]):
    pass


class Pairs(list[Entry]):
    pass


@dataclass
class Parsed:
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)
    repeats: list[tuple[int, Problem]] = field(default_factory=list)
    values: int = 0
    characters: int = 0

    def expand(self, value: Any, path: KeyPath = ()) -> Any:
        """Writes the graph out as a tree, and stops as soon as that passes a limit."""
        self.values += 1
        self.characters += (len(value) if isinstance(value, str) else 0) + (len(str(path[-1])) if path else 0)
        _limit_depth(len(path), self.lines.get(path))
        if self.values > MAX_VALUES or self.characters > 2 * MAX_BYTES:
            limits = f"{MAX_VALUES:,} values or {2 * MAX_BYTES:,} characters"
            raise Malformed(f"with its aliases expanded, the config passes the limit of {limits}")
        if not isinstance(value, Items | Pairs):
            return value
        merged: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        first_lines: dict[Any, int] = {}
        for key, line, item in sorted(value, key=lambda entry: not _is_merge(entry.key)):
            if _is_merge(key):
                for source in reversed([one.value for one in item] if isinstance(item, Items) else [item]):
                    if not isinstance(source, Pairs):
                        raise Malformed("`<<` takes a mapping or a list of mappings", line)
                    merged |= self.expand(source, path)
                continue
            key = str(key) if isinstance(key, str) else key
            if key in first_lines:
                self.repeats.append((line, Problem((*path, key), f"repeated key, first on line {first_lines[key]}")))
            first_lines.setdefault(key, line)
            self.lines[*path, key] = line
            own[key] = self.expand(item, (*path, key))
        return tuple(own.values()) if isinstance(value, Items) else merged | own


def parse(text: str, syntax: str) -> Parsed:
    """`syntax` is `json`, `yaml` or `toml`. Raises `Malformed`."""
    parsed = Parsed()
    try:
        parsed.data = parsed.expand({"json": _json, "yaml": _yaml, "toml": _toml}[syntax](text))
    except RecursionError:
        _limit_depth(MAX_DEPTH + 1, None)
    return parsed


def _is_merge(key: str | int) -> bool:
    return isinstance(key, Bare) and key == "<<"


def _limit_depth(depth: int, line: int | None) -> None:
    if depth > MAX_DEPTH:
        raise Malformed(f"the config nests deeper than the limit of {MAX_DEPTH} levels", line)


_JSON_STRING = r'"(?:[^"\\\n]|\\.)*+"?'
_JSON_COMMENT = r"(?://|#)[^\n]*+|(?>/\*[\s\S]*?(?:\*/|\Z))"
_JSON_EXTRAS = rf"({_JSON_STRING})|{_JSON_COMMENT}|,(?=(?:\s|{_JSON_COMMENT})*+[\]}}])"
_JSON_ADVICE = {
    "Expecting value": "expected a value (text needs double quotes)",
    "Expecting property name enclosed in double quotes": "expected a key in double quotes",
    "Expecting ':' delimiter": "expected ':'",
    "Expecting ',' delimiter": "expected ',' or a closing bracket",
    "Extra data": "expected the end of the file",
    "Invalid \\escape": "in text, `\\` is written `\\\\`",
}


def _json(text: str) -> Any:
    """`json` takes no comments or trailing commas, so those are blanked, and gives no lines, so those are counted."""
    text = re.sub(_JSON_EXTRAS, lambda match: match[1] or " " + "\n" * match[0].count("\n"), text)
    try:
        data = json.loads(text, strict=False, object_pairs_hook=tuple) if text.strip() else None
    except json.JSONDecodeError as error:
        ending = "" if text[error.pos :].strip() else ", found the end of the file"
        raise Malformed(f"invalid JSON: {_JSON_ADVICE.get(error.msg, error.msg)}{ending}", error.lineno) from None
    except ValueError:
        raise Malformed("invalid JSON: a number has too many digits") from None
    # Each key and each value starts with one of these, in the order in which `entries` meets them.
    starts = rf'{_JSON_STRING}|[\[{{]|[^\s\[\]{{}},:"]+'
    lines = (number for number, line in enumerate(text.split("\n"), 1) for _ in re.finditer(starts, line))

    def entries(value: Any) -> Any:
        if isinstance(value, tuple):
            return Pairs(Entry(key, (next(lines, 1), next(lines, 1))[0], entries(item)) for key, item in value)
        if isinstance(value, list):
            return Items(Entry(index, next(lines, 1), entries(item)) for index, item in enumerate(value))
        return value

    next(lines, 1)
    return entries(data)


_YAML_TAGS = (None, "!", "str", "int", "float", "bool", "null", "seq", "map", "python/tuple")


def _yaml(text: str) -> Any:
    """Built from the parser's events, so no tag constructs anything and no alias is expanded unseen."""
    import yaml

    events: Iterator[Any] = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    anchors: dict[str, Any] = {}

    def line_of(event: Any) -> int:
        return event.start_mark.line + 1

    def read(event: Any, depth: int) -> Any:
        line = line_of(event)
        _limit_depth(depth, line)
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise Malformed(f"the alias *{event.anchor} comes before the end of its anchor, or has none", line)
            return anchors[event.anchor]
        tag = event.tag and event.tag.removeprefix("tag:yaml.org,2002:")
        if tag not in _YAML_TAGS:
            raise Malformed(f"the YAML tag {tag!r} is not supported: a config holds plain values", line)
        if isinstance(event, yaml.ScalarEvent):
            quoted = tag in ("!", "str") or (event.style and not tag)
            value: Any = event.value if quoted else None if event.value in NULLS else Bare(event.value)
        else:
            value = Pairs() if isinstance(event, yaml.MappingStartEvent) else Items()
            while not isinstance(item := next(events), yaml.CollectionEndEvent):
                key, key_line = len(value), line_of(item)
                if isinstance(value, Pairs):
                    key, item = read(item, depth + 1), next(events)
                    if not isinstance(key, str):
                        raise Malformed("a key must be text", key_line)
                value.append(Entry(key, key_line, read(item, depth + 1)))
        if event.anchor:
            anchors[event.anchor] = value
        return value

    try:
        starts = (event for event in events if isinstance(event, yaml.DocumentStartEvent))
        documents = [(line_of(start), read(next(events), 0)) for start in starts]
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        if "nesting depth" in str(error.problem):  # libyaml looks ahead, so its own limit can come first
            _limit_depth(MAX_DEPTH + 1, line)
        tabbed = line and "\t" in "".join(text.split("\n")[line - 1 : line])
        advice = " (indent with spaces, not tabs)" if tabbed else ""
        raise Malformed(f"invalid YAML: {error.problem}{advice}", line) from None
    except yaml.YAMLError:
        raise Malformed("invalid YAML: the file holds control characters; is it text?") from None
    documents = [document for document in documents if document[1] is not None]
    if len(documents) > 1:
        raise Malformed("a second YAML document starts here; a config file holds one", documents[1][0])
    return documents[0][1] if documents else None


_TOML_NAME = r"""[\w-]++|"[^"\n]*+"|'[^'\n]*+'"""
_TOML_DOTTED = rf"(?:{_TOML_NAME})(?:[ \t]*+\.[ \t]*+(?:{_TOML_NAME}))*+"
_TOML_LINE = rf"[ \t]*(\[\[?)?[ \t]*({_TOML_DOTTED})[ \t]*[=\]]"


def _toml(text: str) -> Any:
    import tomllib

    # tomllib takes quadratic time over the parts of a dotted key.
    for match in re.finditer(_TOML_DOTTED, text):
        if match[0].count(".") > MAX_DEPTH:
            _limit_depth(len(re.findall(_TOML_NAME, match[0])), text.count("\n", 0, match.start()) + 1)
    try:
        data = tomllib.loads(text)
    except ValueError as error:
        message, _, place = str(error).partition(" (at line ")
        line = int(place.partition(",")[0]) if place else text.count("\n") + 1
        if "overwrite" in message and (key := re.match(_TOML_LINE, text.split("\n")[line - 1])):
            message = f"repeated key {key[2]}"
        raise Malformed(f"invalid TOML: {message}", line) from None
    lines = _toml_lines(text)

    def entries(value: Any, path: KeyPath, line: int) -> Any:
        if not isinstance(value, dict | list):
            return value if isinstance(value, str | int | float) else value.isoformat()
        result = Pairs() if isinstance(value, dict) else Items()
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            item_line = lines.get((*path, key), line)
            result.append(Entry(key, item_line, entries(item, (*path, key), item_line)))
        return result

    return entries(data, (), 1)


def _toml_lines(text: str) -> dict[KeyPath, int]:
    """Where each table and key starts, which tomllib doesn't say. Inline values take their key's line."""
    lines: dict[KeyPath, int] = {}
    last_index: dict[KeyPath, int] = {}
    table: KeyPath = ()
    for number, line in enumerate(text.split("\n"), 1):
        if not (match := re.match(_TOML_LINE, line)):
            continue
        path = () if match[1] else table
        names = re.findall(_TOML_NAME, match[2])
        for position, name in enumerate(names, 1):
            path = (*path, name.strip("\"'"))
            lines.setdefault(path, number)
            if match[1] == "[[" and position == len(names):
                last_index[path] = last_index.get(path, -1) + 1
            if path in last_index:
                path = (*path, last_index[path])
                lines.setdefault(path, number)
        table = path if match[1] else table
    return lines
