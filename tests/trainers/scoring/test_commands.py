"""`eval MODEL` and `predict` on tiny models, against the model's own forward pass and `generate`."""

import json
import signal
import subprocess
import time

import numpy as np
import pytest
from scipy.special import log_softmax

from easydel.modules import load_model
from easydel.trainers import evaluate, predict, score, train
from tests.trainers import task_types, tiny
from tests.trainers.scale import runs
from tests.trainers.task_types import WORDS

pytestmark = pytest.mark.heavy
QUESTIONS = [{"id": n, "question": "é?" * (1 + 7 * n % 11)} for n in range(9)]


def lines(path):
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


@pytest.fixture(scope="module")
def writer(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("writer"), initializer_range=0.3)


@pytest.fixture(scope="module")
def replies(writer):
    model = load_model(writer)
    tokenizer = model.load_tokenizer()
    prompts = [tokenizer.encode_prompt(row["question"]) for row in QUESTIONS]
    ids = np.array([[0] * (64 - len(one)) + one for one in prompts])
    mask = np.arange(64) >= [[64 - len(one)] for one in prompts]
    tokens = model.generate(ids, mask, max_new_tokens=5, do_sample=False, eos_token_id=tokenizer.stop_ids)
    return [tokenizer.decode(row[64:]) for row in tokens]


def test_predictions_come_in_order_and_a_stopped_job_goes_on(writer, replies, easydel, tmp_path):
    data, out = tiny.write_rows(tmp_path / "rows.jsonl", QUESTIONS), tmp_path / "out.jsonl"
    command = "predict", writer, "--data", data, "--output", out, "--max-new-tokens", 5, "eval.batch_size=2"
    result = easydel(*command)
    assert result.status == 0 and "9/9" in result.err
    expected = [row | {"prediction": reply} for row, reply in zip(QUESTIONS, replies, strict=True)]
    assert lines(out) == expected and len(set(replies)) > 4

    expected[0]["prediction"] = "kept"
    out.write_bytes(b"\n".join([json.dumps(expected[0]).encode(), *out.read_bytes().split(b"\n")[1:5]])[:-3])
    stopped = out.read_bytes()
    assert "begun with another eval.max_new_tokens" in easydel(*command, "--max-new-tokens", 6).err
    assert out.read_bytes() == stopped
    assert "Going on after row 4 of 9" in easydel(*command).err
    assert lines(out) == expected
    assert "All 9 rows" in easydel(*command).err


def test_a_skipped_row_keeps_its_place(writer, replies):
    rows = [QUESTIONS[0], {"question": "x" * 600}, {"other": 1}, QUESTIONS[1]]
    found = predict(writer, rows, max_new_tokens=5, overrides=["mixture.skip_broken_rows=true"])
    assert [line["prediction"] for line in found] == [replies[0], None, None, replies[1]]
    assert "leaves no room" in found[1]["error"] and "row 3" in found[2]["error"]


def test_eval_gives_the_loss_of_a_config_and_the_metrics_of_the_replies(writer, replies, easydel, tmp_path):
    rows = [row | {"answer": f"{n}" if n % 3 else replies[n]} for n, row in enumerate(QUESTIONS)]
    config = tiny.config(tmp_path, writer, rows)
    (tmp_path / "mine.py").write_text("def size(predictions, references): return list(map(len, predictions))")
    options = "--metric", "exact_match", "--metric", "mine:size", "--max-new-tokens", 5, "--output", "scores.json"
    figures = easydel("eval", writer, "--data", "rows.jsonl", *options).figures
    loss, size = evaluate(config)["eval_loss"], np.mean(list(map(len, replies)))
    expected = {"rows": 9, "eval_loss": loss, "eval_exact_match": 1 / 3, "eval_size": size}
    assert figures == pytest.approx(expected | {"eval_perplexity": np.exp(loss)}, rel=1e-4)
    record = json.loads((tmp_path / "scores.json").read_text())
    assert record["figures"] == figures and record["settings"]["eval.max_new_tokens"] == 5
    assert record["samples"][1] == {"prompt": rows[1]["question"], "reference": "1", "prediction": replies[1]}


