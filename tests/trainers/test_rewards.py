"""What GRPO's reward functions are given, and what becomes of what they return or raise."""

import asyncio
import functools
import json
import shutil
import sys

import numpy as np
import pytest

from easydel.core.hypergraph import runner
from easydel.infra.elarge_model.cli import main
from easydel.infra.elarge_model.schema import RewardSettings
from easydel.trainers import train
from easydel.trainers.methods.rl import advantages
from easydel.trainers.methods.rl.judging import score_groups
from easydel.trainers.methods.rl.rewards import Reward, exact_match, from_setting
from easydel.trainers.methods.rl.samples import Sample
from tests.trainers import tiny

ROWS = [{"prompt": str(n), "Gold Answer": f"gold {n}"} for n in range(8)]
PROMPT_TOKENS = len("<user\n0>\n<assistant\n")  # with one token for each of ChatML's marks


def config(folder, model, rewards, steps=1, **trainer):
    trainer |= {"trainer_type": "grpo", "max_completion_length": 4, "max_prompt_length": 28, "num_return_sequences": 8}
    return tiny.config(folder, model, ROWS, trainer=trainer | {"reward_funcs": rewards, "max_training_steps": steps})


def letters(completion_ids):
    return [sum(ids) % 5 for ids in completion_ids]


def scored(rewards, completions, prompts=None, **columns):
    """Each completion is a group of its own."""
    columns["prompt"] = prompts or [""] * len(completions)
    rows = [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
    samples = [Sample([0], messages=[{"role": "assistant", "content": text}]) for text in completions]
    named = [reward._replace(name=f"{reward.name}{index or ''}") for index, reward in enumerate(rewards)]
    score_groups(named, rows, [[one] for one in samples], 0)
    return samples


def total_reward(rewards, **columns):
    return np.array([one.reward for one in scored(rewards, **columns)])


def test_built_in_rewards():
    assert exact_match()(completions=[" 4\n", "4.", ""], answer=["4", "4", "4"]) == [1, 0, 0]
    last_number = exact_match(r"(\d+)")
    assert last_number(completions=["2 and 2 make 4", "4 or 5", "none"], answer=["so #### 4", 4, "4"]) == [1, 0, 0]
    weighted = from_setting(RewardSettings(type="regex", pattern="^y", weight=3.0))
    abstaining = Reward(lambda completions: [None, 0.5])
    assert total_reward([weighted, abstaining], completions=["yes", "nay"]).tolist() == [3, 0.5]
    with pytest.raises(ValueError, match="needs an `answer` column"):
        exact_match()(completions=["4"], answer=[None])


@pytest.mark.parametrize("result", [[1], None, 1.0, ["yes", "no"], [[1], [2, 3]], [1, np.inf], {"a": 1}], ids=repr)
def test_a_wrong_result_is_refused_by_the_functions_name(result):
    with pytest.raises(ValueError, match="judge must return 2 finite numbers"):
        total_reward([Reward(lambda: result, name="judge")], completions=["a", "b"])


def test_async_functions_run_at_the_same_time_and_beside_a_callers_own_loop():
    async def first(completions):
        await asyncio.wait_for(meeting.wait(), 10)
        return [1] * len(completions)

    async def second(completions):
        meeting.set()
        return [len(text) for text in completions]

    async def notebook():
        return total_reward([from_setting(first), from_setting(second)], completions=["a", "bc"])

    meeting = asyncio.Event()
    assert asyncio.run(notebook()).tolist() == [2, 3]


def test_a_function_may_log_figures_and_columns():
    def reward(completions, log_metric, log_extra):
        log_metric("parsed", 0.25)
        log_metric("parsed", 0.75)
        log_extra("upper", [text.upper() for text in completions])
        return [0, 0]

    samples = scored([from_setting(reward)], ["a", "b"])
    assert [(one.logged, one.extra) for one in samples] == [({"parsed": 0.5}, {"upper": text}) for text in "AB"]


@pytest.mark.parametrize("name", ["loss", "step", "entropy", "rewards/a/mean"])
def test_a_function_may_not_log_over_the_runs_own_figures(name):
    with pytest.raises(ValueError, match=f"can't log {name}"):
        scored([from_setting(lambda log_metric: log_metric(name, 1))], ["a"])


def test_an_async_function_that_exits_fails_the_step_and_spares_the_loop():
    async def judge(completions):
        return [1] if completions[0] else sys.exit(3)

    with pytest.raises(RuntimeError, match=r"sys\.exit\(3\)"):
        scored([from_setting(judge)], [""])
    assert total_reward([from_setting(judge)], completions=["a"]).tolist() == [1]


def test_equal_rewards_give_no_advantage_however_their_mean_rounds():
    scores = np.array([[0.1] * 7, [1e6 + 0.1] * 7])
    assert not advantages.relative(scores).any() and not advantages.leave_one_out(scores, normalize=True).any()
    assert np.sign(advantages.relative(np.array([[0.2, 0.1 + 0.2, 0.4]]))).tolist() == [[-1, 0, 1]]


def test_an_unscored_sample_has_no_advantage_and_moves_no_other():
    rewards = [
        from_setting(lambda completions: [-1, -2, None, -3, None, None, None, 5]),
        from_setting(lambda: [None] * 8),
    ]
    scores = total_reward(rewards, completions=list("abcdefgh")).reshape(2, 4)
    np.testing.assert_allclose(advantages.relative(scores), np.array([[1, 0, 0, -1], [0, 0, 0, 0]]) / 1.0001)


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
