"""A run folder as a model to sample from. easydel-inference finds `open_run` through an entry point."""

from collections.abc import Callable
from pathlib import Path

from easydel.inference.loading import Opened, open_config, open_settings
from easydel.infra.base_module.quant.choice import take_quantization
from easydel.infra.elarge_model import Settings, load_settings
from easydel.infra.elarge_model.builders import hf_config_of
from easydel.infra.elarge_model.values import lookup
from easydel.infra.factory.hub import Json
from easydel.trainers.run.folder import read_config
from easydel.trainers.run.stored import StoredRun, is_adapted, locate
from easydel.trainers.shipping.export_folder import export_is_current

_OF_THE_WEIGHTS = ("model.adapter", "quantization.model", "quantization.block_size")


def open_run(path: Path, adapter: str | None, resolve: Callable[[Json], Settings]) -> Opened:
    """The newest checkpoint, or the one that `path` is. An export of the newest serves, since it needs no base model.

    `resolve` applies the user's overrides to a config.
    """
    folder, source = locate(path, None)
    saved = read_config(folder)
    engine = {"esurge": saved.get("esurge")}
    if source == folder and export_is_current(folder):
        return open_settings(resolve(engine | {"model": _exported(folder, saved) | {"adapter": adapter}}))
    run = StoredRun(path, None, lambda config: resolve(config | engine))
    changed = [key for key in _OF_THE_WEIGHTS if lookup(run.settings, key) != lookup(saved, key)]
    for wanted in ["--adapter"] if adapter else changed:
        raise ValueError(f"{wanted} needs whole weights: `easydel export` the run in {path}, and name that.")
    return Opened(run.settings, run.tokenizer, lambda: run.load()[0])


def open_trained(settings: Settings) -> Opened:
    """What `train` has just made of a config, run as that config's other sections say."""
    model = trained_model(Path(settings.trainer.save_directory).expanduser(), settings)
    return open_config(settings.with_value("model", load_settings({"model": model}).model))


def trained_model(folder: Path, settings: Settings) -> Json:
    """The `model` section that loads what the run in `folder` has made of the model of `settings`."""
    saved = read_config(folder)
    # Rounding or quantizing the merged weights would take away much of what the adapter has learnt.
    if is_adapted(saved) and (
        not export_is_current(folder)
        or settings.quantization.model
        or take_quantization(hf_config_of(settings, "model"))
    ):
        return saved["model"] | {"adapter": str(folder / "adapter")}
    return _exported(folder, saved) | {"task": saved["model"].get("task")}


def _exported(folder: Path, saved: Json) -> Json:
    return {"name_or_path": str(folder / "export"), "chat_template_kwargs": saved["model"].get("chat_template_kwargs")}
