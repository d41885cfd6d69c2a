"""Regression, several classes in a row, and two texts in a row."""

import pytest

from tests.trainers.data.tokenizers import write_tokenizer

MULTI, REGRESSION = {"problem_type": "multi_label_classification"}, {"problem_type": "regression"}


@pytest.mark.parametrize(
    ("labels", "config", "problem", "names", "arrays"),
    [
        ([1, "2.5", 1e-5], {}, REGRESSION, ["0"], [[1], [2.5], [1e-5]]),
        ([4, 2], {"num_labels": 1}, REGRESSION, ["0"], [[4], [2]]),
        ([[4, 0.5], "[-2, 1]"], REGRESSION, REGRESSION, ["0", "1"], [[4, 0.5], [-2, 1]]),
        ([["b", "a"], [], ["C"]], {}, MULTI, ["a", "b", "C"], [[1, 1, 0], [0, 0, 0], [0, 0, 1]]),
        (["['b', 'a']", "['b' 'c']", '["a"]'], {}, MULTI, ["a", "b", "c"], [[1, 1, 0], [0, 1, 1], [1, 0, 0]]),
        (["b, a", "", "b"], MULTI, MULTI, ["a", "b"], [[1, 1], [0, 0], [0, 1]]),
        ([[0, 1], [1], [0]], {}, MULTI, ["0", "1"], [[1, 1], [0, 1], [1, 0]]),
        ([[0, 1], [1.0, 1.0]], {"id2label": {"0": "x", "1": "y"}}, MULTI, ["x", "y"], [[0, 1], [1, 1]]),
        ([[0, 0.25, 1], "[1 0 0]"], {}, MULTI, ["0", "1", "2"], [[0, 0.25, 1], [1, 0, 0]]),
    ],
)
def test_the_labels_say_what_is_learnt(bench, labels, config, problem, names, arrays):
    data = bench.prepare([{"text": "a", "label": label} for label in labels], "labelled", hf_config=config)
    assert (data.problem_type, data.label_names) == (problem["problem_type"], names)
    assert data.train.batches(0, len(labels))[0]["labels"].tolist() == list(map(pytest.approx, arrays))


@pytest.mark.parametrize(
    ("labels", "config", "cause"),
    [
        ([0.5], {"problem_type": "single_label_classification"}, "row 1: 'label' must be one class"),
        ([0.5, "good"], {}, "'good' is no number"),
        ([1, "inf"], REGRESSION, "row 2: 'label' must be a number"),
        ([[1, 2], 3], REGRESSION, "as many numbers as the others"),
        ([[0.5, 3]], {}, "a share from 0 to 1"),
        ([["a"], 0.5], {}, "some labels are lists"),
        ([[0.5, 1], ["a", "b"]], {}, "some labels have a share"),
        (["['a', ]]"], {}, "row 1: 'label' must be a list"),
        ([[["a"]]], {}, "must be one class"),
        ([1], {"problem_type": "ranking"}, "none of single_label_classification"),
    ],
)
def test_unusable_labels(bench, labels, config, cause):
    with pytest.raises(ValueError, match=cause):
        bench.prepare([{"text": "a", "label": label} for label in labels], "labelled", hf_config=config)


@pytest.mark.parametrize(("rules", "first"), [(2, [97]), (3, [97, 98])])
def test_a_run_of_an_earlier_edition_still_reads_one_text(bench, rules, first):
    write_tokenizer(bench.model)
    rows = [{"text": "a", "text_pair": "b", "label": label} for label in range(2)]
    batch = bench.prepare(rows, "labelled", mixture={"rules": rules}).train.batches(0, 2)[0]
    assert batch["input_ids"][0][batch["attention_mask"][0] > 0].tolist() == first
