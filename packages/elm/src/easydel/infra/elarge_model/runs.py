"""A run folder where a config names a model. It means the run's newest checkpoint."""

import contextlib
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from easydel.infra.factory.hub import Json, read_json

from .schema import ModelSettings, Settings
from .validation import inspect_config

_OF_THE_BASE = ("name_or_path", "revision", "from_scratch")
_HOW_IT_RUNS = ("loader", "sharding", "platform", "base_config")


def run_config(name: str | Path) -> Json | None:
    """The stored config, if `name` is a run folder or one of its checkpoints. Its exports stand on their own."""
    with contextlib.suppress(OSError, ValueError, RuntimeError):
        if not (folder := Path(name).expanduser()).is_dir():
            return None
        own = any((folder / file).is_file() for file in ("config.json", "adapter_config.json"))
        for place in [folder] if own else folder.resolve().parents[:2]:
            with contextlib.suppress(OSError):
                saved = read_json(place / "config.json")
                return saved if saved.keys() >= {"format_version", "trainer"} else None
    return None


def declared_model(model: ModelSettings) -> ModelSettings:
    """A section that gives the shapes and the tokenizer of `model`, though of a run not its trained weights."""
    if (saved := run_config(model.name_or_path)) is None:
        return model
    return on_base(saved["model"], model)


def on_base(stored: Json, model: ModelSettings) -> ModelSettings:
    """A run's stored `model` section, with what `model` sets but for which weights those are."""
    base = _over(stored | {"chat_template_date": None}, model)
    return inspect_config({"model": base, "actions": []}).settings.model


def load_run(settings: Settings, section: str) -> Any:
    """The trained model of the run that a section names."""
    model = getattr(settings, section)
    shared = {name: getattr(settings, name).to_dict() for name in _HOW_IT_RUNS}
    if section == "model" and settings.quantization.model:
        shared["quantization"] = settings.quantization.to_dict()

    def resolve(config: Json) -> Settings:
        return inspect_config(config | shared | {"model": _over(config["model"], model), "actions": []}).accept()

    for point in entry_points(group="easydel.run_folders"):
        return point.load()(Path(model.name_or_path).expanduser(), model.adapter, resolve).load()
    raise ImportError(f"{model.name_or_path} is a run folder, which needs easydel-trainers: install that")


def _over(stored: Json, model: ModelSettings) -> Json:
    given = {key: value for key, value in model.to_dict().items() if value and key not in _OF_THE_BASE}
    return stored | given | {"extra_kwargs": (stored.get("extra_kwargs") or {}) | model.extra_kwargs}
