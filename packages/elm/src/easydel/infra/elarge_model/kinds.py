"""Kinds of value. Each tidies a value, checks it, and describes itself to people and to editors."""

import math
import operator
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum
from typing import Any

from easydel.infra.etils.choices import fold

from . import upstream
from .problems import Findings, KeyPath, did_you_mean, schema_path, shown
from .values import Bare, fields_of, is_record, plain


@dataclass(frozen=True, eq=False)
class Key:
    """What a type can't say about a key: write `Annotated[float, Key("What it does.", 0.1, ge=0)]`.

    Bounds and choices apply to the numbers and the text inside lists and mappings too.
    """

    doc: str = ""
    default: Any = None
    ge: float | None = None
    gt: float | None = None
    le: float | None = None
    lt: float | None = None
    choices: type[Enum] | Mapping[str, str] | None = None  # an enum, or each spelling and what it means
    aliases: tuple[str, ...] = ()
    methods: tuple[str, ...] = ()  # the values of trainer_type that read it; empty for all
    read_as: str | None = None  # the key that takes this value when it has none of its own
    no_effect: bool = False


class Kind:
    """Accepts anything. Subclasses narrow it."""

    noun = "any value"

    def tidy(self, value: Any) -> Any:
        """A copy with one spelling for each way of writing a value. What doesn't fit is left for `check`."""
        return plain(value)

    def fits(self, value: Any) -> bool:
        """Whether a tidy value has the right shape."""
        return True

    def check(self, value: Any, path: KeyPath, found: Findings) -> Any:
        """Records the mistakes in a tidy value, and returns its canonical form, or None if it has none."""
        if self.fits(value):
            return self.refine(value, path, found)
        found.error(path, f"expected {self.noun}, got {shown(value)}")
        return None

    def refine(self, value: Any, path: KeyPath, found: Findings) -> Any:
        return value

    def json_schema(self, path: str) -> dict[str, Any]:
        return {}

    def parts(self) -> Iterable["Kind"]:
        return ()


class Boolean(Kind):
    noun = "true or false"

    def tidy(self, value: Any) -> Any:
        if isinstance(value, Bare) and value.lower() in ("yes", "on", "no", "off"):
            return value.lower() in ("yes", "on")
        return plain(value)

    def fits(self, value: Any) -> bool:
        return isinstance(value, bool)

    def json_schema(self, path: str) -> dict[str, Any]:
        return {"type": "boolean"}


class Number(Kind):
    _BOUNDS = (
        ("ge", ">=", "minimum"),
        ("gt", ">", "exclusiveMinimum"),
        ("le", "<=", "maximum"),
        ("lt", "<", "exclusiveMaximum"),
    )

    def __init__(self, whole: bool, key: Key) -> None:
        self.whole = whole
        self.bounds = [(*bound, limit) for bound in self._BOUNDS if (limit := getattr(key, bound[0])) is not None]
        limits = " and ".join(f"{sign} {limit}" for _, sign, _, limit in self.bounds)
        self.noun = f"{'an integer' if whole else 'a number'} {limits}".strip()

    def tidy(self, value: Any) -> Any:
        value = plain(value)
        # YAML 1.1 readers, PyYAML among them, hand `1e-4` over as text.
        number = Bare(value).guess() if isinstance(value, str) else value
        if self.whole:
            return int(number) if type(number) is int or (type(number) is float and number.is_integer()) else value
        with suppress(OverflowError):
            return float(number) if type(number) in (int, float) else value
        return value

    def fits(self, value: Any) -> bool:
        return type(value) is int if self.whole else type(value) is float and math.isfinite(value)

    def refine(self, value: Any, path: KeyPath, found: Findings) -> Any:
        if all(getattr(operator, test)(value, limit) for test, _, _, limit in self.bounds):
            return value
        return found.error(path, f"expected {self.noun}, got {value}")

    def json_schema(self, path: str) -> dict[str, Any]:
        return {"type": "integer" if self.whole else "number"} | {name: limit for _, _, name, limit in self.bounds}


class Text(Kind):
    noun = "text"

    def tidy(self, value: Any) -> Any:
        return str(value) if isinstance(value, Bare) else plain(value)

    def fits(self, value: Any) -> bool:
        return isinstance(value, str)

    def json_schema(self, path: str) -> dict[str, Any]:
        return {"type": "string"}


