"""From a run to the Hugging Face folders that transformers and PEFT load."""

import contextlib
import os
from pathlib import Path

import jax
from jax.experimental import multihost_utils

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.base_module.text.tokenizer import MODEL_FILES
from easydel.infra.elarge_model import load_settings
from easydel.infra.elarge_model.schema import ModelSettings
from easydel.infra.factory.hub import Json
from easydel.modules import lora
from easydel.trainers.data import Tokenizer, load_tokenizer
from easydel.trainers.run.fingerprint import check_same_model
from easydel.trainers.run.folder import inputs, load_weights, read_config
from easydel.trainers.shipping import export_folder
from easydel.trainers.step.models import load_trained_model


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    checkpoint: int | str | None = None,
    *,
    force: bool = False,
) -> Path:
    """Writes a checkpoint to `out` as a Hugging Face folder. An adapter is merged, and also written to out/adapter.

    `run` is a run folder or one of its checkpoints. `checkpoint` is a step or "best"; the default is the newest.
    Only the files of an earlier export are replaced. With `force`, so are any others but those that the run reads.
    """
    if "://" in os.fspath(out):
        raise ValueError(f"{out} is a URL: export to a local or mounted folder, and copy it from there.")
    folder, source = _locate(Path(run).expanduser(), checkpoint)
    out = Path(out).expanduser()
    if out.resolve() == folder.resolve():
        raise ValueError(
            f"An export would replace the run's own config.json: choose a folder such as {out / 'export'}."
        )
    saved = read_config(folder)
    # Only what shapes the weights: the run's devices, data and reward functions need not be at hand.
    wanted = {key: saved[key] for key in ("model", "loader", "quantization")}
    wanted["trainer"] = {key: saved["trainer"][key] for key in ("lora", "seed")}
    settings = load_settings(wanted | {"actions": ["export"]})
    tokenizer = load_tokenizer(settings.model, settings.loader)
    check_destination(out, saved, tokenizer, force)
    if _is_adapted(saved):  # Such a checkpoint lacks the frozen weights.
        cure = f"Name the weights that the run started from in {folder / 'config.json'}, under model.name_or_path."
        check_same_model(source, settings, cure)
    out.mkdir(parents=True, exist_ok=True)
    model = load_trained_model(settings)
    load_weights(model, source)
    write_model(model, tokenizer, settings.model, out)
    return out


def check_destination(folder: Path, config: Json, tokenizer: Tokenizer, force: bool = False) -> None:
    """Raises if the export of a run with this stored `config` may not go to `folder`."""
    names = [*tokenizer.contents(), *MODEL_FILES, *(export_folder.ADAPTER_FILES if _is_adapted(config) else ())]
    export_folder.check(folder, names, [*inputs(config), *tokenizer.sources], force)


def write_model(
    model: EasyDeLBaseModule,
    tokenizer: Tokenizer,
    base: ModelSettings,
    folder: Path,
    adapter: Path | None = None,
    run: str | None = None,
) -> None:
    """`base` is the config's `model` section, which an adapter names as the model that it belongs on.

    An adapter goes to `adapter`, or else inside `folder`. `run` is kept with the export, to tell what made it.
    """
    writes = jax.process_index() == 0
    with export_folder.replacing(folder, run) if writes else contextlib.nullcontext(folder) as staging:
        model.save_pretrained(staging, tokenizer=tokenizer)
        if lora.has_adapter(model):
            target = adapter or staging / "adapter"
            lora.save_adapter(model, target, base_model=base.name_or_path, revision=base.revision)
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("exported")


def _is_adapted(config: Json) -> bool:
    return bool(config["trainer"]["lora"] or config["model"]["adapter"])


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
