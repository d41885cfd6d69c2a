import json
import subprocess
import sys

import pytest

from easydel.trainers.cli.data import main
from tests.trainers.data.bench import chat, exchange
from tests.trainers.data.tokenizers import IM_END, IM_START


@pytest.fixture
def run(bench, capsys):
    def run(rows, *arguments):
        bench.write("model/config.json", '{"model_type": "llama", "architectures": ["LlamaForCausalLM"]}')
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


@pytest.mark.parametrize("overrides", [[], ["mixture.streaming=true", "trainer.max_training_steps=1"]])
def test_a_judged_reply_is_as_long_as_its_prompt_and_completion(run, overrides):
    output = run([{"prompt": "a", "completion": "b", "label": True}], "trainer.trainer_type=kto", *overrides)
    assert "example 1: 23 tokens" in output and "longest 23, total 23" in output


def test_held_out_rows_are_counted_and_checked_as_in_training(run):
    rows = [{"text": text} for text in "abc"]
    assert run(rows, "mixture.eval_fraction=1").endswith("held out: 1 examples\n")
    with pytest.raises(ValueError, match="leaves none to train on"):
        run(rows, "mixture.eval_fraction=3")


def test_an_empty_stream_is_an_error(run):
    with pytest.raises(ValueError, match="no row to train on"):
        run([], "mixture.streaming=true", "trainer.max_training_steps=1")


def test_the_number_of_steps_is_printed(run, caplog):
    output = run([{"messages": chat(f"Question {n}?", "An answer.")} for n in range(48)], "mixture.eval_fraction=0.1")
    assert "steps: 1, of 8 packed rows each" in output
    assert "only 1 step" in caplog.text


@pytest.mark.parametrize("overrides", [[], ["--json"], ["mixture.streaming=true", "trainer.max_training_steps=1"]])
def test_warnings_are_given_once(run, caplog, overrides):
    run([{"question": "a", "text": "b"}] * 3, "--limit", "1", *overrides)
    assert caplog.text.count("doesn't use the column 'question'") == 1


def test_the_rows_that_lose_something_can_be_shown(run):
    rows = [{"messages": chat(*texts)} for texts in (("a", "b"), ("a", "b" * 30), ("a" * 40, "b"))] + [{"x": 1}]
    options = "trainer.max_length=32", "mixture.skip_broken_rows=true"
    dropped = run(rows, "--only", "dropped", *options)
    assert dropped.startswith("--- a.jsonl, line 3: 62 tokens, 2 targets ---\n" + exchange("a" * 40, "b"))
    assert "trainer.max_length, 32" in dropped
    (cut,) = map(json.loads, run(rows, "--only", "truncated", "--json", *options).splitlines())
    assert (cut["row"], cut["tokens"], len(cut["input_ids"])) == ("a.jsonl, line 2", 52, 32)
    assert run(rows, "--only", "skipped").startswith("a.jsonl, line 4: found the columns 'x'")
    pair = {"prompt": "a" * 40, "chosen": "b", "rejected": "c"}
    assert exchange("a" * 40, "c") in run([pair], "--only", "dropped", "trainer.trainer_type=dpo", *options)


@pytest.mark.parametrize("architectures", ["[DistilBertForMaskedLM]", "[]"])
def test_an_encoder_is_previewed_as_the_classifier_that_training_makes(run, architectures):
    rows = [{"text": "a", "label": "no"}, {"text": "b", "label": "yes"}]
    model = "model.extra_kwargs.model_type=distilbert", f"model.extra_kwargs.architectures={architectures}"
    assert [json.loads(line)["label"] for line in run(rows, "--json", *model).splitlines()] == ["no", "yes"]


def test_a_model_that_training_refuses_is_not_previewed_as_another(run):
    model = "model.extra_kwargs.model_type=distilbert", "model.extra_kwargs.architectures=[DistilBertModel]"
    with pytest.raises(ValueError, match=r"needs a task with a head.*set model\.task"):
        run([{"text": "a", "label": "no"}], *model)


PLUG_IN = """
from easydel.trainers.methods import Method

class Margin(Method):
    kind = "pairs"

    def terms(self, model, batch, guidance): ...
"""


@pytest.mark.heavy
def test_a_plug_in_s_own_kind_is_previewed(bench):
    bench.write("margin.py", PLUG_IN)
    bench.write("margin-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: margin\nVersion: 1\n")
    bench.write("margin-1.dist-info/entry_points.txt", "[easydel.methods]\nmargin = margin:Margin\n")
    output = in_a_new_process(bench, {"prompt": "Hi", "chosen": "Yes", "rejected": "No"}, {"trainer_type": "margin"})
    assert exchange("Hi", "Yes") + "\nrejected:\n" + exchange("Hi", "No") in output


@pytest.mark.heavy
def test_neither_reward_functions_nor_jax_are_imported(bench):
    bench.write("rewards.py", "raise SystemExit('imported')")
    output = in_a_new_process(bench, {"prompt": "Hi"}, {"trainer_type": "grpo", "reward_funcs": ["rewards:score"]})
    assert output.endswith("1 kept, 0 truncated, 0 dropped, 0 skipped\nFalse\n")


def in_a_new_process(bench, row, trainer):
    """What the command prints, and then whether it imported JAX."""
    bench.write("model/config.json", '{"model_type": "llama", "architectures": ["LlamaForCausalLM"]}')
    mixture = {"informs": [{"data_files": bench.write("a.jsonl", [row])}]}
    bench.write("run.json", json.dumps({"model": {"name_or_path": "model"}, "mixture": mixture, "trainer": trainer}))
    script = "import sys; from easydel.trainers.cli.data import main; main(['run.json']); print('jax' in sys.modules)"
    return subprocess.check_output([sys.executable, "-c", script], text=True)
