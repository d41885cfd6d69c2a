"""GRPO's generations, batches and records, and the stored curves of the methods that learn from rewards."""

import json

import numpy as np
import pytest

from easydel.infra.elarge_model import ConfigError, load_settings
from easydel.trainers import evaluate, train
from easydel.trainers.cli.data import main as show_data
from easydel.trainers.methods.grpo import GRPO as GRPOMethod
from easydel.trainers.methods.grpo import RLOO
from easydel.trainers.methods.rl.batches import Layout
from easydel.trainers.methods.rl.record import Completions, Warnings
from easydel.trainers.methods.rl.rewards import named_rewards
from easydel.trainers.methods.rl.samples import Sample
from easydel.trainers.plan import advice
from easydel.trainers.plan.estimate import Estimate
from easydel.trainers.preparation import prepare
from tests.trainers import rewarded, tiny

PROMPTS = [{"prompt": str(n)} for n in range(9)]
GRPO = {"trainer_type": "grpo", "reward_funcs": [rewarded.evenness], "max_completion_length": 4}


def trainer(**keys):
    return load_settings({"model": {"name_or_path": "any"}, "trainer": GRPO | keys}).trainer


@pytest.mark.heavy
@pytest.mark.parametrize("method", rewarded.CURVES)
def test_a_run_follows_its_stored_curve(tmp_path, method):
    history = train(rewarded.config(tmp_path, method)).history
    assert [line["loss"] for line in history] == pytest.approx(rewarded.CURVES[method], abs=1e-4)


def test_each_method_has_its_own_defaults_and_takes_other_spellings():
    gspo, rloo = trainer(trainer_type="gspo"), trainer(trainer_type="rloo")
    assert (gspo.loss_type, gspo.importance_sampling_level, gspo.beta) == ("grpo", "sequence", 0)
    assert (gspo.epsilon, gspo.epsilon_high, rloo.epsilon, rloo.beta) == (3e-4, 4e-4, 0.2, 0.05)
    spelt = trainer(num_generations=3, scale_rewards=False, loss_type="sigmoid")
    assert (spelt.num_return_sequences, spelt.scale_rewards, spelt.loss_type) == (3, "none", "dapo")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"steps_per_generation": 3, "gradient_accumulation_steps": 2}, "a multiple of trainer.gradient_acc"),
        ({"reward_weights": [1, 2]}, "has 2 weights and needs 1"),
        ({"loss_type": "dr-gpro"}, "dr_grpo"),
        ({"loss_type": "sapo", "delta": 2}, "applies to the clipped losses"),
        ({"trainer_type": "rloo", "loss_type": "ipo"}, "would change the loss"),
        ({"trainer_type": "rloo", "reward_clip_range": [1, 1]}, "a number and a larger one"),
        ({"tools": ["calculator"]}, "doesn't name a function"),
    ],
)
def test_what_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        trainer(**keys)


def test_a_key_that_the_loss_does_not_read_is_told(caplog):
    trainer(trainer_type="gspo", loss_type="sapo", sapo_temperature_pos=2)
    trainer(sapo_temperature_neg=1.05)
    assert "no effect" not in caplog.text
    trainer(loss_type="sapo", epsilon=0.1)
    trainer(sapo_temperature_pos=2)
    assert "trainer.epsilon: has no effect" in caplog.text and "temperature_pos: has no effect" in caplog.text


def test_no_reward_takes_the_name_of_another():
    def f(): ...

    def f_3(): ...

    assert [one.name for one in named_rewards(trainer(reward_funcs=[f, f_3, f]))] == ["f", "f_3", "f_3_3"]


def test_a_plans_advice_keeps_a_generations_prompts(monkeypatch):
    def estimate(settings, target=None):
        return Estimate({}, 0, 0, 0, 0, {"activations and buffers": 100 * settings.trainer.total_batch_size})

    monkeypatch.setattr(advice, "estimate", estimate)
    settings = load_settings({"model": {"name_or_path": "any"}, "trainer": GRPO | {"steps_per_generation": 2}})
    (change,) = advice.advise(settings, estimate(settings), 200)
    advised = load_settings(settings, change.overrides).trainer
    assert (advised.total_batch_size, advised.gradient_accumulation_steps, advised.steps_per_generation) == (2, 4, 8)


def test_data_counts_the_steps_of_every_iteration(tmp_path, llama, capsys):
    keys = GRPO | {"reward_funcs": ["exact_match"], "num_iterations": 3, "max_training_steps": None}
    (tmp_path / "run.json").write_text(json.dumps(tiny.config(tmp_path, llama, PROMPTS, trainer=keys)))
    show_data([str(tmp_path / "run.json")])
    assert "steps: 15, of 2 rows each; an epoch has 15" in capsys.readouterr().out


@pytest.mark.parametrize("streaming", [False, True])
def test_each_generation_comes_once_for_each_iteration(tmp_path, llama, streaming):
    def names(batches):
        return ["".join(row.get("prompt", "_") for row in batch["rows"]) for batch in batches]

    keys = GRPO | {"steps_per_generation": 3, "num_iterations": 2, "shuffle_train_dataset": False}
    config = tiny.config(tmp_path, llama, PROMPTS, trainer=keys, mixture={"streaming": streaming})
    split = prepare(load_settings(config)).data.train
    batches = list(split.batches(0, 2))
    assert names(batches) == ["01", "23", "45"] * 2 + ["67", "8_"] * 2
    assert [batch["place"].turn for batch in batches] == [*range(6), *range(4)]
    assert names(batches[7]["place"].generation) == ["67", "8_"]
    assert split.steps(0, 2) == (None if streaming else 10)
    reader = iter(split.batches(0, 2))
    for done in range(10) if streaming else ():
        (resumed := iter(split.batches(0, 2))).set_state(json.loads(json.dumps(reader.get_state())))
        assert names(resumed) == names(batches[done:])
        next(reader)


