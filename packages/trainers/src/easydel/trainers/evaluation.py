"""`easydel eval`: a model on the rows that it is given, or a config's run on its held-out ones."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from easydel.core.hypergraph import Task
from easydel.infra.elarge_model import load_settings
from easydel.infra.elarge_model.schema.metrics import METRICS, Output
from easydel.infra.factory.hub import Json
from easydel.trainers.job import ConfigSource
from easydel.trainers.methods import find_method
from easydel.trainers.opening import Exam, open_exam
from easydel.trainers.preparation import prepare
from easydel.trainers.run.evaluations import HOLD_OUT, held_out_scorer
from easydel.trainers.run.fingerprint import check_same_model
from easydel.trainers.run.folder import load_weights
from easydel.trainers.scoring.metrics import Function
from easydel.trainers.scoring.scorer import Loss, Scorer, output_of, warn_if_nothing_is_written
from easydel.trainers.scoring.search import Search
from easydel.trainers.step.assembly import add_data, assemble

logger = logging.getLogger(__name__)

_USUAL = {
    Output.TEXT: (),
    Output.CLASS: ("accuracy", "f1"),
    Output.CLASSES: ("accuracy", "f1", "f1_micro"),
    Output.NUMBER: METRICS[Output.NUMBER],
}


def score(
    model: str | os.PathLike[str], data: Any, metrics: str | Function | Sequence[str | Function] = (), **options: Any
) -> Json:
    """`rows`, `eval_loss` and `eval_NAME` for each metric, as `easydel eval MODEL --data FILE` prints them.

    Args:
        model: A Hub id, or the folder of a model, an adapter or a run.
        data: Files, rows or a DataFrame, as `data_files` takes them.
        metrics: Names, or functions of `(predictions, references)` that give a number, or one for each row.
        options: `adapter`, `split`, `format_fields`, `overrides`, and keys of the `eval` section such as `pattern`.
    """
    listed = [metrics] if isinstance(metrics, str) or callable(metrics) else metrics
    return examine(open_exam(model, data, **options), listed)[0]


def examine(exam: Exam, metrics: Sequence[str | Function] = ()) -> tuple[Json, list[Json]]:
    """The figures, and the first rows with their predictions."""
    subject, rows = exam.subject, exam.rows
    method, metrics = find_method(subject.settings, subject.task), [*subject.settings.eval.metrics, *metrics]
    if subject.settings.eval.pattern and "exact_match" not in metrics:
        raise ValueError("eval.pattern (--pattern) is for exact_match, which is not among the metrics.")
    warn_if_nothing_is_written(subject, predicts=bool(metrics))
    if method.kind == "retrieval":
        if metrics:
            raise ValueError("An embedding model takes no metric: its recall, MRR and nDCG are always reported.")
        search, within_batches = Search(subject, rows), Loss(subject, rows, method)
        model = exam.load()
        return {"rows": search.reading.kept} | within_batches(model) | search(model).figures, []
    if method.kind == "pairs":
        if output_of(subject) is not Output.NUMBER or set(metrics) - set(method.metrics):
            raise ValueError("Rows of chosen and rejected give only the accuracy of a reward model, with one output.")
        metrics = []
    else:
        metrics = [*_USUAL[output_of(subject)], *metrics]
    scorer = Scorer(subject, rows, metrics) if metrics else None
    loss = None if method.kind == "labelled" else Loss(subject, rows, method)

    logger.info("Scoring %s.", subject.settings.model.name_or_path if exam.step is None else f"step {exam.step}")
    model = exam.load()
    figures: Json = {"rows": loss.reading.kept} | loss(model) if loss else {}
    if not scorer:
        return figures, []
    scores = scorer(model, spend=True)
    figures |= {"rows": scorer.predictor.reading.kept} | ({} if loss else {"eval_loss": scores.loss})
    return figures | scores.figures | scores.classes, scores.samples


def evaluate(config: ConfigSource) -> dict[str, float]:
    """The loss, the method's metrics and those of `eval.metrics` on the held-out rows, as `easydel eval` prints them.

    The weights are those of the newest checkpoint in `save_directory`, or the model's own if there is none.
    """
    settings = load_settings(config)
    job, folder = prepare(settings, trains=False), Path(settings.trainer.save_directory).expanduser()
    if job.data.eval is None and (job.data.fingerprint["weights"] or settings.mixture.streaming):
        raise ValueError(f"A weighted or streamed mixture has no fixed rows to evaluate on: {HOLD_OUT}")
    if trained := any(folder.glob("checkpoints/[0-9]*")):
        cure = "Set trainer.save_directory to this config's run, or to an unused path for the model as it is."
        check_same_model(folder, job.resolved, job.pins["commits"], cure)
    scorer = held_out_scorer(job, settings.metrics)
    graph = assemble(job, resumes=trained, ahead=False)
    if job.data.eval is None:
        logger.warning("No rows are held out, so this evaluates on the training data.")
        add_data(graph, job.data.train, "eval", settings.trainer)
    model = graph["*/model"].module
    step = int(load_weights(model, folder).name) if trained else 0
    logger.info("Evaluating %s.", f"step {step} of {folder}" if trained else settings.model.name_or_path)
    task = Task(train=False, epochs=1, tags="eval", name="evaluation", print_results=False)
    task.measured = scorer(model).figures if scorer else {}
    graph.run([task], devices="auto" if model.mesh else 1, seed=settings.trainer.seed)
    return task.results | {"step": step}
