"""From a run to the Hugging Face folders that transformers and PEFT load."""

import contextlib
import os
from pathlib import Path

import jax
from jax.experimental import multihost_utils

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.base_module.text.tokenizer import MODEL_FILES
from easydel.infra.elarge_model.schema import ModelSettings
from easydel.infra.factory.hub import Json
from easydel.modules import lora
from easydel.trainers.data import Tokenizer
from easydel.trainers.run.folder import inputs
from easydel.trainers.run.stored import StoredRun, is_adapted
from easydel.trainers.shipping import export_folder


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
    stored, out = StoredRun(run, checkpoint), Path(out).expanduser()
    if out.resolve() == stored.folder.resolve():
        raise ValueError(
            f"An export would replace the run's own config.json: choose a folder such as {out / 'export'}."
        )
    check_destination(out, stored.config, stored.tokenizer, force)
    model, step = stored.load()
    write_model(model, stored.tokenizer, stored.settings.model, out, _origin(stored.folder, step, out))
    return out


def _origin(run: Path, step: int | None, out: Path) -> Json:
    """Only a run's own `export` says its step, so that in another run's it is never taken for that run's weights."""
    if out.resolve() != (run / "export").resolve():
        return {"step": None}
    mark = export_folder.read_mark(out, verify=False)
    return {"run": mark["run"], "step": step} if "run" in mark and mark.get("step") == step else {"step": step}


def check_destination(folder: Path, config: Json, tokenizer: Tokenizer, force: bool = False) -> None:
    """Raises if the export of a run with this stored `config` may not go to `folder`."""
    names = [*tokenizer.contents(), *MODEL_FILES, *(export_folder.ADAPTER_FILES if is_adapted(config) else ())]
    export_folder.check(folder, names, [*inputs(config), *tokenizer.sources], force)


def write_model(
    model: EasyDeLBaseModule,
    tokenizer: Tokenizer,
    base: ModelSettings,
    folder: Path,
    origin: Json,
    adapter: Path | None = None,
) -> None:
    """`base` is the config's `model` section, which an adapter names as the model that it belongs on.

    An adapter goes to `adapter`, or else inside `folder`. `origin` is kept with the export, to tell what made it.
    """
    writes, adapted = jax.process_index() == 0, lora.has_adapter(model)
    if adapted and adapter:  # First, since it is small, and a disk may have no room for the merged weights.
        with export_folder.replacing_adapter(adapter) if writes else contextlib.nullcontext(adapter) as staging:
            lora.save_adapter(model, staging, base_model=base.name_or_path, revision=base.revision)
    with export_folder.replacing(folder, origin) if writes else contextlib.nullcontext(folder) as staging:
        model.save_pretrained(staging, tokenizer=tokenizer)
        if adapted and not adapter:
            lora.save_adapter(model, staging / "adapter", base_model=base.name_or_path, revision=base.revision)
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("exported")
