"""What must stay the same for a run to resume, or for its checkpoint to go into a model."""

from pathlib import Path

from easydel.core.hypergraph import read_fingerprint
from easydel.infra.elarge_model import Settings, load_settings, to_jsonable
from easydel.infra.elarge_model.schema import MODEL_SECTIONS, MethodSettings, ModelSettings
from easydel.infra.elarge_model.schema.keys import declared
from easydel.infra.factory.hub import Json
from easydel.trainers.data.cache import digest

_FREE_TO_CHANGE = (
    *("max_training_steps", "num_train_epochs"),
    *("save_directory", "save_steps", "save_total_limit", "log_steps", "use_wandb", "wandb_project"),
    *("evaluation_steps", "eval_batch_size", "early_stopping_patience", "keep_best"),
    *("metric_for_best_model", "greater_is_better", "sample_prompts", "sample_max_new_tokens"),
)
_BARE = {"model": {"name_or_path": "any"}}
_SAMPLE_BYTES = 1 << 16


def fingerprint_of(settings: Settings, data: Json, hf_config: Json) -> Json:
    """All that decides a run's result. Defaults are left out, so that a key added later changes no fingerprint."""
    trainer, defaults = (to_jsonable(one)["trainer"] for one in (settings, load_settings(_BARE)))
    if declared(type(settings.trainer))["deterministic"].key is declared(MethodSettings)["deterministic"].key:
        del trainer["deterministic"]  # Ours is free to change. A plug-in's key of that name is like its others.
    del defaults["deterministic"]
    return {
        "data": data,
        "trainer": {k: value for k, value in trainer.items() if k not in _FREE_TO_CHANGE and value != defaults.get(k)},
        "loader": {"dtype": settings.loader.dtype, "param_dtype": settings.loader.param_dtype},
        **_models(settings),
        "config.json": {key: value for key, value in hf_config.items() if key != "transformers_version"},
    }


def _models(settings: Settings) -> Json:
    def identity(model: ModelSettings) -> Json:
        weights = {"name_or_path": weights_identity(model.name_or_path), "adapter": weights_identity(model.adapter)}
        return {"revision": model.revision, "from_scratch": model.from_scratch} | weights

    models = {name: identity(model) for name in MODEL_SECTIONS if (model := getattr(settings, name))}
    return models | {"quantization": settings.quantization.model_dump(include={"model", "block_size"})}


def weights_identity(name: str | None) -> str | None:
    """A Hub model's name. A folder may move, so it is known by samples of its weights."""
    if (folder := local_folder(name)) is None:
        return name
    samples = []
    for path in sorted(folder.glob("*.safetensors")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for eighth in range(9):
                file.seek(max(0, size - _SAMPLE_BYTES) * eighth // 8)
                samples.append([size, file.read(_SAMPLE_BYTES).hex()])
    return f"a folder with weights {digest(samples)[:12]}"


def local_folder(name: str | None) -> Path | None:
    return path if name and (path := Path(name).expanduser()).is_dir() else None


def check_same_model(checkpoint: Path, settings: Settings, cure: str) -> None:
    """Refuses to put a checkpoint, or a run folder's newest, into another model than the one it was trained from."""
    if (saved := read_fingerprint(checkpoint)) is None:
        return  # It is missing or damaged, which loading reports.
    now = _models(settings) | {"lora": settings.trainer.lora and settings.trainer.lora.to_dict()}
    then = saved | {"lora": saved["trainer"].get("lora")}
    if changed := [key for key in ("model", "quantization", "lora") if then[key] != now[key]]:
        raise ValueError(f"{checkpoint} was trained from another model: its {' and '.join(changed)} differed. {cure}")
