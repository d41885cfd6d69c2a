"""How keys are declared: `Section`, a frozen pydantic model, and `key` for each of its fields."""

import typing
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, replace
from enum import Enum, EnumType
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Self, Union, get_args, get_origin

import pydantic

from ..values import is_rows
from .choices import Choices

# The validation context in which a wrong value gives way to its key's default, so that the rules can still be tried.
SALVAGE = "salvage"


@dataclass(frozen=True, eq=False)
class Key:
    """What a type can't say about a key. In a TypedDict, write `Annotated[float, Key("What it does.", 0.1, ge=0)]`.

    Bounds and choices apply to the numbers and the text inside lists and mappings too.
    """

    doc: str = ""
    default: Any = None
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None
    choices: type[Enum] | Mapping[str, str] | tuple[str, ...] | None = None  # or each spelling and what it means
    aliases: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()  # the built-in methods that read it, filled in from their settings; empty for all
    read_as: str | None = None  # the key that takes this value when it has none of its own
    no_effect: bool = False
    usual: float | str | None = None  # a default that the attribute has, while `to_dict` shows the key as unset
    plugins: str | None = None  # an entry-point group whose names are choices too

    def __get_pydantic_core_schema__(self, annotation: Any, handler: pydantic.GetCoreSchemaHandler) -> Any:
        return handler.generate_schema(_constrained(_kind_of(annotation, self)))

    def field(self) -> Any:
        default: Any = self.default if self.usual is None else self.usual
        field = pydantic.Field(default, validate_default=bool(self.choices) and isinstance(default, str))
        field.metadata.append(self)
        return field


def key(doc: str = "", default: Any = None, **more: Any) -> Any:
    """A field of a `Section`, from the arguments of `Key`. A default of `...` makes it required."""
    return Key(doc, default, **more).field()


class Section(pydantic.BaseModel):
    """A mapping with fixed keys."""

    # Only the model of a whole config is ever built: building each section too would double the start-up time.
    model_config = pydantic.ConfigDict(
        frozen=True, extra="forbid", strict=True, allow_inf_nan=False, protected_namespaces=(), defer_build=True
    )

    def to_dict(self) -> dict[str, Any]:
        """Plain dicts with every key. Functions and in-memory rows pass through uncopied."""
        return {
            name: _dumped(vars(self)[one.field]) if one.key.usual is None or name in self.model_fields_set else None
            for name, one in declared(type(self)).items()
        }

    def with_value(self, path: str, value: object) -> Self:
        """A copy with the key at a dotted path changed. As with `model_copy`, the value isn't checked."""
        name, _, rest = path.partition(".")
        return self.model_copy(update={name: getattr(self, name).with_value(rest, value) if rest else value})

    @pydantic.model_validator(mode="before")
    @classmethod
    def _read_aliases_and_blanks(cls, data: Any, info: pydantic.ValidationInfo) -> Any:
        if not isinstance(data, dict):
            return data
        data = dict(data)
        for name, one in declared(cls).items():
            for alias in one.key.aliases:
                if alias in data and alias not in declared(cls) and data.setdefault(name, data[alias]) == data[alias]:
                    del data[alias]
            if data.get(name) is not None:
                continue
            if one.kind.is_section or (one.required and info.context == SALVAGE):
                data[name] = {} if one.kind.is_section else None
            elif not one.required and (one.key.default is None or one.kind.origin in (list, tuple, dict)):
                data.pop(name, None)  # A heading with nothing under it is unset. A blank number is more likely a slip.
        return data

    @pydantic.field_validator("*", mode="wrap")
    @classmethod
    def _salvage(cls, value: Any, validate: Callable[[Any], Any], info: pydantic.ValidationInfo) -> Any:
        try:
            return validate(value)
        except pydantic.ValidationError:
            if info.context != SALVAGE:
                raise
        one = next(one for one in declared(cls).values() if one.field == info.field_name)
        return validate({}) if one.kind.is_section else None if one.required else deepcopy(one.key.default)


class Kind(NamedTuple):
    """An annotation taken apart. `parts` are the options of a union, or the items of a list or a mapping."""

    origin: Any
    parts: tuple["Kind", ...] = ()
    choices: Choices | None = None
    bounds: Mapping[str, Any] = {}

    @property
    def is_section(self) -> bool:
        return isinstance(self.origin, type) and issubclass(self.origin, Section)

    def sections(self) -> list[type[Section]]:
        return [self.origin] if self.is_section else [section for part in self.parts for section in part.sections()]


