"""`easydel train`: the stages that lead from a config to a run folder, in their order."""

from dataclasses import dataclass
from pathlib import Path

from easydel.core.hypergraph import lock_run_folder
from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.elarge_model import load_settings
from easydel.trainers.job import ConfigSource
from easydel.trainers.plan.memory import check_memory, explaining_memory
from easydel.trainers.preparation import prepare
from easydel.trainers.process import tell
from easydel.trainers.run.evaluations import Evaluations
from easydel.trainers.run.folder import check_nothing_is_lost, check_usable, write_config
from easydel.trainers.run.loop import fit
from easydel.trainers.run.resuming import Resumption
from easydel.trainers.shipping.export_folder import export_is_current, read_mark
from easydel.trainers.shipping.exporting import check_destination, write_model
from easydel.trainers.step.assembly import assemble
from easydel.trainers.step.untrained_tokens import warn_of_untrained_tokens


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
    check_memory(job)
    evaluations = Evaluations(settings.trainer, job.method, job.data.eval is not None, folder)
    export = folder / "export"
    with lock_run_folder(settings.trainer.save_directory), explaining_memory(settings):
        resumption = Resumption(job, folder)
        resumption.check()
        if resumption.saved is None:
            check_nothing_is_lost(folder, same_run=read_mark(export).get("run") == resumption.identity)
        check_destination(export, job.config, job.tokenizer, force=True)
        tell(f"{job.data.summary()}\n{job.length_summary}")
        graph = assemble(job, resumes=resumption.saved is not None)
        warn_of_untrained_tokens(job, graph["*/model"].module)
        write_config(folder, job.resolved)
        model, step = fit(graph, job, resumption, evaluations, profile)
        if not graph.interrupted:
            origin = {"run": resumption.identity, "step": step}
            write_model(model, job.tokenizer, job.resolved.model, export, origin, folder / "adapter")
            tell(f"The trained model is in {export}")
        elif export.is_dir() and not export_is_current(folder):
            tell(f"{export} is still that of an earlier step.")
    return TrainResult(model, folder, step, evaluations.latest, graph.interrupted)