def test_a_run_s_classifier_reads_the_columns_that_it_was_trained_on(easydel, tmp_path):
    config = task_types.SETUPS["bert"].config(tmp_path, max_training_steps=2)
    rows = [{"Review": "abc"[n % 3] * (1 + 5 * n % 23), "stars": "xyz"[n % 3]} for n in range(40)]
    config["mixture"]["informs"] = [{"data_files": rows, "format_fields": {"Review": "text", "stars": "label"}}]
    result = train(config)
    test = [row for row in rows if row["stars"] != "y"]
    encoded = [result.tokenizer.encode(row["Review"]) for row in test]
    ids = np.array([one + [0] * (32 - len(one)) for one in encoded])
    logprobs = log_softmax(result.model(ids, np.arange(32) < [[len(one)] for one in encoded]).logits, -1)
    given, wanted = logprobs.argmax(-1), np.array(["xyz".index(row["stars"]) for row in test])

    found = predict(result.folder, [{"Review": row["Review"]} for row in test], batch_size=4)
    assert [line["prediction"] for line in found] == ["xyz"[index] for index in given]
    assert [line["probability"] for line in found] == pytest.approx(np.exp(logprobs.max(-1)), abs=1e-5)
    figures = easydel("eval", "run", "--data", tiny.write_rows(tmp_path / "test.jsonl", test)).figures
    assert figures["eval_loss"] == pytest.approx(-logprobs[range(len(test)), wanted].mean(), abs=1e-5)
    assert figures["confusion_matrix"] == [[sum((wanted == i) & (given == j)) for j in range(3)] for i in range(3)]
    record = json.loads((result.folder / "scores" / "test.jsonl.json").read_text())
    assert (record["step"], record["figures"]) == (2, figures)


@pytest.mark.slow
@pytest.mark.parametrize("setup", task_types.SETUPS.values(), ids=task_types.SETUPS)
def test_every_task_gives_the_answers_that_it_was_taught(setup, tmp_path):
    config = setup.config(tmp_path)
    run = train(config).folder
    rows = lines(tmp_path / "rows.jsonl")
    bare = [{name: value for name, value in row.items() if name != setup.columns[1]} for row in rows]
    data = tmp_path / "rows.jsonl" if setup.task.startswith("zero") else tiny.write_rows(tmp_path / "bare.jsonl", bare)
    assert [line["prediction"] for line in predict(run, data, max_new_tokens=8)] == [
        WORDS[n % 2] for n in range(len(rows))
    ]
    metric = "accuracy" if setup.task.endswith("classification") else "exact_match"
    figures = score(run, tmp_path / "rows.jsonl", metric, max_new_tokens=8)
    assert (figures["rows"], figures[f"eval_{metric}"]) == (len(rows), 1)
    assert figures["eval_loss"] == pytest.approx(evaluate(config)["eval_loss"], abs=1e-4)


@pytest.mark.slow
def test_preference_pairs_score_a_reward_model_or_give_a_writer_s_references(writer, tmp_path):
    rows = [{"prompt": f"{n}?", "chosen": f"{2 * n}", "rejected": "no" * (1 + n % 4)} for n in range(8)]
    config = tiny.config(tmp_path, writer, rows, trainer={"trainer_type": "reward"})
    run, expected = train(config).folder, evaluate(config)
    del expected["step"]
    assert score(run, rows) == pytest.approx({"rows": 8} | expected, abs=1e-5)
    chats = [tiny.chat(row["prompt"], row["chosen"]) for row in rows]
    assert score(writer, rows, "cer", max_new_tokens=3) == score(writer, chats, "cer", max_new_tokens=3)


@pytest.mark.slow
def test_a_killed_job_ends_with_the_lines_of_one_that_ran_through(writer, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    rows = [{"prompt": str(n)} for n in range(400)]
    data, out = tiny.write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "out.jsonl"
    options = "--max-new-tokens", "16", "--temperature", "1", "eval.batch_size=1"
    command = [*runs.EASYDEL, "predict", writer, "--data", data, "--output", out, *options]
    for stop in (signal.SIGKILL, signal.SIGINT):
        done = out.stat().st_size if out.exists() else 0
        # A shell's background job ignores SIGINT, and so would its children.
        with subprocess.Popen(command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as job:
            while job.poll() is None and not (out.exists() and out.stat().st_size > done):
                time.sleep(0.01)
            job.send_signal(stop)
        assert job.returncode in (-signal.SIGKILL, 130) and len(lines(out)) < len(rows)
    subprocess.run(command, check=True)
    assert lines(out) == predict(writer, rows, max_new_tokens=16, temperature=1, batch_size=1)
