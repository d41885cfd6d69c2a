"""The metrics of `easydel eval` and `eval.metrics`: their names, and what a model must give for each."""

import re
from collections.abc import Collection, Iterable, Sequence
from enum import Enum

from easydel.infra.factory import TaskType

from ..functions import IMPORT_PATH
from ..problems import did_you_mean, shown


class Output(Enum):
    """What a model gives for a row."""

    TEXT = "writes text"
    CLASS = "gives a class"
    CLASSES = "gives any number of classes"
    NUMBER = "gives a number"


_OF_CLASSES = ("accuracy", "f1", "f1_micro", "f1_weighted", "precision", "recall")
METRICS = {
    Output.TEXT: ("exact_match", "rouge", "rouge1", "rouge2", "rougeL", "bleu", "wer", "cer"),
    Output.CLASS: (*_OF_CLASSES, "matthews"),
    Output.CLASSES: _OF_CLASSES,
    Output.NUMBER: ("mse", "mae", "pearson", "spearman"),
}
NAMES = tuple(dict.fromkeys(name for names in METRICS.values() for name in names))
ERRORS = ("wer", "cer", "mse", "mae")
"""The metrics for which less is better."""
_RESERVED = ("loss", "perplexity", "classes", "confusion_matrix", *NAMES)

CONTINUES_TEXT = (TaskType.CAUSAL_LM, TaskType.VISION_LM, TaskType.IMAGE_TEXT_TO_TEXT)
REPLIES_TO_TEXT = (*CONTINUES_TEXT, TaskType.SEQUENCE_TO_SEQUENCE)
WRITES_TEXT = (*REPLIES_TO_TEXT, TaskType.SPEECH_SEQUENCE_TO_SEQUENCE)


def outputs_of(task: TaskType) -> tuple[Output, ...]:
    """Which of these a classifier gives is for its config.json, or the data, to say."""
    if task in WRITES_TEXT:
        return (Output.TEXT,)
    matches = task is TaskType.ZERO_SHOT_IMAGE_CLASSIFICATION
    return (Output.CLASS,) if matches else (Output.CLASS, Output.CLASSES, Output.NUMBER)


def figure_of(metric: str) -> str:
    """What follows `eval_` in the results: a function goes by its own name."""
    return re.split("[:.]", metric)[-1]


def with_watched(metrics: Sequence[str], watched: str, own: Collection[str]) -> list[str]:
    """With the metric that `metric_for_best_model` names, unless it is among the method's `own` figures."""
    name = watched.removeprefix("eval_")
    implied = name not in own and (name in NAMES or IMPORT_PATH.fullmatch(name))
    return list(dict.fromkeys([*metrics, name] if implied else metrics))


def names_for(outputs: Iterable[Output]) -> list[str]:
    return list(dict.fromkeys(name for output in outputs for name in METRICS[output]))


def objection(metrics: Sequence[str], outputs: Collection[Output] = tuple(Output)) -> str | None:
    """Why a model that gives one of `outputs` can't be scored by `metrics`."""
    known, figures = names_for(outputs), [figure_of(metric) for metric in set(metrics)]
    for metric in metrics:
        if IMPORT_PATH.fullmatch(metric):
            if (name := figure_of(metric)) in _RESERVED or figures.count(name) > 1:
                return f"{metric} would be reported as eval_{name}, which is taken; give the function another name"
        elif metric not in NAMES:
            hint = did_you_mean(metric, known)
            return f"{shown(metric)} is none of the metrics {', '.join(known)}, nor package.module:function{hint}"
        elif metric not in known:
            needed = next(output for output in Output if metric in METRICS[output])
            return f"{metric} is for a model that {needed.value}; this one has {', '.join(known)}"
    return None
