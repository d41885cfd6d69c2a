"""From what a command takes as MODEL to its settings and tokenizer, and only then to its weights."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from easydel.infra.base_module.generation_settings import from_model_config
from easydel.infra.base_module.text import Tokenizer
from easydel.infra.elarge_model import ConfigError, Settings, build_model, find_model
from easydel.infra.elarge_model.runs import run_config
from easydel.infra.elarge_model.validation import Inspection, inspect_config
from easydel.infra.elarge_model.values import lookup
from easydel.infra.etils.axes import MESH_AXES
from easydel.infra.factory.hub import Json, ModelFiles

from .host.tokenizer import load_tokenizer
from .params import SamplingParams

_ADAPTER_CONFIG = "adapter_config.json"
_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Opened:
    """A model of which nothing has read the weights until `load` is called."""

    settings: Settings
    tokenizer: Tokenizer
    load: Callable[[], Any]


def open_model(
    name: str | os.PathLike[str], *, adapter: str | os.PathLike[str] | None = None, overrides: Sequence[str] = ()
) -> Opened:
    """What `open_any` gives, for a model that writes text."""
    opened = open_any(name, adapter=adapter, overrides=overrides)
    check_writes_text(opened.settings)
    return opened


def open_any(
    name: str | os.PathLike[str], *, adapter: str | os.PathLike[str] | None = None, overrides: Sequence[str] = ()
) -> Opened:
    """`name` is a Hub id, a model's or an adapter's folder, or a run folder, which means its newest checkpoint.

    `overrides` are `section.key=value`. Unless they say otherwise, a CPU works in float32 and an accelerator in bf16.
    """
    name, adapter = os.fspath(name), adapter and os.fspath(adapter)
    config = {"model": {"name_or_path": name, "adapter": adapter}}
    asked = _inspect(config, overrides).settings
    resolve = partial(_resolve, overrides=overrides)
    files = ModelFiles(name, asked.model.revision, asked.loader.token, asked.loader.cache_dir)
    if files.folder and is_of_a_run(files.folder):
        for point in entry_points(group="easydel.run_folders"):
            return point.load()(files.folder, adapter, resolve)
        raise ImportError(f"{name} is a run folder, which needs easydel-trainers: install that, or name an export")
    if files.find("config.json") or not files.find(_ADAPTER_CONFIG):
        files.config()  # A wrong name doesn't wait for JAX.
        return open_settings(resolve(config))
    if asked.model.adapter:
        raise ValueError(f"{name} is an adapter already, and a model takes only one")
    return open_settings(resolve({"model": _adapted(files)}))


def open_config(settings: Settings) -> Opened:
    """The model of a whole config, as its sections describe it. It must write text."""
    check_writes_text(settings)
    return open_settings(settings)


def open_settings(settings: Settings) -> Opened:
    """Unless a tokenizer is named, an adapter that has new tokens brings its own. The base's would split them."""
    model, loader = settings.model, settings.loader
    tokenizer = load_tokenizer(model, loader)
    adapter = None if model.tokenizer else model.adapter
    if adapter and ModelFiles(adapter, None, loader.token, loader.cache_dir).find("tokenizer.json"):
        adapted = settings.with_value("model.tokenizer", adapter)
        if _tokens(own := load_tokenizer(adapted.model, loader)) - _tokens(tokenizer):
            settings, tokenizer = adapted, own
    return Opened(settings, tokenizer, partial(build_model, settings))


def check_writes_text(settings: Settings) -> None:
    module = find_model(settings)[1].module
    if not hasattr(module, "generate"):
        raise ValueError(f"{settings.model.name_or_path} is a {module.__name__}: it writes no text.")


def default_sampling(tokenizer: Tokenizer) -> dict[str, Any]:
    """The keywords of `SamplingParams` that the model's generation config sets. As in transformers, most are greedy."""
    saved = tokenizer.generation_config or from_model_config(tokenizer.model_config)
    sampling = {key: saved[key] for key in _SAMPLING if saved.get(key) is not None}
    if not saved.get("do_sample"):
        sampling["temperature"] = 0.0
    try:
        SamplingParams(**sampling)
    except ValueError as error:
        raise ValueError(f"In the model's generation config, {error}") from None
    return sampling


def _tokens(tokenizer: Tokenizer) -> set[str]:
    try:
        return set(tokenizer.backend.get_vocab())
    except FileNotFoundError:  # A folder without a vocabulary has a `Tokenizer` too.
        return set()


def _inspect(config: Json, overrides: Sequence[str]) -> Inspection:
    inspection = inspect_config(config | {"actions": ["serve"]}, overrides).for_scoring()
    if errors := inspection.errors():
        raise ConfigError(errors)
    return inspection


def _resolve(config: Json, overrides: Sequence[str]) -> Settings:
    """Tunes the process and starts JAX, once the settings are sound. Dtypes of training don't carry over."""
    loader = {key: value for key, value in config.get("loader", {}).items() if not key.endswith("dtype")}
    inspection = _inspect(config | {"loader": loader}, overrides)
    settings = inspection.accept()

    import jax

    from .host.process import tune_process

    tune_process()
    if not lookup(inspection.given, "loader.dtype"):
        backend = settings.base_config.values.backend or settings.platform.backend or jax.default_backend()
        settings = settings.with_value("loader.dtype", "float32" if backend == "cpu" else "bfloat16")
    if not lookup(inspection.given, "loader.param_dtype"):
        dtype = settings.loader.dtype
        settings = settings.with_value("loader.param_dtype", "bfloat16" if dtype.startswith("float8") else dtype)
    if not lookup(inspection.given, "sharding"):  # Training's default, fsdp, would gather all weights for each token.
        settings = settings.with_value("sharding.axis_dims", [-1 if axis == "tp" else 1 for axis in MESH_AXES])
    return settings


def is_of_a_run(folder: Path) -> bool:
    """A run folder, or one of its checkpoints. Its `export` and `adapter` stand on their own."""
    return run_config(folder) is not None


def _adapted(adapter: ModelFiles) -> Json:
    """The `model` section for an adapter on the base model that it names."""
    saved = adapter.json(_ADAPTER_CONFIG) or {}
    base, revision = saved.get("base_model_name_or_path"), saved.get("revision")
    cure = f"Name its base model, and add --adapter {adapter}"
    if not base or not isinstance(base, str):
        raise ValueError(f"{adapter} is an adapter that doesn't say which model it belongs on. {cure}")
    try:
        ModelFiles(base, revision, adapter.token, adapter.cache_dir).config()
    except FileNotFoundError as error:
        raise FileNotFoundError(f"{adapter} is an adapter for {base}. {str(error).rstrip('.')}. {cure}") from None
    tokenizer = str(adapter) if adapter.find("tokenizer.json") else None
    return {"name_or_path": base, "revision": revision, "adapter": str(adapter), "tokenizer": tokenizer}
