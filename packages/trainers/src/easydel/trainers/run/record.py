"""What a run folder records about its run, and what must stay the same for the run to resume."""

import json
from collections.abc import Mapping
from importlib.metadata import distributions, version
from pathlib import Path
from typing import Any

import jax

from easydel.core.hypergraph import HyperGraph, ModuleNode, read_fingerprint
from easydel.infra.elarge_model import resolve_config, to_jsonable
from easydel.modules import lora
from easydel.trainers.data.cache import digest
from easydel.trainers.job import Job
from easydel.trainers.step.models import model_sections

FORMAT_VERSION = 1

_FREE_TO_CHANGE = (
    *("max_training_steps", "num_train_epochs"),
    *("save_directory", "save_steps", "save_total_limit", "log_steps", "use_wandb", "wandb_project"),
    *("evaluation_steps", "eval_batch_size", "early_stopping_patience", "keep_best"),
    *("metric_for_best_model", "greater_is_better", "sample_prompts", "sample_max_new_tokens", "deterministic"),
)
_SAMPLE_BYTES = 1 << 16


def write_config(folder: Path, config: Mapping[str, Any]) -> None:
    """Writes config.json, with local models by their full paths so that `easydel export` works from anywhere."""
    if jax.process_index() > 0:
        return
    saved = to_jsonable(config)
    for section in model_sections(config):
        for key in ("name_or_path", "tokenizer", "adapter"):
            if path := _local(config[section][key]):
                saved[section][key] = str(path.resolve())
    versions = {name: version(name) for name in ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint")}
    versions |= {found.name: found.version for found in distributions() if (found.name or "").startswith("easydel-")}
    saved |= {"format_version": FORMAT_VERSION, "versions": dict(sorted(versions.items()))}
    partial = folder / ".config.json.partial"
    partial.write_text(json.dumps(saved, indent=2) + "\n", encoding="utf-8")
    partial.replace(folder / "config.json")


def read_config(folder: Path) -> dict[str, Any]:
    path = folder / "config.json"
    try:
        saved = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise FileNotFoundError(f"{folder} is not a run folder: it has no config.json.") from None
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(saved, dict) or not isinstance(saved.get("format_version"), int):
        raise ValueError(f"{folder} is not a run folder: its config.json was not written by `easydel train`.")
    if saved["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{folder} was written by a newer easydel-trainers: upgrade to open it.")
    return saved


def fingerprint(job: Job) -> dict[str, Any]:
    """All that decides a run's result. Defaults are left out, so that a key added later changes no fingerprint."""
    config, defaults = job.config, to_jsonable(resolve_config({"model": {"name_or_path": "any"}}))
    settings = to_jsonable({"trainer": job.settings})["trainer"]
    return {
        "data": job.data.fingerprint,
        "trainer": {
            key: value
            for key, value in settings.items()
            if key not in _FREE_TO_CHANGE and value != defaults["trainer"].get(key)
        },
        "loader": {key: config["loader"][key] for key in ("dtype", "param_dtype")},
        **_models(config),
        "config.json": {key: value for key, value in job.hf_config.items() if key != "transformers_version"},
    }


def _models(config: Mapping[str, Any]) -> dict[str, Any]:
    def identity(section: Mapping[str, Any]) -> dict[str, Any]:
        described = {key: section[key] for key in ("revision", "from_scratch")}
        return described | {key: weights_identity(section[key]) for key in ("name_or_path", "adapter")}

    quantization = {key: config["quantization"][key] for key in ("model", "block_size")}
    return {name: identity(config[name]) for name in model_sections(config)} | {"quantization": quantization}


def weights_identity(name: str | None) -> str | None:
    """A Hub model's name. A folder may move, so it is known by samples of its weights."""
    if (folder := _local(name)) is None:
        return name
    samples = []
    for path in sorted(folder.glob("*.safetensors")):
        size = path.stat().st_size
        with path.open("rb") as file:
            for eighth in range(9):
                file.seek(max(0, size - _SAMPLE_BYTES) * eighth // 8)
                samples.append([size, file.read(_SAMPLE_BYTES).hex()])
    return f"a folder with weights {digest(samples)[:12]}"


def inputs(config: Mapping[str, Any]) -> list[Path]:
    """The local models and data files that a config names."""

    def files(given: Any) -> list[Path]:
        if isinstance(given, Mapping):  # by split
            return files(list(given.values()))
        if isinstance(given, list | tuple):
            return [path for one in given if not isinstance(one, Mapping) for path in files(one)]  # A mapping is a row.
        return [Path(given).expanduser()] if isinstance(given, str | Path) else []

    keys = "name_or_path", "tokenizer", "adapter"
    models = (_local(config[section][key]) for section in model_sections(config) for key in keys)
    sources = (inform.get(key) for inform in config["mixture"]["informs"] or () for key in ("data_files", "eval_files"))
    return [*filter(None, models), *(path for source in sources for path in files(source))]


def _local(name: str | None) -> Path | None:
    return path if name and (path := Path(name).expanduser()).is_dir() else None


def check_same_model(checkpoint: Path, config: Mapping[str, Any], cure: str) -> None:
    """Refuses to put a checkpoint, or a run folder's newest, into another model than the one it was trained from."""
    if (saved := read_fingerprint(checkpoint)) is None:
        return  # It is missing or damaged, which loading reports.
    now = _models(config) | {"lora": config["trainer"]["lora"]}
    then = saved | {"lora": saved["trainer"].get("lora")}
    if changed := [key for key in ("model", "quantization", "lora") if then[key] != now[key]]:
        raise ValueError(f"{checkpoint} was trained from another model: its {' and '.join(changed)} differed. {cure}")


def load_weights(model: Any, checkpoint: Path) -> Path:
    """Puts the trained weights of a checkpoint, or of a run folder's newest whole one, into `model`. Says which."""
    graph = HyperGraph(mesh=model.mesh)
    graph.add("model", ModuleNode(model, save_frozen=not lora.has_adapter(model)))
    return Path(str(graph.load_checkpoint(checkpoint, strict=True, tags="*/model")))


def devices(graph: HyperGraph) -> dict[str, Any]:
    """A model with no mesh runs on its one device, where a bare graph would spread over all."""
    return {} if graph["*/model"].module.mesh else {"devices": 1}
