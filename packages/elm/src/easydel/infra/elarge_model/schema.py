"""Turns a TypedDict into a tree of kinds."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from enum import Enum
from fnmatch import fnmatchcase
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin, get_type_hints

from . import upstream
from .kinds import Boolean, Either, Key, Kind, ListOf, Live, MapOf, Number, OneOf, Text, is_rows
from .problems import Findings, KeyPath, Problem, schema_path
from .values import fields_of, is_record, plain


@dataclass(frozen=True)
class Field:
    kind: Kind
    key: Key
    required: bool


class Section(Kind):
    """A mapping with fixed keys, from a TypedDict."""

    noun = "a mapping"

    def __init__(self, fields: dict[str, Field]) -> None:
        self.fields = fields
        self.aliases = {alias: name for name, field in fields.items() for alias in field.key.aliases}

    def tidy(self, value: Any) -> Any:
        if not is_record(value):
            return {} if value is None else plain(value)
        tidied = {}
        for name, item in fields_of(value).items():
            field = self.fields.get(self.aliases.get(name, name))
            keeps_null = item is None and not (field and isinstance(field.kind, Section))
            tidied[str(name)] = field.kind.tidy(item) if field and not keeps_null else plain(item)
        return tidied

    def fits(self, value: Any) -> bool:
        return is_record(value)

    def refine(self, value: Any, path: KeyPath, found: Findings) -> Any:
        result = self.defaults()
        written: dict[str, str] = {}
        for spelling, item in value.items():
            name = self.aliases.get(spelling, spelling)
            if name not in self.fields:
                _check_foreign(item, (*path, name), found)
                continue
            if written.setdefault(name, spelling) != spelling and value[written[name]] != item:
                found.error((*path, spelling), f"repeats {written[name]}, its other name; keep one of them")
            elif item is not None or not _null_means_unset(self.fields[name], (*path, name)):
                errors = len(found.errors)
                checked = self.fields[name].kind.check(item, (*path, spelling), found)
                if checked is not None or len(found.errors) == errors:
                    result[name] = checked
        for name, field in self.fields.items():
            if field.required and name not in written:
                missing = [inner for inner, one in getattr(field.kind, "fields", {}).items() if one.required]
                found.error((*path, name, *missing[:1]), "is required")
        return result

    def defaults(self) -> dict[str, Any]:
        return {
            name: field.kind.defaults() if isinstance(field.kind, Section) else deepcopy(field.key.default)
            for name, field in self.fields.items()
        }

    def json_schema(self, path: str) -> dict[str, Any]:
        properties: dict[str, Any] = {}
        for name, field in self.fields.items():
            entry = field.kind.json_schema(f"{path}.{name}".lstrip(".")) | {"description": field.key.doc}
            entry |= {} if field.key.default is None else {"default": plain(field.key.default)}
            properties |= dict.fromkeys((name, *field.key.aliases), entry)
        for name, refusal in upstream.REFUSED.get(path, {}).items():
            properties[name] = {"enum": [None, *refusal.harmless], "description": f"Not supported: {refusal.advice}."}
        idle = [f"^{name.replace('*', '.*')}$" for name in upstream.NO_EFFECT.get(path, ())]
        return {
            "type": "object",
            "properties": properties,
            "patternProperties": {pattern: {"description": "No effect."} for pattern in idle},
            "additionalProperties": False,
        }

    def walk(self, prefix: str = "") -> Iterator[tuple[str, Field]]:
        """Every key at any depth, parents first, by its dotted path."""
        for name, field in self.fields.items():
            yield prefix + name, field
            for section in sections_in(field.kind):
                yield from section.walk(f"{prefix}{name}.")

    def extended(self, name: str, fields: Mapping[str, Field]) -> "Section":
        """A copy whose section `name` also has `fields`."""
        (section,) = sections_in(self.fields[name].kind)
        return Section(self.fields | {name: replace(self.fields[name], kind=Section({**section.fields, **fields}))})


def sections_in(kind: Kind) -> list[Section]:
    return [kind] if isinstance(kind, Section) else [section for part in kind.parts() for section in sections_in(part)]


def _null_means_unset(field: Field, path: KeyPath) -> bool:
    """True of a heading with nothing under it. A number left blank is more likely a slip."""
    return isinstance(field.kind, ListOf | MapOf) or schema_path(path) in upstream.NULLABLE


def _check_foreign(value: Any, path: KeyPath, found: Findings) -> None:
    section, name = schema_path(path[:-1]), str(path[-1])
    refusal = upstream.REFUSED.get(section, {}).get(name)
    if refusal and value is not None and value not in refusal.harmless:
        found.error(path, f"is not supported, and ignoring it would change the result; {refusal.advice}")
    elif refusal or any(fnmatchcase(name, pattern) for pattern in upstream.NO_EFFECT.get(section, ())):
        found.no_effect.append(path)
    else:
        found.unknown.append(Problem(path, "unknown key"))


@cache
def section_of(typed_dict: Any) -> Section:
    fields = {}
    for name, annotation in get_type_hints(typed_dict, include_extras=True).items():
        key = Key()
        while get_origin(annotation) in (Annotated, Required, NotRequired):
            annotation, *extras = get_args(annotation)
            key = next((extra for extra in extras if isinstance(extra, Key)), key)
        required = name in typed_dict.__required_keys__ and key.default is None
        fields[name] = Field(_kind_of(annotation, key), key, required)
    return Section(fields)


def _kind_of(annotation: Any, key: Key) -> Kind:
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin in (Union, UnionType):
        return Either([_kind_of(one, key) for one in arguments if one is not NoneType], NoneType in arguments)
    if origin is Literal:
        return OneOf(dict(zip(arguments, arguments, strict=True)))
    if origin in (list, tuple):
        return ListOf(_kind_of(arguments[0] if arguments else Any, key), origin)
    if origin in (dict, Mapping):
        return MapOf(_kind_of(arguments[1] if arguments else Any, key))
    if origin is Callable:
        return Live("a Python function", callable, {"not": {}})
    if origin is Iterable:
        return Live("rows", is_rows, {"type": "array", "items": {"type": "object"}})
    if origin in (int, float):
        return Number(origin is int, key)
    if origin is str:
        return OneOf(key.choices) if key.choices else Text()
    if origin in (bool, Any):
        return Boolean() if origin is bool else Kind()
    if hasattr(origin, "__required_keys__"):
        return section_of(origin)
    if isinstance(origin, type) and issubclass(origin, Enum):
        return OneOf(origin)
    raise TypeError(f"A config can't hold {annotation}")