class Declared(NamedTuple):
    field: str
    annotation: Any
    key: Key
    kind: Kind
    required: bool


@cache
def declared(section: type[Section]) -> dict[str, Declared]:
    found = {}
    for name, field in section.model_fields.items():
        key = next((extra for extra in field.metadata if isinstance(extra, Key)), Key(field.description or ""))
        if key.default is None and key.usual is None and field.default is not None and not field.is_required():
            key = replace(key, default=field.default)
        kind = _kind_of(field.annotation, key)
        found[field.alias or name] = Declared(name, field.annotation, key, kind, field.is_required())
    return found


def walk(section: type[Section], prefix: str = "") -> Iterator[tuple[str, Declared]]:
    """Every key at any depth, parents first, by its dotted path."""
    for name, one in declared(section).items():
        yield prefix + name, one
        for inner in one.kind.sections():
            yield from walk(inner, f"{prefix}{name}.")


@cache
def section_of(typed_dict: Any, base: type[Section] = Section) -> type[Section]:
    """The model for a plug-in's TypedDict."""
    fields: dict[str, Any] = {}
    for name, annotation in typing.get_type_hints(typed_dict, include_extras=True).items():
        key = Key()
        while get_origin(annotation) in (Annotated, typing.Required, typing.NotRequired):
            annotation, *extras = get_args(annotation)
            key = next((extra for extra in extras if isinstance(extra, Key)), key)
        required = name in typed_dict.__required_keys__ and key.default is None
        # A key may be called `schema` or `model_config`, which a field can't.
        field = f"key_{name}" if name.startswith("_") or hasattr(base, name) else name
        fields[field] = Annotated[annotation, key], pydantic.Field(... if required else key.default, alias=name)
    return pydantic.create_model(typed_dict.__name__, __base__=base, **fields)


def _kind_of(annotation: Any, key: Key) -> Kind:
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin in (Union, UnionType):
        return Kind(Union, tuple(_kind_of(one, key) for one in arguments))
    if origin in (list, tuple):
        return Kind(origin, (_kind_of(arguments[0] if arguments else Any, key),))
    if origin in (dict, Mapping):
        return Kind(dict, (_kind_of(arguments[1] if arguments else Any, key),))
    if origin in (int, float):
        limits = {"ge": key.ge, "gt": key.gt, "le": key.le, "lt": key.lt}
        return Kind(origin, bounds={name: limit for name, limit in limits.items() if limit is not None})
    if origin is Literal or isinstance(origin, EnumType):
        return Kind(str, choices=Choices(arguments or annotation))
    if origin is str and key.choices:
        return Kind(str, choices=Choices(key.choices, key.plugins))
    kind = Kind(section_of(origin) if hasattr(origin, "__required_keys__") else origin)
    if not kind.is_section and origin not in (str, bool, NoneType, Any, Callable, Iterable):
        raise TypeError(f"A config can't hold {annotation}")
    return kind


def _constrained(kind: Kind) -> Any:
    """The annotation that pydantic checks: a key's bounds and choices, moved onto the values that they apply to."""
    parts: Any = tuple(map(_constrained, kind.parts))
    if parts:
        return kind.origin[{dict: (str, *parts), tuple: (*parts, ...)}.get(kind.origin, parts)]
    if kind.choices:
        in_json = {"enum": list(kind.choices.meanings)}
        return Annotated[str, pydantic.AfterValidator(kind.choices.meaning), pydantic.WithJsonSchema(in_json)]
    if kind.origin is Iterable:  # pydantic's own Iterable would wrap the rows in an iterator
        return Annotated[Any, pydantic.PlainValidator(_rows, json_schema_input_type=list[dict[str, Any]])]
    if kind.origin is Callable:
        return Annotated[Callable, pydantic.WithJsonSchema({"not": {}})]
    return Annotated[kind.origin, pydantic.Field(**kind.bounds)] if kind.bounds else kind.origin


def _rows(value: object) -> object:
    if not is_rows(value):
        raise ValueError("expected rows")
    return value


def _dumped(value: Any) -> Any:
    if isinstance(value, Section):
        return value.to_dict()
    if isinstance(value, dict):
        return {name: _dumped(item) for name, item in value.items()}
    return type(value)(map(_dumped, value)) if type(value) in (list, tuple) and not is_rows(value) else value
