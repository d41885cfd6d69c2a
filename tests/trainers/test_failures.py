"""`train` keeps its finished steps whatever stops it, and exports nothing that it has ruined."""

import json
import os
import resource
import subprocess
import sys

import pytest

from easydel.infra.elarge_model.cli import main
from easydel.trainers import evaluate, train
from tests.trainers import tiny

pytestmark = pytest.mark.heavy


def steps_in(folder):
    return sorted(int(path.name) for path in folder.glob("checkpoints/*"))


@pytest.mark.parametrize(
    ("rate", "steps", "warmup", "kept"), [("1e5", 9, 1, [1]), ("1e30", 3, 0, []), ("1e30", 1, 0, [])]
)
def test_a_ruinous_rate_exports_nothing_and_a_lower_one_goes_on(tmp_path, llama, rate, steps, warmup, kept, capsys):
    def run(name, *overrides):
        trainer = {"max_training_steps": steps, "warmup_steps": warmup, "save_steps": 1, "save_total_limit": 1}
        path = tmp_path / name / "config.json"
        config = tiny.config(path.parent, llama, trainer=trainer)
        path.write_text(json.dumps(config))
        return main(["train", str(path), *overrides])

    folder = tmp_path / "ruined" / "run"
    assert run("ruined", f"trainer.learning_rate={rate}") == 1
    assert "lower trainer.learning_rate" in capsys.readouterr().err
    assert steps_in(folder) == kept and not (folder / "export").exists()
    if kept:
        assert run("ruined", "trainer.weight_decay=0.1") == 1
    assert run("ruined") == run("sound") == 0
    assert tiny.losses(folder) == tiny.losses(tmp_path / "sound" / "run")  # A first step of warm-up moves no weight.
    assert run("ruined", "trainer.learning_rate=1e-4") == 1  # With a sound checkpoint past it, the leave has ended.


def test_a_broken_row_in_a_stream_keeps_the_finished_steps(tmp_path, llama):
    def config(name, **mixture):
        rows = [*tiny.chats(128), {"messages": 7}, *tiny.chats(8)]
        mixture |= {"streaming": True, "pack_tokens": False}
        return tiny.config(tmp_path / name, llama, rows, mixture=mixture, trainer={"max_training_steps": 66})

    with pytest.raises(ValueError, match="skip_broken_rows"):
        train(config("broken"))
    assert steps_in(tmp_path / "broken" / "run") == [64]
    resumed, whole = (train(config(name, skip_broken_rows=True)).folder for name in ("broken", "whole"))
    assert tiny.losses(resumed) == tiny.losses(whole)


def test_with_no_save_steps_a_crash_leaves_a_timed_checkpoint(tmp_path, llama, monkeypatch):
    from easydel.core.hypergraph.tracking.trackers import MetricsFile

    def log(self, line, log=MetricsFile.log):
        if line["step"] == 5:
            raise KeyboardInterrupt  # Saves nothing, like a kill.
        log(self, line)

    config = tiny.config(tmp_path, llama, trainer={"save_interval_minutes": 1e-9})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(MetricsFile, "log", log)
        train(config)
    assert steps_in(tmp_path / "run") == [3, 4]
    config["trainer"]["save_interval_minutes"] = 10
    assert tiny.losses(train(config).folder) == tiny.losses(train(tiny.config(tmp_path / "whole", llama)).folder)
    assert steps_in(tmp_path / "run") == [6]


def test_a_trained_classifier_is_not_called_newly_initialised(tmp_path, llama, caplog):
    rows = [{"text": str(n), "label": "odd" if n % 2 else "even"} for n in range(12)]
    sections = {"model": {"task": "sequence-classification"}, "trainer": {"max_training_steps": 1}}
    train(config := tiny.config(tmp_path, llama, rows, mixture={"eval_fraction": 4}, **sections))
    assert "Newly initialised" in caplog.text
    caplog.clear()
    assert evaluate(config)["step"] == 1 and "Newly initialised" not in caplog.text


def test_a_sample_prompt_cannot_command_the_terminal(tmp_path, llama, capsys):
    trainer = {"max_training_steps": 1, "sample_prompts": ["\x1b[2Jhi"], "sample_max_new_tokens": 2}
    train(tiny.config(tmp_path, llama, trainer=trainer))
    assert "Prompt: \\x1b[2Jhi" in (shown := capsys.readouterr().out) and "\x1b" not in shown


COMPILE = """
import logging, jax
from easydel.inference.host.process import tune_process
logging.basicConfig()
tune_process()
print(jax.jit(lambda x: x * 2 + 1)(3))
"""


def test_a_full_disk_leaves_no_broken_program_in_the_cache(tmp_path):
    def run(most_bytes):
        variables = {"JAX_COMPILATION_CACHE_DIR": str(tmp_path), "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
        done = subprocess.run(
            [sys.executable, "-B", "-c", COMPILE],
            env=os.environ | variables,
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (most_bytes, most_bytes)),
            capture_output=True,
            text=True,
        )
        assert done.stdout == "7\n", done.stderr
        return done.stderr

    assert f"can't be kept in {tmp_path}: File too large" in run(100)
    assert not any(tmp_path.iterdir())
    assert "cache entry" not in run(2**30) and any(tmp_path.iterdir())
