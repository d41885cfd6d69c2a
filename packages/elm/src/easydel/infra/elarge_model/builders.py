"""From a config to a model, through the registry: nothing here imports a model package."""

from collections.abc import Mapping
from typing import Any

from easydel.infra.factory import ModuleRegistration, TaskType, registry
from easydel.infra.factory.hub import Json, read_hf_config
from easydel.infra.factory.inference import infer_task

from .normalizer import materialize_base_config
from .schema import MODEL_SECTIONS, Settings
from .validation import inspect_config

Config = dict[str, Any]


def find_model(cfg: Any, section: str = "model") -> tuple[TaskType, ModuleRegistration, Json]:
    """A model's task, its classes and its config.json with `extra_kwargs` applied. No weights are read.

    Raises:
        ImportError: no model package is installed.
        OSError: config.json can't be read.
        ValueError: the config is wrong, or no installed package has this architecture for this task.
    """
    return _find(_resolved(cfg, section, warn=False), section)


def build_model(cfg: Any, section: str = "model", **kwargs: Any) -> Any:
    """Loads the model in `section` of a config, given as a mapping or a path. Keywords go to `from_pretrained`.

    Raises what `find_model` does, before any weights are read.
    """
    config = _resolved(cfg, section, warn=True)
    _, registration, _ = _find(config, section)
    model = config[section]
    base_config = materialize_base_config(config)
    for name in ("attn_dtype", "kvdtype"):
        if config["base_config"]["values"][name] is None and config["loader"]["dtype"].startswith("float8"):
            base_config[name] = "bfloat16"  # type: ignore[literal-required]
    if section != "model":
        base_config.pop("quantization", None)
    options = {
        **config["loader"],
        **{name: model[name] for name in ("revision", "from_scratch", "adapter")},
        "seed": config["trainer"]["seed"],
        "base_config": base_config,
        "sharding": config["sharding"],
    }
    return registration.module.from_pretrained(model["name_or_path"], **options | model["extra_kwargs"] | kwargs)


def hf_config_of(config: Config, section: str) -> Json:
    model, loader = config[section], config["loader"]
    access = {"revision": model["revision"], "token": loader["token"], "cache_dir": loader["cache_dir"]}
    return read_hf_config(model["name_or_path"], **access) | model["extra_kwargs"]


def registration_of(model: Mapping[str, Any], hf_config: Json) -> tuple[TaskType, ModuleRegistration]:
    _require_models()
    name, model_type = model["name_or_path"], hf_config.get("model_type")
    if not isinstance(model_type, str):
        raise ValueError(f"The config.json of {name} has no model_type")
    task = TaskType(model["task"]) if model["task"] else infer_task(hf_config, registry)
    try:
        return task, registry.get_module_registration(task, model_type)
    except AssertionError as error:
        raise ValueError(f"Can't load {name}. {error}") from None


def _find(config: Config, section: str) -> tuple[TaskType, ModuleRegistration, Json]:
    _require_models()
    hf_config = hf_config_of(config, section)
    return *registration_of(config[section], hf_config), hf_config


def _require_models() -> None:
    if not registry.model_types():
        raise ImportError("No model package is installed: install easydel-models")


def _resolved(cfg: Any, section: str, warn: bool) -> Config:
    if section not in MODEL_SECTIONS:
        raise ValueError(f"section is one of {', '.join(MODEL_SECTIONS)}, not {section!r}")
    if not isinstance(cfg, Settings):
        inspection = inspect_config(cfg)
        # Whether the training method uses a model doesn't matter to someone who asks for it.
        inspection.found.no_effect = [path for path in inspection.found.no_effect if warn and len(path) > 1]
        inspection.found.cautions = []
        cfg = inspection.accept()
    if getattr(cfg, section) is None:
        raise ValueError(f"The config has no {section}: set {section}.name_or_path")
    return cfg.to_dict()
