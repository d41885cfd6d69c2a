"""`easydel train`: the stages that lead from a config to a run folder, in their order."""

import time
from collections.abc import Iterable
from pathlib import Path
from typing import cast

from easydel.core.hypergraph import lock_run_folder
from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.elarge_model import Settings, load_settings
from easydel.infra.elarge_model.durations import seconds_of
from easydel.infra.elarge_model.exports import ExportForm
from easydel.infra.elarge_model.files.document import read
from easydel.infra.elarge_model.schema import MethodSettings
from easydel.infra.elarge_model.validation import inspect_config
from easydel.infra.elarge_model.values import lookup
from easydel.kernels import recording_choices
from easydel.trainers.data.kinds.recipe import recorded_files
from easydel.trainers.job import ConfigSource
from easydel.trainers.loaded import adapt_settings, put_on_record
from easydel.trainers.methods import Method
from easydel.trainers.methods.passed import settings_class
from easydel.trainers.plan.memory import check_memory, explaining_memory
from easydel.trainers.preparation import prepare
from easydel.trainers.process import tell
from easydel.trainers.result import TrainResult
from easydel.trainers.run.callbacks import Callback, Callbacks
from easydel.trainers.run.evaluations import Evaluations
from easydel.trainers.run.folder import check_nothing_is_lost, check_usable, read_history, write_config
from easydel.trainers.run.loop import fit
from easydel.trainers.run.resuming import Resumption
from easydel.trainers.run.summary import describe_run, hint_at_float32, naming_kernels
from easydel.trainers.shipping.export_folder import export_is_current, read_mark
from easydel.trainers.shipping.exporting import Exporter
from easydel.trainers.step.assembly import assemble
from easydel.trainers.step.untrained_tokens import warn_of_untrained_tokens


def train(
    config: ConfigSource,
    *,
    model: EasyDeLBaseModule | None = None,
    method: type[Method] | None = None,
    callbacks: Iterable[Callback | type[Callback]] = (),
    profile: bool = False,
) -> TrainResult:
    """Trains as a config says, given as a path, a mapping or `Settings`, and resumes from its run folder's checkpoint.

    Args:
        model: A loaded model to start from, in place of the config's. It stays as it is; the result has a trained one.
        method: A subclass of `Method`, in place of `trainer.trainer_type`.
        callbacks: They are called after those of `trainer.callbacks`.
        profile: A trace of the three steps after the first goes to the run folder's `profile`.
    """
    began = time.monotonic()
    settings = _settings(config, model, method)
    limit = settings.trainer.built_in("training_time_limit")
    deadline = began + seconds_of(limit) if limit else None
    folder = Path(settings.trainer.save_directory).expanduser()
    check_usable(folder)
    watching = Callbacks(settings.trainer.built_in("callbacks"), callbacks or ())
    if model is not None:
        settings = put_on_record(settings, model, folder)
    job = prepare(settings, method=method, loaded=model)
    if model is None:  # The bound is for a model that is laid out as the config says.
        check_memory(job)
    evaluations = Evaluations(job, folder)
    export, form = folder / "export", ExportForm.configured(settings.trainer)
    exporter = Exporter(form, job.tokenizer, job.resolved.model, folder, recorded_files(job.data.fingerprint))
    with lock_run_folder(settings.trainer.save_directory), explaining_memory(settings):
        resumption = Resumption(job, folder)
        resumption.check(settings)
        if resumption.saved is None:
            check_nothing_is_lost(folder, same_run=read_mark(export).get("run") == resumption.identity)
        exporter.check(export, job.config, job.hf_config, force=True)
        tell(f"{job.data.summary()}\n{job.length_summary}")
        with recording_choices(folder / "kernels.json"), naming_kernels() as name_kernels:
            saved = resumption.saved
            graph = assemble(job, resumes=saved is not None, ahead=not saved or saved.step < job.total_steps)
            exporter.check_model(module := graph["*/model"].module)
            tell(describe_run(job, module))
            if saved is None:
                hint_at_float32(job, module)
            warn_of_untrained_tokens(job, module)
            write_config(folder, job.resolved)
            trained, step = fit(graph, job, resumption, evaluations, watching, name_kernels, profile, deadline)
        called = isinstance(graph.interrupted, str)
        stopped_by = str(graph.interrupted) if called and step < job.total_steps else None
        if not (interrupted := None if called else cast(int | None, graph.interrupted)):
            origin = {"run": resumption.identity, "step": step}
            exporter.write(trained, step, export, origin, inside=False)
            tell(f"The trained model is in {folder / 'adapter' if form.format == 'adapter' else export}")
        if (interrupted or form.format == "adapter") and export.is_dir() and not export_is_current(folder, exact=False):
            tell(f"{export} is still that of an earlier step.")
        history = read_history(folder)
    return TrainResult(trained, folder, step, evaluations.latest, interrupted, job.tokenizer, history, stopped_by)


def _settings(config: ConfigSource, model: EasyDeLBaseModule | None, method: type[Method] | None) -> Settings:
    """What is passed from Python stands in the config as `<NAME>`, as it does in a run folder's."""
    if model is None and method is None:
        return load_settings(config)
    given, overrides, keys = read(config).data, [], MethodSettings
    if method is not None:
        keys = settings_class(method, given)
        overrides.append(f"trainer.trainer_type=<{method.__name__}>")
    if model is not None and not lookup(given, "model.name_or_path"):
        overrides.append(f"model.name_or_path=<{type(model).__name__}>")
    settings = inspect_config(config, overrides, keys).accept() if overrides else load_settings(config)
    if model is None:
        return settings
    return adapt_settings(
        settings, model, (config if isinstance(config, Settings) else settings).loader.model_fields_set
    )
