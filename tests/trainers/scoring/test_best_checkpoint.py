"""Metrics during a run: they are those of `score` on each checkpoint, and they choose the best."""

import json

import pytest

from easydel.trainers import evaluate, score, train
from easydel.trainers.run.stored import StoredRun
from tests.trainers import task_types, tiny
from tests.trainers.scale import runs

pytestmark = pytest.mark.heavy
WATCHING = {"evaluation_steps": 2, "keep_best": True, "max_training_steps": 4}
HELD = []


def noted(predictions, references):
    """A metric that is best at the second evaluation, whatever the loss does."""
    HELD.append(references)
    return -abs(len(HELD) - 2)


def test_a_function_of_the_held_out_replies_chooses_the_best_checkpoint(llama, tmp_path):
    rows = [{"question": f"{n}?", "answer": f"a{n}"} for n in range(12)]
    rows[2:2] = [{"broken": 1}, {"question": "x" * 200, "answer": "dropped"}]
    trainer = WATCHING | {"metric_for_best_model": f"{__name__}:noted"}
    mixture = {"eval_fraction": 4, "skip_broken_rows": True}
    options = {"metrics": ["cer"], "max_new_tokens": 3}
    config = tiny.config(tmp_path, llama, rows, trainer=trainer, mixture=mixture, eval=options)
    HELD.clear()
    run = train(config).folder
    logged = tiny.metrics(run, "eval_loss")
    assert [line["eval_noted"] for line in logged] == [-1, 0, -1] and StoredRun(run, "best").load()[1] == 2

    held = [row for row in rows if row.get("answer") in HELD[0]]
    again = score(run / "best", held, "cer", max_new_tokens=3)
    assert again.pop("rows") == 4 and again == pytest.approx({name: logged[1][name] for name in again}, rel=1e-4)
    assert evaluate(config)["eval_cer"] == logged[2]["eval_cer"]


def regression(folder, **sections):
    rows = [{"sentence1": "ab"[n % 2] * (1 + n % 3), "sentence2": "c", "score": n % 2 + 0.5} for n in range(16)]
    folder.mkdir(exist_ok=True)
    trainer = WATCHING | {"metric_for_best_model": "mae", "total_batch_size": 8, "max_length": 16}
    trainer["adam_epsilon"] = 1e-4  # A key's bias has no gradient but rounding, which Adam would make into steps.
    config = task_types.SETUPS["bert"].config(folder, **trainer) | sections
    config["mixture"]["informs"] = [{"data_files": rows, "eval_files": rows[:5]}]
    return config


@pytest.mark.slow
def test_less_error_is_better(tmp_path):
    run = train(config := regression(tmp_path)).folder
    errors = {line["step"]: line["eval_mae"] for line in tiny.metrics(run, "eval_loss")}
    assert StoredRun(run, "best").load()[1] == min(errors, key=errors.get) != max(errors, key=errors.get)
    assert score(run, config["mixture"]["informs"][0]["eval_files"])["eval_mae"] == pytest.approx(errors[4], abs=1e-5)


@pytest.mark.parametrize(("watched", "cause"), [("accuracy", "this method has eval_loss"), ("f1", "gives a class")])
def test_a_metric_that_the_labels_rule_out_stops_the_run_before_it_starts(watched, cause, tmp_path):
    config = regression(tmp_path)
    config["trainer"]["metric_for_best_model"] = watched
    with pytest.raises(ValueError, match=cause):
        train(config)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_mesh_gives_the_metrics_of_one_device(tmp_path):
    model = tiny.write_model(tmp_path / "model", **runs.DENSE)
    for place, sharding in (("alone", {}), ("mesh", runs.mesh(dp=2, fsdp=2, tp=2))):
        trainer = WATCHING | {"metric_for_best_model": "cer", "total_batch_size": 8, "lora": {"dropout": 0.1}}
        sections = {"trainer": trainer, "mixture": {"eval_fraction": 5}, "eval": {"max_new_tokens": 4}}
        (tmp_path / place).mkdir()
        writer = tiny.config(tmp_path / place / "writer", model, sharding=sharding, **sections)
        for name, config in (("writer", writer), ("judge", regression(tmp_path / place / "judge", sharding=sharding))):
            (tmp_path / place / f"{name}.json").write_text(json.dumps(config))
    runs.on_eight_devices(runs.__name__, [["train", str(path)] for path in tmp_path.glob("mesh/*.json")])
    for name, figure in (("writer", "eval_cer"), ("judge", "eval_mae")):
        runs.train(str(tmp_path / "alone" / f"{name}.json"))
        assert len(tiny.metrics(tmp_path / "mesh" / name / "run", figure)) == 3
        runs.assert_same_run(tmp_path / "mesh" / name / "run", tmp_path / "alone" / name / "run")
