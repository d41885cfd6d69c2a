"""`easydel train`: the stages that lead from a config to a run folder, in their order."""

from dataclasses import dataclass
from pathlib import Path

from easydel.core.hypergraph import check_resume, lock_run_folder
from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.elarge_model import load_settings
from easydel.trainers.data.cache import digest
from easydel.trainers.job import ConfigSource
from easydel.trainers.preparation import prepare
from easydel.trainers.process import tell
from easydel.trainers.run.evaluations import Evaluations
from easydel.trainers.run.fingerprint import fingerprint_of
from easydel.trainers.run.folder import check_length, check_nothing_is_lost, check_usable, write_config
from easydel.trainers.run.loop import fit
from easydel.trainers.shipping.export_folder import made_by
from easydel.trainers.shipping.exporting import check_destination, write_model
from easydel.trainers.step.assembly import assemble


@dataclass(frozen=True)
class TrainResult:
    model: EasyDeLBaseModule
    folder: Path
    step: int
    evaluation: dict[str, float]
    """The latest held-out figures, as metrics.jsonl has them. Empty with no held-out rows."""
    interrupted: int | bool | None
    """The signal, or True for the stop event, that ended the run early. Nothing is exported then."""


def train(config: ConfigSource, *, profile: bool = False) -> TrainResult:
    """Trains as a config says, given as a path, a mapping or `Settings`, and resumes from its run folder's checkpoint.

    With `profile`, a trace of the three steps after the first goes to the run folder's `profile`.
    """
    settings = load_settings(config)
    folder = Path(settings.trainer.save_directory).expanduser()
    check_usable(folder)
    job = prepare(settings)
    evaluations = Evaluations(settings.trainer, job.method, job.data.eval is not None, folder)
    fingerprint = fingerprint_of(job.resolved, job.data.fingerprint, job.hf_config)
    run, export = digest([fingerprint, job.total_steps]), folder / "export"
    with lock_run_folder(settings.trainer.save_directory):
        if (resumed := check_resume(folder, fingerprint)) is None:
            check_nothing_is_lost(folder, same_run=made_by(export) == run)
        else:
            check_length(folder, resumed, job.total_steps, settings.trainer)
        check_destination(export, job.config, job.tokenizer, force=True)
        tell(job.data.summary())
        graph = assemble(job)
        write_config(folder, job.resolved)
        model, step = fit(graph, job, folder, fingerprint, evaluations, profile)
        if not graph.interrupted:
            write_model(model, job.tokenizer, settings.model, export, folder / "adapter", run)
            tell(f"The trained model is in {export}")
    return TrainResult(model, folder, step, evaluations.latest, graph.interrupted)
