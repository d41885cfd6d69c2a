"""From a run to the Hugging Face folders that transformers and PEFT load."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from easydel.infra.elarge_model import resolve_config
from easydel.modules import lora
from easydel.trainers import record
from easydel.trainers.data import Tokenizer, load_tokenizer
from easydel.trainers.models import load_trained_model


def export(run: str | os.PathLike[str], out: str | os.PathLike[str], checkpoint: int | str | None = None) -> Path:
    """Writes a checkpoint to `out` as a Hugging Face folder. An adapter is merged, and also written to out/adapter.

    `run` is a run folder or one of its checkpoints. `checkpoint` is a step or "best"; the default is the newest.
    """
    if "://" in os.fspath(out):
        raise ValueError(f"{out} is a URL: export to a local or mounted folder, and copy it from there.")
    folder, source = _locate(Path(run).expanduser(), checkpoint)
    out = Path(out).expanduser()
    if out.resolve() == folder.resolve():
        raise ValueError(
            f"An export would replace the run's own config.json: choose a folder such as {out / 'export'}."
        )
    saved = record.read_config(folder)
    # Only what shapes the weights: the run's devices, data and reward functions need not be at hand.
    wanted = {key: saved[key] for key in ("model", "loader", "quantization")}
    wanted["trainer"] = {key: saved["trainer"][key] for key in ("lora", "seed")}
    config: Any = resolve_config(wanted | {"actions": ["export"]})
    tokenizer = load_tokenizer(config["model"], config["loader"])
    if config["trainer"]["lora"] or config["model"]["adapter"]:  # Such a checkpoint lacks the frozen weights.
        cure = f"Name the weights that the run started from in {folder / 'config.json'}, under model.name_or_path."
        record.check_same_model(source, config, cure)
    out.mkdir(parents=True, exist_ok=True)
    model = load_trained_model(config)
    record.load_weights(model, source)
    write_model(model, tokenizer, config["model"], out, out / "adapter")
    return out


def write_model(model: Any, tokenizer: Tokenizer, base: Mapping[str, Any], folder: Path, adapter: Path) -> None:
    """`base` is the config's `model` section, which an adapter names as the model that it belongs on."""
    model.save_pretrained(folder, stop_ids=tokenizer.stop_ids)
    if lora.has_adapter(model):
        lora.save_adapter(model, adapter, base_model=base["name_or_path"], revision=base["revision"])
    if jax.process_index() == 0:
        tokenizer.save_pretrained(folder)


def _locate(path: Path, checkpoint: int | str | None) -> tuple[Path, Path]:
    """The run folder, and the place to load from."""
    if not path.is_dir():
        raise FileNotFoundError(f"There is no run folder at {path}.")
    if checkpoint is None:
        whole = path.resolve()
        if whole.parent.name == "checkpoints":
            return whole.parent.parent, path
        return (whole.parent if whole.name == "best" and not (path / "config.json").exists() else path), path
    source = path / "best" if checkpoint == "best" else path / "checkpoints" / str(checkpoint)
    if not source.is_dir():
        kept = sorted((step.name for step in path.glob("checkpoints/[0-9]*")), key=lambda name: (len(name), name))
        kept += ["best"] * (path / "best").is_dir()
        raise FileNotFoundError(f"{path} has no checkpoint {checkpoint}; it has {', '.join(kept) or 'none'}.")
    return path, source
