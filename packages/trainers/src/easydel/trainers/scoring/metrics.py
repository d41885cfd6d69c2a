"""Figures from predictions and references, by scikit-learn, SciPy, rouge-score, sacreBLEU and jiwer."""

import inspect
import math
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from easydel.infra.elarge_model.functions import IMPORT_PATH
from easydel.infra.elarge_model.schema.metrics import Output, figure_of, objection
from easydel.infra.factory.hub import Json
from easydel.trainers.importing import imported

Function = Callable[[list[Any], list[Any]], Any]
"""From the predictions and the references to a number, or to one for each row."""

_MOST_CLASSES = 100  # that are listed whether or not they occur, or that have a confusion matrix
_THOUSANDS = re.compile(r"(?<=\d),(?=\d{3}(?!\d))")
_AVERAGES = {"f1": "macro", "f1_micro": "micro", "f1_weighted": "weighted", "precision": "macro", "recall": "macro"}


class Metrics:
    """Making it refuses what a model with this `output` can't be scored by, and imports the user's functions."""

    def __init__(self, metrics: Sequence[str | Function], output: Output, pattern: str | None) -> None:
        named = {_name(metric): metric for metric in metrics}
        if len(named) < len(set(metrics)):
            raise ValueError("Two functions among the metrics have one name, which they would be reported under.")
        if why := objection(list(named), [output]):
            raise ValueError(f"{why}.")
        self._output, self._pattern = output, pattern
        self._built_in = [name for name in named if not IMPORT_PATH.fullmatch(name)]
        self._own = {figure_of(name): _checked(one) for name, one in named.items() if name not in self._built_in}

    def __call__(self, predictions: list[Any], references: list[Any], classes: list[str] | None) -> dict[str, float]:
        figures: dict[str, float] = {}
        for name in self._built_in:
            if name in figures:
                continue
            if self._output is Output.TEXT:
                figures |= _of_texts(name, predictions, references, self._pattern)
            elif self._output is Output.NUMBER:
                figures[name] = _of_numbers(name, np.array(predictions), np.array(references))
            else:
                figures[name] = _of_classes(name, *_tabulated(predictions, references, classes or []))
        for name, function in self._own.items():
            figures[name] = _mean(name, function(list(predictions), list(references)), len(predictions))
        return {f"eval_{name}": float(value) for name, value in figures.items()}


def by_class(predictions: list[Any], references: list[Any], classes: list[str]) -> Json:
    """`classes`, with the figures of each. `confusion_matrix` has a row for each true one, in that order."""
    from sklearn import metrics

    given, wanted = _tabulated(predictions, references, classes)
    names, several = list(dict.fromkeys(classes)), wanted.ndim > 1
    listed = np.arange(len(names)) if several or len(names) <= _MOST_CLASSES else np.union1d(given, wanted)
    columns = metrics.precision_recall_fscore_support(wanted, given, labels=listed, zero_division=0)
    table = {
        names[index]: {"precision": precision, "recall": recall, "f1": f1, "support": int(support)}
        for index, precision, recall, f1, support in zip(listed, *(one.tolist() for one in columns), strict=True)
    }
    if several or len(listed) > _MOST_CLASSES:
        return {"classes": table}
    return {"classes": table, "confusion_matrix": metrics.confusion_matrix(wanted, given, labels=listed).tolist()}


def _name(metric: str | Function) -> str:
    if isinstance(metric, str):
        return metric
    name = getattr(getattr(metric, "func", metric), "__name__", type(metric).__name__)
    return f"python:{name.strip('<>')}"


def _checked(metric: str | Function) -> Function:
    function = imported(metric, "eval.metrics") if isinstance(metric, str) else metric
    try:
        inspect.signature(function).bind([], [])
    except TypeError as error:
        raise ValueError(f"The metric {metric} must be a function of (predictions, references): {error}.") from None
    return function


def _mean(name: str, result: Any, rows: int) -> float:
    values = np.asarray(result)
    if values.dtype.kind not in "biuf" or values.shape not in ((), (rows,)):
        raise ValueError(f"The metric {name} must return a number, or one for each of {rows} rows, not {result!r:.80}.")
    return float(values.mean())


def _of_texts(name: str, predictions: list[str], references: list[str], pattern: str | None) -> dict[str, float]:
    if name == "exact_match":
        given = [_captured(text, pattern) if pattern else text.strip() for text in predictions]
        wanted = [_captured(text, pattern) or text.strip() for text in references]
        return {name: sum(one == other for one, other in zip(given, wanted, strict=True)) / len(given)}
    if name == "bleu":
        import sacrebleu

        return {name: sacrebleu.corpus_bleu(predictions, [references]).score}
    if name in ("wer", "cer"):
        import jiwer

        return {name: getattr(jiwer, name)(references, predictions)}

    from rouge_score import rouge_scorer, tokenizers

    kinds = ["rouge1", "rouge2", "rougeL"] if name == "rouge" else [name]
    scorer = rouge_scorer.RougeScorer(kinds, tokenizer=tokenizers.DefaultTokenizer())  # Named, it logs nothing.
    scores = list(map(scorer.score, references, predictions))
    means = {kind: sum(one[kind].fmeasure for one in scores) / len(scores) for kind in kinds}
    return {name: means[kinds[-1]]} | means


def _captured(text: str, pattern: str | None) -> str | None:
    """What the pattern last captures, without the commas that group a number's digits."""
    found = list(re.finditer(pattern, text)) if pattern else []
    return _THOUSANDS.sub("", found[-1][found[-1].lastindex or 0]).strip() if found else None


def _tabulated(predictions: list[Any], references: list[Any], classes: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """Each row as its class's number, or as a flag for each class."""
    numbers = {name: number for number, name in enumerate(dict.fromkeys(classes))}

    def table(labels: list[Any]) -> np.ndarray:
        return np.array([numbers[one] if isinstance(one, str) else [name in one for name in numbers] for one in labels])

    return table(predictions), table(references)


def _of_classes(name: str, given: np.ndarray, wanted: np.ndarray) -> float:
    from sklearn import metrics

    if name == "accuracy":
        return metrics.accuracy_score(wanted, given)
    if name == "matthews":
        with warnings.catch_warnings(action="ignore"):  # that there is only one class
            return metrics.matthews_corrcoef(wanted, given)
    score = getattr(metrics, f"{name.partition('_')[0]}_score")
    return score(wanted, given, average=_AVERAGES[name], zero_division=0)


def _of_numbers(name: str, given: np.ndarray, wanted: np.ndarray) -> float:
    """With several outputs, the mean of each one's figure."""
    from scipy import stats
    from sklearn import metrics

    if not np.isfinite(given).all():
        return math.nan
    if name in ("mse", "mae"):
        return (metrics.mean_squared_error if name == "mse" else metrics.mean_absolute_error)(wanted, given)
    correlate = stats.pearsonr if name == "pearson" else stats.spearmanr
    pairs = zip(given.reshape(len(given), -1).T, wanted.reshape(len(given), -1).T, strict=True)
    return float(np.mean([correlate(x, y).statistic if np.ptp(x) and np.ptp(y) else math.nan for x, y in pairs]))
