import json

import pytest

from easydel.trainers.cli.data import main
from tests.trainers.data.bench import chat, exchange
from tests.trainers.data.tokenizers import IM_END, IM_START


@pytest.fixture
def run(bench, capsys):
    def run(rows, *arguments):
        bench.write("model/config.json", '{"model_type": "llama"}')
        informs = [{"data_files": bench.write("a.jsonl", rows)}]
        main(
            [
                bench.write(
                    "run.json", json.dumps({"model": {"name_or_path": "model"}, "mixture": {"informs": informs}})
                ),
                *arguments,
            ]
        )
        return capsys.readouterr().out

    return run


@pytest.mark.parametrize(
    "overrides", [[], ["mixture.eval_fraction=1"], ["mixture.streaming=true", "trainer.max_training_steps=1"]]
)
def test_json_has_a_line_for_each_kept_example_in_file_order(run, overrides):
    rows = [{"messages": chat("a", "b")}, {"messages": chat("no reply")}, {"text": "xy"}]
    prompt = [IM_START, *b"user\na", IM_END, 10, IM_START, *b"assistant\n"]
    assert [json.loads(line) for line in run(rows, "--json", *overrides).splitlines()] == [
        {"input_ids": [*prompt, 98, IM_END, 10], "loss_mask": [0] * len(prompt) + [1, 1, 0]},
        {"input_ids": [120, 121, IM_END], "loss_mask": [0, 1, 1]},
    ]
    assert len(run(rows, "--json", "--limit", "1", *overrides).splitlines()) == 1


def test_examples_histogram_and_counts(run):
    rows = [{"messages": chat(*texts)} for texts in (("é\x1b", "ü"), ("a", "b" * 30), ("a" * 40, "b"))]
    output = run(rows, "--limit", "1", "trainer.max_length=32")
    assert "example 1: 26 tokens, 3 targets ---\n" + exchange("é\\x1b", "ü") in output
    assert "example 2" not in output
    assert [line.split() for line in output.splitlines() if "#" in line] == [
        ["25", "to", "28", "#" * 40, "1"],
        ["29", "to", "32", "#" * 40, "1"],
    ]
    assert output.endswith("3 rows: 2 kept, 1 truncated, 1 dropped, 0 skipped\n")


def test_both_sides_of_a_pair(run):
    output = run([{"prompt": "Hi", "chosen": "Yes", "rejected": "No"}], "trainer.trainer_type=dpo")
    assert exchange("Hi", "Yes") + "\nrejected:\n" + exchange("Hi", "No") in output


def test_held_out_rows_are_counted_and_checked_as_in_training(run):
    rows = [{"text": text} for text in "abc"]
    assert run(rows, "mixture.eval_fraction=1").endswith("held out: 1 examples\n")
    with pytest.raises(ValueError, match="leaves none to train on"):
        run(rows, "mixture.eval_fraction=3")


def test_an_empty_stream_is_an_error(run):
    with pytest.raises(ValueError, match="no row to train on"):
        run([], "mixture.streaming=true", "trainer.max_training_steps=1")


def test_a_masked_model_is_previewed_as_the_classifier_that_training_makes(run):
    rows = [{"text": "a", "label": "no"}, {"text": "b", "label": "yes"}]
    masked = run(rows, "--json", "model.extra_kwargs.architectures=[DistilBertForMaskedLM]")
    assert masked == run(rows, "--json", "model.task=sequence-classification") != run(rows, "--json")
