"""A run that starts from another run, or consults one. It keeps a copy of those weights in its own folder.

The other run may then go on, or be deleted, and this one still resumes and exports.
"""

import gc
import logging
import os
import shutil
from pathlib import Path

import jax

from easydel.core.hypergraph import find_checkpoint
from easydel.inference.host.cache import digest
from easydel.infra.base_module.quant.choice import take_quantization
from easydel.infra.elarge_model import Settings, check_training, find_model
from easydel.infra.elarge_model.builders import hf_config_of
from easydel.infra.elarge_model.exports import ExportForm
from easydel.infra.elarge_model.runs import on_base, run_config
from easydel.infra.elarge_model.schema import MODEL_SECTIONS, ModelSettings
from easydel.infra.elarge_model.validation import inspect_config
from easydel.infra.factory.hub import Json
from easydel.trainers.copies import making_copy
from easydel.trainers.process import tell
from easydel.trainers.refusal import CannotResume
from easydel.trainers.run.folder import inputs
from easydel.trainers.run.resuming import going_on
from easydel.trainers.run.stored import StoredRun, is_adapted, locate
from easydel.trainers.run.weights import local_folder
from easydel.trainers.shipping import export_folder
from easydel.trainers.shipping.exporting import Exporter

logger = logging.getLogger(__name__)


def copy_runs(settings: Settings, trains: bool) -> Settings:
    """With each model that is a run replaced by the copy, which is made now unless this run has begun from it."""
    folder, given = Path(settings.trainer.save_directory).expanduser(), settings
    for section in filter(settings.__getattribute__, MODEL_SECTIONS):
        name = getattr(given, section).name_or_path
        if (kept := _kept(given, section, folder)) is None:
            if (saved := run_config(name)) is None:
                continue
            if trains:  # A copy may take minutes, so what is quick to refuse comes first.
                check_training(given)
            kept = _copy(given, section, saved, folder)
            gc.collect()
        settings = _naming(settings, section, *kept)
    return settings


def _kept(settings: Settings, section: str, folder: Path) -> tuple[Path, Json] | None:
    """The copy of the section's run that the folder's checkpoints were trained from, and its mark."""
    name = getattr(settings, section).name_or_path
    for copy in folder / f"starting_{section}", folder / "starting_adapter":
        mark = export_folder.read_mark(copy, verify=False)
        if any(mark.get(key) == place for key, place in _places(section, name, folder).items()) and find_checkpoint(
            folder
        ):
            same = "asked" not in mark or mark["asked"] == _adapter_of(settings.to_dict())
            return (copy, mark) if same else None
    return None


def _places(section: str, name: str, folder: Path) -> Json:
    """By either, a run knows the one that it began from: the two may have moved together."""
    source = _source(name)
    return {"source": [section, source], "relative": [section, os.path.relpath(source, folder.resolve())]}


def _source(name: str) -> str:
    return os.path.realpath(os.path.expanduser(name))


