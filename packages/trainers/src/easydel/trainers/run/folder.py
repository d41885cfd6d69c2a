"""A run folder: its config.json, its weights, and whether a run may write there."""

import contextlib
import itertools
import json
import logging
import tempfile
from collections.abc import Mapping
from importlib.metadata import distributions, version
from pathlib import Path

import jax

from easydel.core.hypergraph import HyperGraph, ModuleNode
from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.elarge_model import Settings, to_jsonable
from easydel.infra.elarge_model.schema import MODEL_SECTIONS, TrainerSettings
from easydel.infra.factory.hub import Json
from easydel.modules import lora
from easydel.trainers.run.weights import local_folder

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2  # 1 pinned nothing
_OUTPUTS = (
    *("export", "adapter", "best", "checkpoints", "tensorboard"),
    *("metrics.jsonl", "samples.jsonl", "completions.jsonl", "loss.png", "kernels.json", "diverged.json"),
)


def write_config(folder: Path, settings: Settings) -> None:
    """Writes config.json, with local models by their full paths so that `easydel export` works from anywhere."""
    if jax.process_index() > 0:
        return
    saved = to_jsonable(settings)
    for (section, key), path in _local_models(saved).items():
        saved[section][key] = str(path.resolve())
    versions = {name: version(name) for name in ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint")}
    versions |= {found.name: found.version for found in distributions() if (found.name or "").startswith("easydel-")}
    saved |= {"format_version": FORMAT_VERSION, "versions": dict(sorted(versions.items()))}
    partial = folder / ".config.json.partial"
    try:
        partial.write_text(json.dumps(saved, indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        partial.unlink(missing_ok=True)
        raise OSError(f"trainer.save_directory: can't write {folder}: {error.strerror}.") from None
    partial.replace(folder / "config.json")


def read_config(folder: Path) -> Json:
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


def read_history(folder: Path) -> list[Json]:
    """The lines of metrics.jsonl, but for any that a crash has cut short."""
    lines = []
    with contextlib.suppress(FileNotFoundError), (folder / "metrics.jsonl").open("rb") as file:
        for text in file:
            with contextlib.suppress(ValueError):
                lines.append(json.loads(text))
    return [line for line in lines if isinstance(line, dict) and "step" in line]


def is_run_folder(folder: Path) -> bool:
    try:
        return bool(read_config(folder))
    except (OSError, ValueError):
        return False


def inputs(config: Json) -> list[Path]:
    """The local models and data files that a stored config names."""

    def files(given: object) -> list[Path]:
        if isinstance(given, Mapping):  # by split
            return files(list(given.values()))
        if isinstance(given, list | tuple):
            return [path for one in given if not isinstance(one, Mapping) for path in files(one)]  # A mapping is a row.
        return [Path(given).expanduser()] if isinstance(given, str | Path) else []

    sources = (inform.get(key) for inform in config["mixture"]["informs"] or () for key in ("data_files", "eval_files"))
    return [*_local_models(config).values(), *(path for source in sources for path in files(source))]


def _local_models(config: Json) -> dict[tuple[str, str], Path]:
    keys = itertools.product(filter(config.get, MODEL_SECTIONS), ("name_or_path", "tokenizer", "adapter"))
    return {(section, key): path for section, key in keys if (path := local_folder(config[section][key]))}


def load_weights(model: EasyDeLBaseModule, checkpoint: Path) -> Path:
    """Puts the trained weights of a checkpoint, or of a run folder's newest whole one, into `model`. Says which."""
    graph = HyperGraph(mesh=model.mesh)
    graph.add("model", ModuleNode(model, save_frozen=not lora.has_adapter(model)))
    return Path(str(graph.load_checkpoint(checkpoint, strict=True, tags="*/model")))


def check_usable(folder: Path) -> None:
    """Finds out whether the run folder can be written, without making it."""
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise OSError(f"trainer.save_directory: can't write {folder}: {nearest}: {error.strerror}.") from None
    if (folder / "config.json").exists():
        read_config(folder)  # The run must not replace a model's config.json, or a user's.


def check_nothing_is_lost(folder: Path, same_run: bool) -> None:
    """With no checkpoint to resume from, a run writes all its outputs anew. `same_run` says whose export is there."""
    taken = [name for name in _OUTPUTS if (path := folder / name).is_file() or any(path.glob("*"))]
    cure = "Move them away, or set trainer.save_directory to another folder."
    if taken and not (folder / "config.json").exists():
        raise FileExistsError(
            f"{folder} is not a run folder, and training would replace its {', '.join(taken)}. {cure}"
        )
    if {"export", "adapter"} & set(taken) and not same_run:
        raise FileExistsError(
            f"{folder} has the results of another run, and no checkpoint to resume from. "
            f"Training would replace its {', '.join(taken)}. {cure}"
        )


def check_length(folder: Path, resumed: int, steps: int, trainer: TrainerSettings) -> None:
    if resumed > steps:
        raise ValueError(
            f"{folder} has reached step {resumed}, beyond this config's {steps} steps. "
            "Raise the limit, or start afresh in another folder."
        )
    before = read_config(folder)["trainer"] if (folder / "config.json").exists() else trainer.to_dict()
    changed = any(before[key] != getattr(trainer, key) for key in ("max_training_steps", "num_train_epochs"))
    if changed and (trainer.scheduler != "None" or trainer.warmup_ratio):
        logger.warning("The run's length has changed: the schedule is stretched to end at step %d.", steps)
