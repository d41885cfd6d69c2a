"""Each metric against a value worked by hand. tests/parity sets whole commands beside the libraries."""

import math

import pytest

from easydel.infra.elarge_model.schema.metrics import Output
from easydel.trainers.scoring.metrics import Metrics, by_class

CLASSES = ["ant", "bee", "cat", "dog"]  # No row has a dog, and a cat is only predicted.
GIVEN, WANTED = ["ant", "ant", "bee", "cat", "bee"], ["ant", "ant", "ant", "bee", "bee"]


def figures(names, output, predictions, references, classes=None, pattern=None):
    found = Metrics(names, output, pattern)(predictions, references, classes)
    return {name.removeprefix("eval_"): value for name, value in found.items()}


def test_exact_match_compares_what_a_pattern_last_captures():
    replies = ["3 + 4 is 7", "It is 1,200.", "no idea", " 5 ", "8"]
    answers = ["3 and 4\n#### 7", "#### 1200", "no idea", "5", "#### 18"]
    assert figures(["exact_match"], Output.TEXT, replies, answers) == {"exact_match": 2 / 5}
    assert figures(["exact_match"], Output.TEXT, replies, answers, pattern=r"(\d[\d,]*)") == {"exact_match": 3 / 5}


def test_overlaps_of_words():
    found = figures(["rouge", "bleu", "wer", "cer"], Output.TEXT, ["a b c d e"], ["a b c d f e"])
    bleu = 100 * math.exp(1 - 6 / 5) * (5 / 5 * 3 / 4 * 2 / 3 * 1 / 2) ** 0.25
    rouge = {"rouge": 10 / 11, "rouge1": 10 / 11, "rouge2": 6 / 9, "rougeL": 10 / 11}
    assert found == pytest.approx(rouge | {"bleu": bleu, "wer": 1 / 6, "cer": 2 / 11})


def test_classes_that_the_file_lacks_are_listed_and_not_averaged():
    names = ["accuracy", "f1", "f1_weighted", "precision", "recall", "matthews"]
    expected = [3 / 5, (4 / 5 + 1 / 2) / 3, (3 * 4 / 5 + 2 / 2) / 5, 1 / 2, (2 / 3 + 1 / 2) / 3, 5 / math.sqrt(16 * 12)]
    assert list(figures(names, Output.CLASS, GIVEN, WANTED, CLASSES).values()) == pytest.approx(expected)
    found = by_class(GIVEN, WANTED, CLASSES)
    assert found["confusion_matrix"] == [[2, 1, 0, 0], [0, 1, 1, 0], [0, 0, 0, 0], [0, 0, 0, 0]]
    assert found["classes"]["ant"] == pytest.approx({"precision": 1, "recall": 2 / 3, "f1": 4 / 5, "support": 3})
    assert found["classes"]["dog"] == {"precision": 0, "recall": 0, "f1": 0, "support": 0}


def test_of_many_classes_only_those_that_occur_are_listed():
    found = by_class(["7", "500"], ["7", "9"], list(map(str, range(1000))))
    assert (list(found["classes"]), found["confusion_matrix"]) == (["7", "9", "500"], [[1, 0, 0], [0, 0, 1], [0, 0, 0]])


def test_several_classes_in_a_row():
    rows = [["ant"], ["ant", "bee"], []], [["ant"], ["bee"], ["bee"]], CLASSES[:2]
    found = figures(["accuracy", "f1", "f1_micro"], Output.CLASSES, *rows)
    assert found == pytest.approx({"accuracy": 1 / 3, "f1": 2 / 3, "f1_micro": 4 / 6})
    assert by_class(*rows)["classes"]["bee"] == pytest.approx(
        {"precision": 1, "recall": 0.5, "f1": 2 / 3, "support": 2}
    )


def test_numbers():
    found = figures(["mse", "mae", "pearson", "spearman"], Output.NUMBER, [1.0, 2.0, 6.0], [1.0, 3.0, 2.0])
    assert found == pytest.approx({"mse": 17 / 3, "mae": 5 / 3, "pearson": 1 / math.sqrt(28), "spearman": 1 / 2})
    assert math.isnan(figures(["pearson"], Output.NUMBER, [1.0, 1.0], [1.0, 3.0])["pearson"])


def test_a_function_gives_a_number_or_one_for_each_row():
    def longer(predictions, references):
        return [len(one) > len(other) for one, other in zip(predictions, references, strict=True)]

    found = figures([longer, lambda predictions, _: len(predictions)], Output.TEXT, ["aa", "b"], ["a", "b"])
    assert found == {"longer": 0.5, "lambda": 2}
    with pytest.raises(ValueError, match="must return a number, or one for each of 1 rows, not None"):
        figures([lambda *_: None], Output.TEXT, ["a"], ["a"])
    with pytest.raises(ValueError, match=r"a function of \(predictions, references\)"):
        Metrics([lambda predictions: 1], Output.TEXT, None)
