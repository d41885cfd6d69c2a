"""Joins a model's predictions to its metrics."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.elarge_model.schema.metrics import WRITES_TEXT, Output
from easydel.infra.factory import TaskType
from easydel.infra.factory.hub import Json
from easydel.trainers.data.kinds.labels import MULTI, REGRESSION, SINGLE, Head
from easydel.trainers.data.prepare import make_kind
from easydel.trainers.methods import Method
from easydel.trainers.scoring.classifying import Classifier, Matcher
from easydel.trainers.scoring.embedding import Embedder
from easydel.trainers.scoring.metrics import Function, Metrics, by_class
from easydel.trainers.scoring.predictor import Predictor, Subject, compiled_for, progress
from easydel.trainers.scoring.rows import Reading, Selection
from easydel.trainers.scoring.writing import Writer

logger = logging.getLogger(__name__)

_OUTPUTS = {SINGLE: Output.CLASS, MULTI: Output.CLASSES, REGRESSION: Output.NUMBER}
_SAMPLES = 20
_FOR_WRITING = ("max_new_tokens", "temperature", "top_p", "system_instruction", "enable_thinking")


def output_of(subject: Subject) -> Output:
    if subject.task in WRITES_TEXT:
        return Output.TEXT
    if subject.task is TaskType.ZERO_SHOT_IMAGE_CLASSIFICATION:
        return Output.CLASS
    return _OUTPUTS[Head.of_model(subject.hf_config).problem]


def warn_if_nothing_is_written(subject: Subject, predicts: bool) -> None:
    writes = subject.task in WRITES_TEXT
    keys = [f"eval.{name}" for name in _FOR_WRITING if getattr(subject.settings.eval, name) is not None]
    if keys and not (writes and predicts):
        why = "no metric is named, and the loss is of the rows as they are" if writes else "the model writes no text"
        logger.warning("Ignoring %s, since %s.", ", ".join(keys), why)


def predictor_for(subject: Subject, rows: Selection, referenced: bool) -> Predictor:
    """With `referenced`, each row must have its right answer."""
    if subject.task is TaskType.BASE_MODULE:
        return Embedder(subject, rows)
    matches = subject.task is TaskType.ZERO_SHOT_IMAGE_CLASSIFICATION
    return (Writer if subject.task in WRITES_TEXT else Matcher if matches else Classifier)(subject, rows, referenced)


class Scores(NamedTuple):
    figures: dict[str, float]
    loss: float | None  # A classifier's comes with its predictions.
    classes: Json
    samples: list[Json]


class Scorer:
    """Making one checks the metrics and every row, and needs no weights."""

    def __init__(self, subject: Subject, rows: Selection, metrics: Sequence[str | Function]) -> None:
        self._output = output_of(subject)
        self._metrics = Metrics(metrics, self._output, subject.settings.eval.pattern)
        self.predictor = predictor_for(subject, rows, referenced=True)

    def __call__(self, model: EasyDeLBaseModule, spend: bool = False, quiet: bool = False) -> Scores:
        predictions, references, losses, samples = [], [], [], list[Json]()
        answers, total = self.predictor.answers(model, spend=spend), len(self.predictor.reading.rows)
        for answer in progress(answers, "scoring", total, quiet=quiet):
            if answer.problem:
                continue
            predictions.append(answer.prediction)
            references.append(answer.reference)
            losses += [] if answer.loss is None else [answer.loss]
            if len(samples) < _SAMPLES:
                samples.append({name: _text(getattr(answer, name)) for name in ("prompt", "reference", "prediction")})
        classes = self.predictor.classes or []
        table = by_class(predictions, references, classes) if self._output in (Output.CLASS, Output.CLASSES) else {}
        loss = math.fsum(losses) / len(losses) if losses else None
        return Scores(self._metrics(predictions, references, classes), loss, table, samples)


class Loss:
    """A method's loss and its own metrics, on rows as it would be trained on them. Making one checks every row."""

    def __init__(self, subject: Subject, rows: Selection, method: Method) -> None:
        self._subject, self._method = subject, method
        kind = make_kind(subject.settings, subject.tokenizer, method.kind, subject.hf_config)
        self.reading = Reading(kind, rows, subject.settings.mixture.skip_broken_rows)

    def __call__(self, model: EasyDeLBaseModule) -> dict[str, float]:
        reading, size = self.reading, self._subject.batch_size(self.reading, model)
        terms = compiled_for(lambda model, batch: self._method.terms(model, batch, None).values)
        totals, counts = Counter[str](), Counter[str]()
        for window in reading.windows(progress(reading.items(), "loss", len(reading.rows), quiet=True), size):
            for _, rows, width in reading.batches([example for item in window for example in item.examples], size):
                for name, (total, count) in terms(model, reading.kind.collate(rows, width)).items():
                    totals[name] += total.item()
                    counts[name] += count.item()
        means = {name: totals[name] / counts[name] for name in counts}
        if "perplexity" in means:
            means["perplexity"] = math.exp(min(means["perplexity"], 700))
        return {"eval_loss": means["objective"]} | {f"eval_{name}": means[name] for name in self._method.metrics}


def _text(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
