"""A method that is passed as a class, with no entry point: its settings, and how a run knows it again."""

import ast
import contextlib
import inspect
import textwrap
from collections.abc import Mapping
from typing import Any, cast, get_args

from easydel.inference.host.cache import digest
from easydel.infra.elarge_model.schema import MethodSettings
from easydel.infra.elarge_model.schema.keys import declared
from easydel.infra.elarge_model.schema.registry import model_for
from easydel.infra.factory.hub import Json
from easydel.trainers.methods.base import Method

_LIBRARIES = ("easydel", "abc", "builtins", "typing")


def settings_class(method: type[Method], config: Mapping[str, Any]) -> type[MethodSettings]:
    """The `S` of `Method[S, ...]`. With none, it reads a dict, and any `trainer_type` in `config` gives its batches."""
    if not (isinstance(method, type) and issubclass(method, Method)):
        raise ValueError(f"method must be a subclass of easydel.trainers.Method, the class itself; got {method!r}.")
    if inspect.isabstract(method):
        raise ValueError(f"The method {method.__name__} needs a loss: define terms(self, model, batch, guidance).")
    arguments = (
        one for cls in method.__mro__ for base in vars(cls).get("__orig_bases__", ()) for one in get_args(base)
    )
    if own := next((one for one in arguments if isinstance(one, type) and issubclass(one, MethodSettings)), None):
        traits = own.method_traits._replace(takes_dict=False, figures=None)
    else:
        named = declared(model_for(config))["trainer"].annotation.method_traits
        traits = MethodSettings.method_traits._replace(kind=named.kind, scores=named.scores)
    if any("kind" in vars(cls) for cls in method.__mro__ if cls is not Method):
        traits = traits._replace(kind=method.kind)
    settings = cast(type[MethodSettings], type(method.__name__, (own or MethodSettings,), {"__module__": __name__}))
    settings.method_traits = traits._replace(method="")
    return settings


def instantiate(method: type[Method], trainer: MethodSettings, kind: str) -> Method:
    """Its `__init__` may take the settings alone, as a plug-in's may."""
    settings = trainer.to_dict() if trainer.method_traits.takes_dict else trainer
    try:
        inspect.signature(method).bind(settings, kind)
    except TypeError:
        made = method(settings)
        vars(made).setdefault("kind", kind)
        return made
    return method(settings, kind)


def definition(method: type[Method]) -> Json:
    """The user's part of the class: its constants, and a digest of each function's code, without comments or layout."""
    described: Json = {}
    for cls in (cls for cls in method.__mro__ if cls.__module__.partition(".")[0] not in _LIBRARIES):
        for name, value in vars(cls).items():
            function = getattr(value, "fget", None) or getattr(value, "__wrapped__", value)
            if inspect.isfunction(function):  # One that is overridden may still be called.
                described[f"{cls.__name__}.{name}" if name in described else name] = _code(function)
            elif _is_plain(value) and not name.startswith("__"):
                described.setdefault(name, value)
    return described


def _is_plain(value: object) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, str | int | float)


def _code(function: Any) -> str:
    try:
        source = inspect.getsource(function)
    except OSError:  # As for what is typed into Python's own prompt.
        return "code with no source"
    with contextlib.suppress(SyntaxError):  # A string in it may reach the margin.
        source = ast.unparse(ast.parse(textwrap.dedent(source)))
    return f"code {digest(source)[:8]}"