class OneOf(Text):
    """Text from a closed set, in any letter case."""

    def __init__(self, choices: type[Enum] | Mapping[str, str]) -> None:
        self.enum = None if isinstance(choices, Mapping) else choices
        if not isinstance(choices, Mapping):
            choices = {one.value: one.value for one in choices} | {one.name.lower(): one.value for one in choices}
        self.meanings = dict(choices)
        self.spellings = {fold(spelling): spelling for spelling in reversed(self.meanings)}
        self.noun = "one of " + ", ".join(value or '""' for value in dict.fromkeys(choices.values()))

    def tidy(self, value: Any) -> Any:
        value = super().tidy(value)
        return self.spellings.get(fold(value), value) if isinstance(value, str) else value

    def refine(self, value: Any, path: KeyPath, found: Findings) -> Any:
        if value in self.meanings:
            return self.meanings[value]
        if self.enum:
            with suppress(ValueError):
                return self.enum(value).value
        if fold(value) in upstream.LACKING.get(schema_path(path), ()):
            return found.error(path, f"EasyDeL's {value!r} is not implemented here; use {self.noun}")
        return found.error(path, f"{shown(value)} is not {self.noun}{did_you_mean(value, self.meanings)}")

    def json_schema(self, path: str) -> dict[str, Any]:
        return {"enum": list(self.meanings)}


class Live(Kind):
    """An object that only Python can supply. It passes through uncopied."""

    def __init__(self, noun: str, test: Callable[[Any], bool], in_json: dict[str, Any]) -> None:
        self.noun, self.test, self.in_json = noun, test, in_json

    def tidy(self, value: Any) -> Any:
        # A file's sequences are tuples, and still hold bare scalars.
        return value if self.test(value) and not isinstance(value, tuple) else plain(value)

    def fits(self, value: Any) -> bool:
        return self.test(value)

    def json_schema(self, path: str) -> dict[str, Any]:
        return self.in_json


def is_rows(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return bool(value) and isinstance(value[0], Mapping)
    return isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping)


class ListOf(Kind):
    """A list or a tuple. A lone item stands for a list of one."""

    def __init__(self, item: Kind, container: type) -> None:
        self.item, self.container = item, container
        self.noun = f"a list, each {item.noun}"

    def tidy(self, value: Any) -> Any:
        if self.container is tuple and isinstance(value, Bare):
            value = [Bare(part.strip()) for part in value.strip("()").split(",")]
        return self.container(map(self.item.tidy, value if isinstance(value, list | tuple) else [value]))

    def fits(self, value: Any) -> bool:
        return isinstance(value, list | tuple)

    def refine(self, value: Any, path: KeyPath, found: Findings) -> Any:
        return self.container(self.item.check(item, (*path, index), found) for index, item in enumerate(value))

    def json_schema(self, path: str) -> dict[str, Any]:
        item = self.item.json_schema(path)
        array = {"type": "array", "items": item}
        return array if self.container is tuple else {"anyOf": [array, item]}

    def parts(self) -> Iterable[Kind]:
        return (self.item,)


class MapOf(Kind):
    """A mapping whose keys the user chooses."""

    noun = "a mapping"

    def __init__(self, item: Kind) -> None:
        self.item = item

    def tidy(self, value: Any) -> Any:
        if not is_record(value):
            return plain(value)
        return {str(key): self.item.tidy(item) for key, item in fields_of(value).items()}

    def fits(self, value: Any) -> bool:
        return is_record(value)

    def refine(self, value: Any, path: KeyPath, found: Findings) -> Any:
        return {key: self.item.check(item, (*path, key), found) for key, item in value.items()}

    def json_schema(self, path: str) -> dict[str, Any]:
        return {"type": "object", "additionalProperties": self.item.json_schema(path)}


class Either(Kind):
    """The first option that fits."""

    def __init__(self, options: list[Kind], nullable: bool) -> None:
        self.options, self.nullable = options, nullable
        self.noun = " or ".join(option.noun for option in options)

    def tidy(self, value: Any) -> Any:
        if value is None:
            return None
        as_written = value.guess() if isinstance(value, Bare) else value
        for option in sorted(self.options, key=lambda option: not option.fits(as_written)):
            if option.fits(tidied := option.tidy(value)):
                return tidied
        return plain(value)

    def fits(self, value: Any) -> bool:
        return self.nullable if value is None else any(option.fits(value) for option in self.options)

    def refine(self, value: Any, path: KeyPath, found: Findings) -> Any:
        return next((option.refine(value, path, found) for option in self.options if option.fits(value)), None)

    def json_schema(self, path: str) -> dict[str, Any]:
        return {"anyOf": [option.json_schema(path) for option in self.options] + [{"type": "null"}] * self.nullable}

    def parts(self) -> Iterable[Kind]:
        return self.options
