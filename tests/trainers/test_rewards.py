"""What GRPO's reward functions are given, and what becomes of what they return or raise."""

import functools
import json
import shutil
import sys

import numpy as np
import pytest

from easydel.core.hypergraph import runner
from easydel.infra.elarge_model.cli import main
from easydel.trainers import train
from easydel.trainers.methods.grpo import advantages
from easydel.trainers.methods.reward_functions import from_setting, total_reward
from tests.trainers import tiny

ROWS = [{"prompt": str(n), "Gold Answer": f"gold {n}"} for n in range(8)]
PROMPT_TOKENS = len("<user\n0>\n<assistant\n")  # with one token for each of ChatML's marks


def config(folder, model, rewards, steps=1, **trainer):
    trainer |= {"trainer_type": "grpo", "max_completion_length": 4, "max_prompt_length": 28, "num_return_sequences": 8}
    return tiny.config(folder, model, ROWS, trainer=trainer | {"reward_funcs": rewards, "max_training_steps": steps})


def letters(completion_ids):
    return [sum(ids) % 5 for ids in completion_ids]


def test_an_unscored_sample_has_no_advantage_and_moves_no_other():
    rewards = [
        from_setting(lambda completions: [-1, -2, None, -3, None, None, None, 5]),
        from_setting(lambda: [None] * 8),
    ]
    scores = total_reward(rewards, completions=list("abcdefgh")).reshape(2, 4)
    np.testing.assert_allclose(advantages(scores), np.array([[1, 0, 0, -1], [0, 0, 0, 0]]) / 1.0001)


def test_a_decorated_function_gets_what_its_decorator_names():
    def lengths(texts):
        return [len(text) for text in texts]

    renaming = functools.wraps(lengths)(lambda completions, **columns: lengths(completions))
    passing_on = functools.wraps(lengths)(lambda *args, **columns: lengths(*args, **columns))
    rewards = [from_setting(renaming), from_setting(passing_on)]
    assert total_reward(rewards, completions=["a", "bc"], texts=["def", ""]).tolist() == [4, 2]


def test_messages_go_to_trls_functions_and_to_any_that_the_config_says():
    def reward(prompts, completions):
        seen.append((prompts, completions))
        return [0]

    seen, as_messages = [], ([[{"role": "user", "content": "q"}]], [[{"role": "assistant", "content": "a"}]])
    rewards = [from_setting(reward), from_setting(reward, "messages")]
    reward.__module__ = "trl.rewards.format_rewards"
    total_reward([*rewards, from_setting(reward)], prompts=["q"], completions=["a"], other=[1])
    assert seen == [(["q"], ["a"]), as_messages, as_messages]
    with pytest.raises(ValueError, match=r"<lambda> can't be called: .*'solution'"):
        total_reward([from_setting(lambda solution: [0])], completions=["a"])


@pytest.mark.heavy
def test_only_the_trainer_shapes_samples_and_they_count_as_tokens(tmp_path, llama, monkeypatch):
    def reward(trainer_state, **columns):
        seen.update(columns, step=trainer_state.global_step)
        return [None, *range(15)]

    def run_step(self, number, run_step=runner.BoundGraph.run_step):
        sizes.append((result := run_step(self, number)).size)
        return result

    seen, sizes, model = {}, [], shutil.copytree(llama, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps({"min_p": 0.999, "do_sample": True}))
    monkeypatch.setattr(runner.BoundGraph, "run_step", run_step)
    run = train(config(tmp_path, model, [reward])).folder
    assert len(set(map(tuple, seen["completion_ids"]))) == 16
    assert seen["Gold Answer"] == seen["gold_answer"] == [f"gold {prompt}" for prompt in seen["prompts"]]
    assert seen["step"] == 0 and tiny.metrics(run)[0]["reward"] == 7
    assert sizes == [16 * PROMPT_TOKENS + sum(map(len, seen["completion_ids"]))]


@pytest.mark.heavy
def test_an_exception_in_a_reward_keeps_the_finished_steps(tmp_path, llama):
    def flaky(completion_ids, trainer_state):
        return 1 / 0 if trainer_state.global_step == fails_after else letters(completion_ids)

    fails_after = 2
    with pytest.raises(ZeroDivisionError):
        train(config(tmp_path, llama, [flaky], 4))
    assert [path.name for path in tmp_path.glob("run/checkpoints/*")] == ["2"]
    fails_after = None
    resumed, whole = (train(config(folder, llama, [flaky], 4)).folder for folder in (tmp_path, tmp_path / "whole"))
    assert (resumed / "export/model.safetensors").read_bytes() == (whole / "export/model.safetensors").read_bytes()


@pytest.mark.heavy
def test_the_config_of_a_run_with_python_rewards_is_a_config(tmp_path, llama, monkeypatch, capsys):
    (tmp_path / "my_rewards.py").write_text(
        "def short(completions):\n    return [-len(text) for text in completions]\n"
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(ImportError, match="can't import my_rewards:long"):
        train(config(tmp_path, llama, ["my_rewards:long"]))
    stored = str(train(config(tmp_path, llama, [sys.modules.pop("my_rewards").short])).folder / "config.json")
    assert main(["validate", stored]) == 0 and main(["train", stored]) == 1  # Its module was no longer imported.
    assert "<short> was passed from Python" in capsys.readouterr().err
    assert main(["train", stored, "trainer.reward_funcs=['my_rewards:short']", "trainer.max_training_steps=2"]) == 0
    assert "resuming from step 1" in capsys.readouterr().err
