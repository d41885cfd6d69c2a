"""From a config to a model, through the registry: nothing here imports a model package."""

from typing import Any, Protocol

from easydel.infra.factory import ModuleRegistration, TaskType, registry
from easydel.infra.factory.hub import Json, read_hf_config
from easydel.infra.factory.inference import infer_task

from .files.document import ConfigSource
from .normalizer import materialize_base_config
from .runs import declared_model, load_run, run_config
from .schema import MODEL_SECTIONS, ModelSettings, Settings
from .validation import inspect_config


class Model(Protocol):
    """An instance of a registered class. Ours are all `EasyDeLBaseModule`s; a plug-in's need not be."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...
    def __getattr__(self, name: str) -> Any: ...


def find_model(cfg: ConfigSource, section: str = "model") -> tuple[TaskType, ModuleRegistration, Json]:
    """A model's task, its classes and its config.json with `extra_kwargs` applied. No weights are read.

    Raises:
        ImportError: no model package is installed.
        OSError: config.json can't be read.
        ValueError: the config is wrong, or no installed package has this architecture for this task.
    """
    settings = _resolved(cfg, section, warn=False)
    _require_models()
    hf_config = hf_config_of(settings, section)
    return *registration_of(declared_model(getattr(settings, section)), hf_config), hf_config


def build_model(cfg: ConfigSource, section: str = "model", **kwargs: Any) -> Model:
    """Loads the model in `section` of a config. Keywords go to `from_pretrained`.

    Raises what `find_model` does, before any weights are read.
    """
    settings = _resolved(cfg, section, warn=True)
    if run_config(name := getattr(settings, section).name_or_path):
        if kwargs and not kwargs.get("abstract"):
            raise ValueError(f"{name} is a run folder, which takes no {', '.join(kwargs)}: name an export of it")
        if not kwargs:
            return load_run(settings, section)
        settings = settings.with_value(section, declared_model(getattr(settings, section)))
    _, registration, _ = find_model(settings, section)
    model: ModelSettings = getattr(settings, section)
    base_config = materialize_base_config(settings)
    for name in ("attn_dtype", "kvdtype"):
        if getattr(settings.base_config.values, name) is None and settings.loader.dtype.startswith("float8"):
            base_config[name] = "bfloat16"  # type: ignore[literal-required]
    if section != "model":
        base_config.pop("quantization", None)
    options = settings.loader.to_dict() | {"base_config": base_config, "sharding": settings.sharding.to_dict()}
    options |= {name: getattr(model, name) for name in ("revision", "from_scratch", "adapter")}
    options |= {"seed": settings.trainer.seed} | model.extra_kwargs | kwargs
    return registration.module.from_pretrained(model.name_or_path, **options)


def hf_config_of(settings: Settings, section: str) -> Json:
    model, loader = declared_model(getattr(settings, section)), settings.loader
    saved = read_hf_config(model.name_or_path, revision=model.revision, token=loader.token, cache_dir=loader.cache_dir)
    return saved | model.to_dict()["extra_kwargs"]


def registration_of(model: ModelSettings, hf_config: Json) -> tuple[TaskType, ModuleRegistration]:
    _require_models()
    name, model_type = model.name_or_path, hf_config.get("model_type")
    if not isinstance(model_type, str):
        raise ValueError(f"The config.json of {name} has no model_type")
    task = TaskType(model.task) if model.task else infer_task(hf_config, registry)
    try:
        return task, registry.get_module_registration(task, model_type)
    except AssertionError as error:
        raise ValueError(f"Can't load {name}. {error}") from None


def _require_models() -> None:
    if not registry.model_types():
        raise ImportError("No model package is installed: install easydel-models")


def _resolved(cfg: ConfigSource, section: str, warn: bool) -> Settings:
    if section not in MODEL_SECTIONS:
        raise ValueError(f"section is one of {', '.join(MODEL_SECTIONS)}, not {section!r}")
    if not isinstance(cfg, Settings):
        inspection = inspect_config(cfg)
        # Whether the training method uses a model doesn't matter to someone who asks for it.
        inspection.found.no_effect = [path for path in inspection.found.no_effect if warn and len(path) > 1]
        inspection.found.cautions, inspection.found.obstacles = [], []
        cfg = inspection.accept()
    if getattr(cfg, section) is None:
        raise ValueError(f"The config has no {section}: set {section}.name_or_path")
    return cfg
