"""`easydel predict`: a model's answer to each row, in order."""

import logging
import os
from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from easydel.infra.elarge_model.schema.metrics import Output
from easydel.infra.factory import TaskType
from easydel.infra.factory.hub import Json
from easydel.trainers.data.kinds.recipe import Recipe
from easydel.trainers.opening import Exam, open_exam
from easydel.trainers.scoring.prediction_file import PredictionFile, check_names, line_of
from easydel.trainers.scoring.predictor import Answer, Predictor, progress
from easydel.trainers.scoring.scorer import output_of, predictor_for, warn_if_nothing_is_written

logger = logging.getLogger(__name__)


def predict(model: str | os.PathLike[str], data: Any, **options: Any) -> list[Json]:
    """Each row with its `prediction` and, from a classifier, that label's `probability`.

    The arguments are those of `score`.
    """
    exam = open_exam(model, data, **options)
    return list(map(line_of, _answers(exam, _predictor(exam), 0)))


def write_predictions(exam: Exam, path: Path) -> None:
    """Adds the lines that `path` lacks."""
    file, origin, total = PredictionFile(path), _origin(exam), len(exam.rows)
    with file.locked():
        if (done := file.done(exam.rows, origin)) == total:
            logger.info("All %d rows had their predictions already.", total)
            return
        predictor = _predictor(exam)
        if done:
            logger.info("Going on after row %d of %d.", done, total)
        with file.appending(origin) as write:
            for answer in _answers(exam, predictor, done):
                write(answer)


def _predictor(exam: Exam) -> Predictor:
    added = ["prediction", *["probability"] * (output_of(exam.subject) in (Output.CLASS, Output.CLASSES))]
    check_names(exam.rows, added + ["error"] * exam.subject.settings.mixture.skip_broken_rows)
    warn_if_nothing_is_written(exam.subject, predicts=True)
    return predictor_for(exam.subject, exam.rows, referenced=False)


def _answers(exam: Exam, predictor: Predictor, start: int) -> Iterable[Answer]:
    return progress(predictor.answers(exam.load(), start, spend=True), "predicting", len(exam.rows), start)


def _origin(exam: Exam) -> Json:
    """All that decides a row's prediction beyond rounding, under the names that a message gives it."""
    settings, (inform,) = exam.subject.settings, exam.subject.settings.mixture.informs
    model, embeds = settings.model, exam.subject.task is TaskType.BASE_MODULE
    fields = [getattr(settings.trainer, name, None) for name in ("query_field", "positive_field")]
    return {
        "model": [exam.weights(), settings.quantization.model, model.extra_kwargs, model.processor_kwargs],
        "way to embed": asdict(Recipe.of(settings)) if embeds else None,
        "chat template": [model.chat_template, model.chat_template_kwargs],
        "choice of columns": [inform.format_fields, inform.content_field, *fields],
        **exam.decisive,
    }
