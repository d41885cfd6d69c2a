"""Regression, several classes in a row, and two texts in a row."""

import datasets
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
        (["[b, a]", "a|b", "{'b'}", "a;"], MULTI, MULTI, ["a", "b"], [[1, 1], [1, 1], [0, 1], [1, 0]]),
        (["['a 1' 'b 2']", '["\\ud83d\\ude00"]'], {}, MULTI, ["a 1", "b 2", "😀"], [[1, 1, 0], [0, 0, 1]]),
        ([[True, False], "[False  True]", "[true, true]"], {}, MULTI, ["0", "1"], [[1, 0], [0, 1], [1, 1]]),
        (["2.50e+00", "1.00E+01"], {}, REGRESSION, ["0"], [[2.5], [10]]),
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
        (["2,5", "3"], {}, "'2,5' may be a number: write it with a decimal point"),
        (["a", "b", "b, a"], {}, "'b, a' may be several classes"),
        ([1], {"problem_type": "ranking"}, "none of single_label_classification"),
    ],
)
def test_unusable_labels(bench, labels, config, cause):
    with pytest.raises(ValueError, match=cause):
        bench.prepare([{"text": "a", "label": label} for label in labels], "labelled", hf_config=config)


@pytest.mark.parametrize(
    ("labels", "config", "summary"),
    [
        (["a", "b, c"], {}, "one of 2 classes (a, b, c)"),
        (["a", "b", "a|b"], {"problem_type": "single_label_classification"}, "one of 3 classes (a, a|b, b)"),
        ([["a"], ["b"]], {}, "any of 2 classes (a, b)"),
        ([1, 2.5], {}, "a regression, on one number a row"),
    ],
)
def test_the_summary_says_what_the_labels_were_taken_for(bench, labels, config, summary):
    data = bench.prepare([{"text": "a", "label": label} for label in labels], "labelled", hf_config=config)
    assert data.summary().endswith(f"labels: {summary}")


def test_a_pair_that_is_cut_at_the_model_s_positions_is_not_told_to_raise_max_length(bench, caplog):
    write_tokenizer(bench.model)
    rows = [{"text": "a" * 40, "text_pair": "b", "label": label} for label in range(2)]
    bench.prepare(rows, "labelled", max_length=32, hf_config={"max_position_embeddings": 32})
    assert "the model's 32 positions" in caplog.text


def test_a_score_beside_an_empty_label_is_not_the_label(bench):
    rows = [{"text": "a", "label": label, "score": 7} for label in ("x", "y", None)]
    with pytest.raises(ValueError, match="row 3: 'label' is"):
        bench.prepare(rows, "labelled")


def test_a_data_set_names_the_classes_of_its_lists(bench):
    labels = datasets.List(datasets.ClassLabel(names=["z", "y", "x"]))
    features = datasets.Features(text=datasets.Value("string"), labels=labels)
    dataset = datasets.Dataset.from_dict({"text": ["a", "b"], "labels": [[0, 1], [1, 0]]}, features)
    dataset.to_parquet("a.parquet")
    for source in (dataset, "a.parquet"):
        data = bench.prepare(source, "labelled")
        assert data.label_names == ["z", "y", "x"]
        assert data.train.batches(0, 2)[0]["labels"].tolist() == [[1, 1, 0], [1, 1, 0]]


@pytest.mark.parametrize(("rules", "first"), [(2, [97]), (3, [97, 98])])
def test_a_run_of_an_earlier_edition_still_reads_one_text(bench, rules, first):
    write_tokenizer(bench.model)
    rows = [{"text": "a", "text_pair": "b", "label": label} for label in range(2)]
    batch = bench.prepare(rows, "labelled", mixture={"rules": rules}).train.batches(0, 2)[0]
    assert batch["input_ids"][0][batch["attention_mask"][0] > 0].tolist() == first
