"""Finds each method's settings through its entry point, and builds the model of a config that uses it."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from pydantic import create_model

from easydel.infra.etils.choices import fold

from ..functions import PLACEHOLDER
from ..values import fields_of, is_record, plain
from .keys import Declared, declared, section_of, walk
from .sections import TrainerSettings
from .settings import MethodSettings, Settings

# These names are ours for good. Any that we add gives way to a plug-in's.
_RELEASED = ("sft", "base", "dpo", "orpo", "kto", "reward", "grpo", "distillation")
# A reference or a teacher is given the trained model's tokens.
_GUIDES_TEXT = re.compile(
    r"(reference|teacher)_model\.(tokenizer|special_tokens|chat_template(_kwargs|_date)?|processor_kwargs)"
)
_GROUP = "easydel.method_settings"


@cache
def built_in_methods() -> dict[str, type[MethodSettings]]:
    points = {point.name: point for point in entry_points(group=_GROUP) if _is_ours(point)}
    if not points:
        raise ImportError("The entry points of easydel-elm are missing: reinstall it")
    return {name: points[name].load() for name in dict.fromkeys((*_RELEASED, *sorted(points)))}


def model_for(data: Mapping[str, Any], passed: type[MethodSettings] = MethodSettings) -> type[Settings]:
    """The model for the method that a config names. An unknown one gets a model that will refuse its name.

    `passed` are the settings of a method that came from Python, whose `trainer_type` is a placeholder.
    """
    trainer = data.get("trainer")
    method = fields_of(trainer).get("trainer_type") if is_record(trainer) else None
    name = "sft" if method is None else fold(str(plain(method)))
    built_in = built_in_methods()
    if isinstance(method, str) and PLACEHOLDER.fullmatch(method):
        return _model(passed, (*built_in, str(method)))
    if name in _RELEASED:
        return _model(built_in[name], tuple(built_in))
    plugins = {point.name: point for point in entry_points(group=_GROUP) if not _is_ours(point)}
    classes = {point.name: point.value for point in entry_points(group="easydel.methods")}
    names = tuple(dict.fromkeys((*built_in, *sorted(plugins | classes))))
    settings = next((point.load() for spelling, point in plugins.items() if fold(spelling) == name), None)
    target = next((target for spelling, target in classes.items() if fold(spelling) == name), "")
    if settings is None:
        settings = MethodSettings if target else built_in.get(name, MethodSettings)
    elif not issubclass(settings, MethodSettings):
        settings = section_of(settings, MethodSettings)
    return _model(settings, names, target)


@cache
def catalog() -> dict[str, Declared]:
    """Every built-in key by its dotted path, with the methods that read it where not all do."""
    readers: dict[str, tuple[str, ...]] = {}
    for name, method in built_in_methods().items():
        for path in method_paths(method):
            readers[path] = (*readers.get(path, ()), name)
    keys = {}
    for path, one in walk(model_for({})):
        idle = one.key.no_effect or bool(_GUIDES_TEXT.fullmatch(path))
        keys[path] = one._replace(key=replace(one.key, methods=readers.get(path, ()), no_effect=idle))
    return keys


def has_plug_ins() -> bool:
    """Whether some other package declares keys of its own."""
    return not all(map(_is_ours, entry_points(group=_GROUP)))


def method_paths(method: type[MethodSettings]) -> list[str]:
    """The keys that a method declares, or uses among those that only some do."""
    own = [name for name in declared(method) if name not in declared(TrainerSettings)]
    return [*(f"trainer.{name}" for name in own), *(method.method_traits.uses or ())]


@cache
def _model(method: type[MethodSettings], names: tuple[str, ...], target: str = "") -> type[Settings]:
    """A resolved config has the keys of every built-in method, so the others' join those of `method`."""
    chooser = declared(TrainerSettings)["trainer_type"].key
    fields: dict[str, Any] = {"trainer_type": (str, replace(chooser, choices=names).field())}
    for other in built_in_methods().values():
        for name, one in declared(other).items():
            if name not in declared(method) and name not in fields:
                unset = one.required or one.key.default is None
                key = replace(one.key, default=None, usual=None) if unset else one.key
                fields[name] = one.annotation | None if unset else one.annotation, key.field()
    trainer = create_model(method.__name__, __base__=method, **fields)
    traits = method.method_traits
    uses = None if traits.uses is None else tuple(method_paths(method))
    trainer.method_traits = traits._replace(method=traits.method or target, uses=uses)
    return create_model("Settings", __base__=Settings, trainer=(trainer, declared(Settings)["trainer"].key.field()))


def _is_ours(point: EntryPoint) -> bool:
    return point.module.startswith("easydel.infra.elarge_model.")
