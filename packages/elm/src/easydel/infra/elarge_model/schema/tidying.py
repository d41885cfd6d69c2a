"""One spelling for each way of writing a value. It keeps what doesn't fit, for `normalize`: pydantic can't."""

import math
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import date
from typing import Any, Union

from easydel.infra.etils.choices import fold

from ..values import Bare, fields_of, is_record, is_rows, plain
from .keys import Kind, declared


def fits(value: object, kind: Kind) -> bool:
    """Whether a tidy value has the right shape."""
    if kind.origin is Union:
        return any(fits(value, option) for option in kind.parts)
    if kind.origin is dict or kind.is_section:
        return is_record(value)
    if kind.origin in (int, float):
        return type(value) is kind.origin and (not isinstance(value, float) or math.isfinite(value))
    if kind.origin is Iterable:
        return is_rows(value)
    return kind.origin is Any or isinstance(value, list | tuple if kind.origin in (list, tuple) else kind.origin)


def tidy(value: Any, kind: Kind) -> Any:
    """A copy in which unquoted text has become what its key asks for. A lone item stands for a list of one."""
    if kind.origin is Union and value is not None:
        as_written = value.guess() if isinstance(value, Bare) else value
        for option in sorted(kind.parts, key=lambda option: not fits(as_written, option)):
            if fits(tidied := tidy(value, option), option):
                return tidied
    elif kind.is_section and (value is None or is_record(value)):
        return _section({} if value is None else fields_of(value), kind)
    elif kind.origin is dict and is_record(value):
        return {str(name): tidy(item, kind.parts[0]) for name, item in fields_of(value).items()}
    elif kind.origin in (list, tuple):
        if kind.origin is tuple and isinstance(value, Bare):
            value = [Bare(part.strip()) for part in value.strip("()").split(",")]
        items = value if isinstance(value, list | tuple) else [value]
        return kind.origin(tidy(item, kind.parts[0]) for item in items)
    elif kind.origin is str:
        text = str(value) if isinstance(value, Bare | date) else plain(value)
        return kind.choices.spellings.get(fold(text), text) if kind.choices and isinstance(text, str) else text
    elif kind.origin in (int, float):
        return _number(plain(value), whole=kind.origin is int)
    elif kind.origin is bool and isinstance(value, Bare) and value.lower() in ("yes", "on", "no", "off"):
        return value.lower() in ("yes", "on")
    elif kind.origin in (Iterable, Callable) and fits(value, kind) and not isinstance(value, tuple):
        return value  # Only Python supplies these. A file's rows are a tuple, and still hold bare scalars.
    return plain(value)


def _section(given: Any, section: Kind) -> dict[str, Any]:
    fields = declared(section.origin)
    kinds = {alias: one.kind for one in fields.values() for alias in one.key.aliases}
    kinds |= {name: one.kind for name, one in fields.items()}
    known = {name for name in given if name in kinds and (given[name] is not None or kinds[name].is_section)}
    return {str(name): tidy(item, kinds[name]) if name in known else plain(item) for name, item in given.items()}


def _number(value: Any, whole: bool) -> Any:
    # YAML 1.1 readers, PyYAML among them, hand `1e-4` over as text.
    number = Bare(value).guess() if isinstance(value, str) else value
    if whole:
        return int(number) if type(number) is int or (type(number) is float and number.is_integer()) else value
    with suppress(OverflowError):
        return float(number) if type(number) in (int, float) else value
    return value