def _copy(settings: Settings, section: str, saved: Json, folder: Path) -> tuple[Path, Json]:
    model: ModelSettings = getattr(settings, section)
    run, source = locate(Path(model.name_or_path).expanduser(), None)
    if run.resolve() == folder.resolve():
        raise ValueError(
            f"{section}.name_or_path is this run's own folder. To go on from its weights, set trainer.save_directory "
            "to a new folder. To resume it, name the model that it began with."
        )
    if resumed := find_checkpoint(folder):
        reason = f"can't resume from {resumed.folder}, because it began with another {section} or adapter."
        raise CannotResume(f"{reason} Undo the change, or start afresh in another folder.", going_on(folder, settings))
    checkpoint, asked = find_checkpoint(source), _adapter_of(settings.to_dict())
    only_exported = source == run and not checkpoint and export_folder.export_is_current(run)
    if not checkpoint and not only_exported:
        raise FileNotFoundError(_no_weights(section, run, source))
    origin: Json = _places(section, model.name_or_path, folder) | {"base": saved["model"]}
    if section == "model" and is_adapted(saved) and not only_exported:
        if asked == _adapter_of(saved) and _has_its_base(settings, saved):
            origin["asked"] = asked
        elif settings.quantization.model or take_quantization(hf_config_of(settings, section)):
            logger.warning(
                f"The adapter of {run} is merged, since this run's differs, and quantizing would round away much of "
                "what it has learnt. Leave trainer.lora as that run had it, or leave quantization out."
            )
    copy = folder / ("starting_adapter" if "asked" in origin else f"starting_{section}")
    if copy.resolve() in (path.resolve() for path in inputs(saved)):
        raise FileExistsError(
            f"Training would replace {copy}, which {run} needs. Choose another trainer.save_directory."
        )
    stored = None if only_exported else StoredRun(source)
    with making_copy(copy):
        if stored:
            form = ExportForm("adapter" if "asked" in origin else "hf")
            exporter = Exporter(form, stored.tokenizer, stored.settings.model, run, stored.recipe_files)
            exporter.write(*stored.load(), copy, origin)
        elif jax.process_index() == 0:
            with export_folder.replacing(copy, origin) as staging:
                ignored = shutil.ignore_patterns(export_folder.MARK, "adapter")
                shutil.copytree(run / "export", staging, ignore=ignored, dirs_exist_ok=True)
    what = f"step {checkpoint.step}" if checkpoint else "the export"
    further = ", whose adapter is trained further" * ("asked" in origin)
    tell(f"{section}: {what} of {run}{further}. The run keeps a copy in {copy}")
    return copy, origin


def _no_weights(section: str, run: Path, source: Path) -> str:
    if source != run:
        return f"{section}.name_or_path: {source} is not a whole checkpoint."
    lacking = f"{section}.name_or_path: the run in {run} has no whole checkpoint, and no export in the format hf."
    for folder in run / "adapter", run / "export":
        if (folder / export_folder.MAIN_FILES["adapter"]).is_file():
            return f"{lacking} Give {folder} as {section}.adapter, beside its base model."
    return lacking


def _has_its_base(settings: Settings, saved: Json) -> bool:
    """Whether the run's adapter suits this model. It would not train a new head, or new tokens."""
    tokens = settings.to_dict()["model"]["special_tokens"]
    if saved["model"]["from_scratch"] or (tokens and tokens != saved["model"].get("special_tokens")):
        return False
    return find_model(settings)[0] == find_model(settings.with_value("model.task", None))[0]


def _adapter_of(config: Json) -> str:
    """Stands for the adapter that a config asks for. One that went on from a run asked for what that run did."""
    adapter = local_folder(config["model"]["adapter"])
    if adapter and (asked := export_folder.read_mark(adapter, verify=False).get("asked")):
        return asked
    new = inspect_config({"trainer": {"lora": config["trainer"]["lora"]}}).settings.trainer.lora
    chosen = new and new.model_dump(exclude_defaults=True)
    return digest([chosen, str(adapter.resolve()) if adapter else config["model"]["adapter"]])


def _naming(settings: Settings, section: str, copy: Path, mark: Json) -> Settings:
    model, name = getattr(settings, section), str(copy.resolve())
    if "asked" in mark:
        adapted = on_base(mark["base"], model).with_value("adapter", name)
        return settings.with_value("model", adapted).with_value("trainer.lora", None)
    variables = model.chat_template_kwargs or mark["base"].get("chat_template_kwargs")
    whole = {"name_or_path": name, "revision": None, "chat_template_kwargs": variables}
    if model.adapter and (merged := mark["base"]["adapter"]) and _source(model.adapter) == _source(merged):
        raise ValueError(f"{section}.adapter is part of the weights of {model.name_or_path} already: leave it out.")
    return settings.with_value(section, model.model_copy(update=whole))
