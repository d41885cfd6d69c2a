"""`easydel eval`: a run's newest checkpoint, or a model as it is, on held-out rows."""

import logging
from pathlib import Path

from easydel.core.hypergraph import Task
from easydel.infra.elarge_model import load_settings
from easydel.trainers.job import ConfigSource
from easydel.trainers.preparation import prepare
from easydel.trainers.run.evaluations import HOLD_OUT
from easydel.trainers.run.fingerprint import check_same_model
from easydel.trainers.run.folder import load_weights
from easydel.trainers.step.assembly import add_data, assemble

logger = logging.getLogger(__name__)


def evaluate(config: ConfigSource) -> dict[str, float]:
    """The loss and the method's metrics on the held-out rows, as `easydel eval` prints them.

    The weights are those of the newest checkpoint in `save_directory`, or the model's own if there is none.
    """
    settings = load_settings(config)
    job, folder = prepare(settings, trains=False), Path(settings.trainer.save_directory).expanduser()
    if job.data.eval is None and (job.data.fingerprint["weights"] or settings.mixture.streaming):
        raise ValueError(f"A weighted or streamed mixture has no fixed rows to evaluate on: {HOLD_OUT}")
    if trained := any(folder.glob("checkpoints/[0-9]*")):
        cure = "Set trainer.save_directory to this config's run, or to an unused path for the model as it is."
        check_same_model(folder, job.resolved, job.pins["commits"], cure)
    graph = assemble(job, resumes=trained)
    if job.data.eval is None:
        logger.warning("No rows are held out, so this evaluates on the training data.")
        add_data(graph, job.data.train, "eval", settings.trainer)
    model = graph["*/model"].module
    step = int(load_weights(model, folder).name) if trained else 0
    logger.info("Evaluating %s.", f"step {step} of {folder}" if trained else settings.model.name_or_path)
    task = Task(train=False, epochs=1, tags="eval", name="evaluation", print_results=False)
    graph.run([task], devices="auto" if model.mesh else 1, seed=settings.trainer.seed)
    return task.results | {"step": step}