def test_a_batch_computes_a_prompt_once_and_shares_groups_out_evenly():
    def group(prompt, length, advantage=1):
        return [Sample([prompt] * 200, [n] * length, [True] * length, advantage=advantage) for n in range(2)]

    layout = Layout(2, 400, 0, 2, lambda one: bool(one.advantage))
    rows = layout.rows([group(1, 101), group(2, 91), group(3, 150, 0), group(4, 2)])
    (batch,) = layout.batches([rows])
    assert [one.prompt[0] for one in rows] == [1, 1, 3, 3, 2, 2, 4, 4]
    assert (batch["targets"] != -100).sum(-1).tolist() == [101, 101, 0, 0, 91, 91, 2, 2]
    assert (batch["distinct"] > 0).sum(-1).tolist() == [200 + 2 * 100 - 1, 400 + 2 * 90 + 2 - 1]
    assert batch["distinct"].shape == (2, 768) and batch["input_ids"].shape == (8, 400)


@pytest.mark.parametrize("method", ["gspo", "rloo"])
def test_rounding_clips_nothing_in_a_generations_first_update(method):
    def clipped(fresh):
        batch = dict.fromkeys(("valid", "advantages", "weights", "target_counts"), np.ones(1, np.float32))
        batch |= {"targets": np.ones((1, 1), int), "old": np.array([[-2.001]]), "fresh": np.array([fresh])}
        return made.losses(np.array([[-2.0]]), batch, None)["clip_ratio"][0]

    keys = {"trainer_type": method, "num_iterations": 2, "beta": 0, "epsilon_high": 4e-4}
    made = (RLOO if method == "rloo" else GRPOMethod)(trainer(**keys))
    assert (clipped(1), clipped(0)) == (0, 1)


def samples(*rewards, truncated=False):
    message = {"role": "assistant", "content": "é\n"}
    return [
        Sample([1], messages=[message], reward=reward, scores={"r": reward}, truncated=truncated) for reward in rewards
    ]


def test_each_warning_comes_once_and_only_when_it_is_due(caplog):
    warnings = Warnings(16)
    warnings.check([samples(0, 1), samples(1, 1, truncated=True)], 1)
    assert not caplog.messages
    for step in 2, 3:
        warnings.check([samples(0, 0, truncated=True), samples(1, 1, truncated=True)], step)
    length, signal = caplog.messages
    assert "step 2, 4 of 4 samples hit the limit of 16" in length and "no group has a signal" in signal


def test_a_resumed_run_drops_the_samples_of_lost_steps(tmp_path):
    def write(record, *moments):
        for moment in moments:
            record.write(path, *moment, [{"prompt": "q"}], [samples(np.nan)])
        return [(line["step"], line["held_out"]) for line in map(json.loads, path.read_text("utf-8").splitlines())]

    path = tmp_path / "completions.jsonl"
    write(Completions(), (0, True), (1, False), (1, True), (2, False), (3, False))
    assert write(Completions(), (2, False)) == [(0, True), (1, False), (1, True), (2, False)]
    path.write_bytes(path.read_bytes() + b'{"step": 3, "he')
    assert write(Completions(), (3, False))[-2:] == [(2, False), (3, False)]
    line = json.loads(path.read_text("utf-8").splitlines()[0])
    assert (line["completion"], line["reward"], line["rewards"]) == ("é\n", None, {"r": None})


@pytest.mark.slow
def test_a_stream_resumes_within_a_generation_after_an_evaluation_and_a_failure(tmp_path, llama):
    def flaky(completion_ids, trainer_state):
        return 1 / 0 if trainer_state.global_step == fails_after else rewarded.evenness(completion_ids)

    def config(name):
        keys = {"steps_per_generation": 4, "gradient_accumulation_steps": 2, "num_iterations": 2, "evaluation_steps": 3}
        held_out = tiny.write_rows(tmp_path / "held.jsonl", PROMPTS[:3])
        made = tiny.config(tmp_path / name, llama, PROMPTS, trainer=GRPO | keys | {"reward_funcs": [flaky]})
        made["mixture"] |= {"streaming": True, "informs": [made["mixture"]["informs"][0] | {"eval_files": held_out}]}
        return made

    for fails_after in 3, 4:  # In the evaluation within the first generation, then as the second begins.
        with pytest.raises(ZeroDivisionError):
            train(config("broken"))
        assert (tmp_path / f"broken/run/checkpoints/{fails_after}").is_dir()
    fails_after = None
    resumed, whole = (train(config(name)).folder for name in ("broken", "whole"))
    assert tiny.losses(resumed) == tiny.losses(whole) and len(tiny.losses(whole)) == 6
    record = (whole / "completions.jsonl").read_text("utf-8")
    assert evaluate(config("whole"))["eval_entropy"] > 5
    for name in "export/model.safetensors", "completions.jsonl":
        assert (resumed / name).read_bytes() == (whole / name).read_bytes()
    lines = [line for line in map(json.loads, record.split("\n")[:-1]) if not line["held_out"]]
    assert [line["step"] for line in lines] == [1] * 32 + [5] * 4
    assert tiny.metrics(whole)[0]["rewards/flaky/mean"] == pytest.approx(np.mean([one["reward"] for one in lines[:16]]))
