"""The one place that reads bytecode and opens closures, for two things that nothing else tells.

A step is compiled before the host nodes after it have run, so only their code shows what it must return. And Optax
keeps an optimizer's settings in closures.
"""

import contextlib
import functools
import types
from collections.abc import Iterator
from typing import Any

_LARGEST_CONTAINER = 256
# Step counts are left out, as a longer run stretches its schedule.
_OPTIMIZER_SETTINGS = frozenset(
    ("step_size", "init_value", "end_value", "b1", "b2", "eps", "decay", "weight_decay", "max_norm", "max_delta")
)


def mentions(node: object) -> set[str]:
    """Every name in a node's own code and attributes: the nodes that it may read, known before it runs."""
    code = [vars(cls) for cls in type(node).__mro__ if not cls.__module__.startswith(__package__ or "")]
    found = _constants([vars(node), *(list(namespace.values()) for namespace in code)])
    return {value.rpartition("/")[2] for _, value in found if isinstance(value, str)}


def optimizer_settings(update: object) -> dict[str, list[float]]:
    settings: dict[str, list[float]] = {}
    for name, value in _constants(update):
        if isinstance(value, float) and name in _OPTIMIZER_SETTINGS:
            settings.setdefault(name, []).append(value)
    return settings


def _constants(root: Any) -> Iterator[tuple[str, str | float]]:
    """The strings and floats in the code, defaults and closure of `root`, each with its variable's name.

    Global functions are followed only within the module that defines their caller, which keeps libraries out.
    """
    seen: set[int] = set()

    def visit(name: str, value: Any) -> Iterator[tuple[str, str | float]]:
        if isinstance(value, str | float):
            yield name, value
        elif id(value) not in seen:
            seen.add(id(value))
            for child_name, child in _children(name, value):
                yield from visit(child_name, child)

    return visit("", root)


def _children(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, list | tuple | set | frozenset | dict) and len(value) <= _LARGEST_CONTAINER:
        items = [*value, *value.values()] if isinstance(value, dict) else value
        yield from ((name, item) for item in items)
    elif isinstance(value, functools.partial):
        yield from [(name, value.func), (name, value.args), *value.keywords.items()]
    elif isinstance(value, types.MethodType):
        yield name, value.__func__
    elif isinstance(value, types.CodeType):
        yield name, value.co_consts
    elif isinstance(value, types.FunctionType):
        code = value.__code__
        yield from [(name, code), (name, value.__defaults__), (name, value.__kwdefaults__)]
        for variable, cell in zip(code.co_freevars, value.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                yield variable, cell.cell_contents
        for variable in code.co_names:
            found = value.__globals__.get(variable)
            if isinstance(found, str) or getattr(found, "__module__", None) == value.__module__:
                yield variable, found
