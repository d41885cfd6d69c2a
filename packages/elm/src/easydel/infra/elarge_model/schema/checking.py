"""Has pydantic check a tidy config, and words what it finds."""

from collections.abc import Callable, Iterable
from fnmatch import fnmatchcase
from types import NoneType
from typing import Any, TypeVar, Union

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from ..compat import upstream
from ..problems import Findings, KeyPath, Problem, schema_path, shown
from .keys import SALVAGE, Kind, Section, declared
from .tidying import fits

Checked = TypeVar("Checked", bound=Section)

_SIGNS = {"ge": ">=", "gt": ">", "le": "<=", "lt": "<"}
_NOUNS = {
    int: "an integer",
    float: "a number",
    str: "text",
    bool: "true or false",
    Any: "any value",
    Iterable: "rows",
    Callable: "a Python function",
}


def check(model: type[Checked], given: dict[str, Any], found: Findings) -> Checked:
    """Records each mistake, and returns the settings with defaults in place of the wrong values."""
    try:
        return model.model_validate(given)
    except ValidationError as failure:
        errors = [(*_place(Kind(model), given, error), error) for error in failure.errors(include_url=False)]
    # Every option of a union complains. The one that has the value's shape speaks for all.
    settled = {path[:depth] for path, *_ in errors for depth in range(len(path))}
    for path, kind, error in errors:
        if path in settled:
            continue
        settled.add(path)
        if error["type"] == "extra_forbidden":
            _undeclared(error["input"], path, kind, found)
        else:
            found.error(path, _complaint(path, kind, error))
    return model.model_validate(given, context=SALVAGE, extra="ignore")


def noun(kind: Kind) -> str:
    """What a key takes, in words."""
    if kind.origin is Union:
        return " or ".join(noun(option) for option in kind.parts if option.origin is not NoneType)
    if kind.origin in (list, tuple):
        return f"a list, each {noun(kind.parts[0])}"
    limits = " and ".join(f"{_SIGNS[name]} {limit}" for name, limit in kind.bounds.items())
    return kind.choices.noun if kind.choices else f"{_NOUNS.get(kind.origin, 'a mapping')} {limits}".strip()


def _place(kind: Kind, value: Any, error: ErrorDetails) -> tuple[KeyPath, Kind]:
    """An error's path as it was written, and the kind of value there: for an undeclared key, its section's."""
    path: KeyPath = ()
    steps = iter(error["loc"])
    for step in steps:
        if kind.is_section and (one := declared(kind.origin).get(str(step))):
            step = next((name for name in (step, *one.key.aliases) if name in (value or ())), step)
            kind = one.kind
        elif not kind.is_section:
            kind = kind.parts[0]
        path, value = (*path, step), value[int(step)] if isinstance(value, list | tuple) else (value or {}).get(step)
        if kind.origin is Union:
            options = [option for option in kind.parts if option.origin is not NoneType]
            if len(options) > 1:
                next(steps, None)  # pydantic's label for the option that it tried
            kind = next((option for option in options if fits(value, option)), kind)
    return path, kind


def _complaint(path: KeyPath, kind: Kind, error: ErrorDetails) -> str:
    value = error["input"]
    if error["type"] == "missing":
        return "is required"
    if kind.choices and isinstance(value, str):
        return kind.choices.complaint(value, path)
    if fits(value, kind) and not kind.bounds:  # a plug-in's own pydantic constraint
        return error["msg"].removeprefix("Value error, ")
    return f"expected {noun(kind)}, got {shown(value)}"


def _undeclared(value: object, path: KeyPath, section: Kind, found: Findings) -> None:
    within, name = schema_path(path[:-1]), str(path[-1])
    refusal = upstream.REFUSED.get(within, {}).get(name)
    if owner := next((owner for owner, one in declared(section.origin).items() if name in one.key.aliases), None):
        found.error(path, f"repeats {owner}, its other name; keep one of them")
    elif refusal and value is not None and value not in refusal.harmless:
        found.error(path, f"is not supported, and ignoring it would change the result; {refusal.advice}")
    elif refusal or any(fnmatchcase(name, pattern) for pattern in upstream.NO_EFFECT.get(within, ())):
        found.no_effect.append(path)
    else:
        found.unknown.append(Problem(path, "unknown key"))
