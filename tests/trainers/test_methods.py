"""Each method learns a small seeded task, judged on rows that it never trained on."""

import contextlib
import json
import random
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from easydel.infra.elarge_model import load_settings
from easydel.infra.elarge_model.cli import main
from easydel.infra.factory import TaskType
from easydel.modules import load_model
from easydel.trainers import train
from easydel.trainers.methods import find_method
from easydel.trainers.methods.rl.batches import FOR_EACH_SAMPLE
from easydel.trainers.run.fingerprint import check_same_run, trainer_keys
from tests.trainers import tiny
from tests.trainers.data.tokenizers import IM_END, IM_START

ROOT = Path(__file__).parents[2]


def words(draw, letters, length=4):
    return "".join(draw.choices(letters, k=length))


def pairs(count=192):
    """The chosen reply is in the first half of the alphabet, and the rejected one in the second."""
    draw = random.Random(0)
    return [
        {
            "prompt": words(draw, "0123456789"),
            "chosen": words(draw, "abcdefghijklm", 2),
            "rejected": words(draw, "nopqrstuvwxyz", 2),
        }
        for _ in range(count)
    ]


def learn(folder, model, rows, key, held_out=64, sections=None, **trainer):
    """The held-out figure before and after training."""
    trainer = {"total_batch_size": 16, "max_length": 64, "max_training_steps": 30} | trainer
    result = train(
        tiny.config(folder, model, rows, mixture={"eval_fraction": held_out}, trainer=trainer, **sections or {})
    )
    before, after = tiny.metrics(result.folder, key)
    return before[key], after[key]


@pytest.mark.parametrize(
    "trainer",
    [
        pytest.param({"trainer_type": "dpo"}, marks=pytest.mark.slow),
        {"trainer_type": "dpo", "lora": {"rank": 4, "dropout": 0.1}, "learning_rate": 1e-2},
        pytest.param({"trainer_type": "dpo", "loss_type": "ipo"}, marks=pytest.mark.slow),
        pytest.param({"trainer_type": "dpo", "loss_type": "hinge"}, marks=pytest.mark.slow),
        {"trainer_type": "orpo", "beta": 1.0},
        pytest.param({"trainer_type": "kto"}, marks=pytest.mark.slow),
        {"trainer_type": "reward"},
    ],
    ids=["dpo", "dpo-lora", "ipo", "hinge", "orpo", "kto", "reward"],
)
def test_preferences_are_learned(tmp_path, llama, trainer):
    before, after = learn(tmp_path, llama, pairs(), "eval_accuracy", **trainer)
    assert before < 0.65  # no better than chance
    assert after >= 0.9


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dpo", "orpo", "kto", "reward", "distillation"])
def test_each_method_resumes_exactly_with_accumulation(tmp_path, llama, method):
    taught = method == "distillation"
    teacher = {"teacher_model": {"name_or_path": str(tiny.write_model(tmp_path / "teacher", seed=1))}} if taught else {}

    def run(folder, steps):
        trainer = {"trainer_type": method, "max_training_steps": steps, "gradient_accumulation_steps": 2}
        rows = None if taught else pairs(10)
        return train(tiny.config(tmp_path / folder, llama, rows, trainer=trainer, **teacher)).folder

    run("halves", 2)
    whole, halves = run("whole", 4), run("halves", 4)
    assert tiny.losses(halves) == tiny.losses(whole)
    assert (halves / "export/model.safetensors").read_bytes() == (whole / "export/model.safetensors").read_bytes()


@pytest.mark.slow
def test_a_decoder_learns_to_classify(tmp_path, llama):
    rows = [{"text": pair[side], "label": side} for pair in pairs() for side in ("chosen", "rejected")]
    before, after = learn(
        tmp_path, llama, rows, "eval_accuracy", sections={"model": {"task": "sequence-classification"}}
    )
    assert before < 0.8 < 0.95 < after


def test_base_training_learns_plain_text(tmp_path, llama):
    rows = [{"text": "abcdefgh"[n % 8 :] + "abcdefgh" * (2 + n % 3)} for n in range(64)]
    before, after = learn(tmp_path, llama, rows, "eval_loss", 8, trainer_type="base", learning_rate=1e-2)
    assert before > 5
    assert after < 1


@pytest.mark.heavy
def test_distillation_halves_the_distance_from_the_teacher(tmp_path, llama):
    teacher = tiny.write_model(tmp_path / "teacher", seed=1, initializer_range=0.1, hidden_size=48)
    draw = random.Random(0)
    rows = [{"text": words(draw, "abcdefgh", 20)} for _ in range(192)]
    sections = {"teacher_model": {"name_or_path": str(teacher)}}
    trainer = {"trainer_type": "distillation", "alpha": 1.0, "learning_rate": 1e-2, "max_training_steps": 60}
    before, after = learn(tmp_path, llama, rows, "eval_kl", sections=sections, **trainer)
    assert after < before / 2


GRPO = {"trainer_type": "grpo", "max_prompt_length": 32, "max_completion_length": 2, "num_return_sequences": 8}
PROMPTS = [{"prompt": str(n), "answer": "a"} for n in range(100, 164)]


@pytest.mark.heavy
def test_grpo_raises_the_reward(tmp_path, llama):
    trainer = GRPO | {"total_batch_size": 8, "learning_rate": 2e-2, "beta": 0.01, "max_training_steps": 40}
    regex = {"type": "regex", "pattern": "^[a-z]"}
    before, after = learn(tmp_path, llama, PROMPTS, "eval_reward", 12, reward_funcs=[regex], **trainer)
    assert before < 0.3
    assert after > 0.8


@pytest.mark.slow
def test_grpo_adds_python_and_model_rewards_and_resumes_exactly(tmp_path, llama):
    classifier = tiny.write_model(tmp_path / "scorer", architectures=["LlamaForSequenceClassification"], num_labels=1)
    seen = []

    def length(prompts, completions, answer):
        seen.extend(zip(prompts, completions, answer, strict=True))
        return [len(text) for text in completions]

    def run(folder, steps):
        trainer = GRPO | {"reward_funcs": [length], "max_training_steps": steps, "total_batch_size": 2}
        sections = {"trainer": trainer, "reward_model": {"name_or_path": str(classifier)}}
        return train(tiny.config(tmp_path / folder, llama, PROMPTS[:5], **sections)).folder

    whole = run("whole", 4)
    # Five prompts in batches of two, then the next epoch's first batch. Padding rows reach no reward function.
    assert len(seen) == 7 * 8
    assert {answer for *_, answer in seen} == {"a"}
    scorer, expected = load_model(classifier), []
    for prompt, completion, _ in seen[:16]:
        ids = [258, *f"user\n{prompt}".encode(), 259, 10, 258, *f"assistant\n{completion}".encode(), 259, 10]
        expected.append(len(completion) + float(scorer(np.array([ids + [256] * (40 - len(ids))])).logits[0, 0]))
    assert tiny.metrics(whole)[0]["reward"] == pytest.approx(np.mean(expected), abs=1e-5)

    run("halves", 2)
    halves = run("halves", 4)
    assert tiny.losses(halves) == tiny.losses(whole)
    assert (halves / "export/model.safetensors").read_bytes() == (whole / "export/model.safetensors").read_bytes()


@pytest.mark.parametrize("name", ["sft", "dpo", "orpo", "kto", "grpo", "distillation"])
def test_no_method_holds_a_whole_batch_of_logits(llama, name):
    rows, length, vocabulary = 32, 256, 65536
    config = {"model": {"name_or_path": str(llama)}, "trainer": {"trainer_type": name}}
    if name == "grpo":
        config["trainer"] |= {"beta": 0.1, "reward_funcs": ["exact_match"]}
    if name == "distillation":
        config["teacher_model"] = config["model"]
    method = find_method(load_settings(config), TaskType.CAUSAL_LM)
    model = load_model(llama, abstract=True, vocab_size=vocabulary, num_hidden_layers=1)
    shape = (rows // 2, 2, length) if method.kind in ("pairs", "unpaired") else (rows, length)
    batch = dict.fromkeys(("input_ids", "segment_ids", "targets"), jax.ShapeDtypeStruct(shape, jnp.int32))
    if method.kind != "tokens":
        batch |= dict.fromkeys(("valid", "label", *FOR_EACH_SAMPLE), jax.ShapeDtypeStruct(shape[:1], "float32"))
    structure, weights, rest = nnx.split(model, nnx.Param, ...)

    def loss(weights, frozen, rest, batch):
        guidance = method.consult(nnx.merge(structure, frozen, rest, copy=True), batch)
        values = method.terms(nnx.merge(structure, weights, rest, copy=True), batch, guidance).values
        return sum(values[term][0] for term in method.weights)

    memory = jax.jit(jax.grad(loss)).lower(weights, weights, rest, batch).compile().memory_analysis()
    assert memory.temp_size_in_bytes < rows * length * vocabulary * 4 / 3


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Installs a package of one module, with these lines as its entry points."""

    def package(name, source, *entry_points):
        (tmp_path / f"{name}.py").write_text(source)
        (tmp_path / f"{name}-1.dist-info").mkdir()
        (tmp_path / f"{name}-1.dist-info/METADATA").write_text(f"Name: {name}\nVersion: 1\n")
        (tmp_path / f"{name}-1.dist-info/entry_points.txt").write_text("\n".join(entry_points))
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.delitem(sys.modules, name, raising=False)

    return package


def mean_logprob(model, prompt, reply):
    """Of a reply and its end token, from whole logits in float64."""
    ids = [*prompt, *reply]
    scores = np.asarray(model(np.array([ids + [0] * (32 - len(ids))])).logits[0], np.float64)
    return np.mean([scores[t - 1, ids[t]] - np.logaddexp.reduce(scores[t - 1]) for t in range(len(prompt), len(ids))])


def test_one_file_and_one_entry_point_add_a_method(tmp_path, llama, install, capsys):
    source = (ROOT / "examples/methods/simpo.py").read_text()
    install("simpo", source, "[easydel.method_settings]", "simpo = simpo:SimPOSettings")
    texts = [("2+2", "four", "no"), ("up?", "down", "seventeen")]
    rows = [
        {"chosen": tiny.chat(prompt, chosen)["messages"], "rejected": tiny.chat(prompt, rejected)["messages"]}
        for prompt, chosen, rejected in texts
    ]
    config = tiny.config(tmp_path, llama, rows, trainer={"trainer_type": "simpo", "gamma": 0.3})
    losses = tiny.losses(train(config).folder)

    model, expected = load_model(llama), []
    for question, *replies in texts:
        prompt = [IM_START, *f"user\n{question}".encode(), IM_END, 10, IM_START, *b"assistant\n"]
        chosen, rejected = (mean_logprob(model, prompt, [*reply.encode(), IM_END]) for reply in replies)
        expected.append(np.logaddexp(0, 0.3 - 2.0 * (chosen - rejected)))
    assert losses[0] == pytest.approx(np.mean(expected), abs=1e-5)
    assert losses[-1] < losses[0] / 2

    (path := tmp_path / "run.json").write_text(json.dumps(config))
    assert main(["data", str(path)]) == 0
    assert "rejected" in capsys.readouterr().out
    assert main(["train", str(path), "trainer.gamma=-1"]) == 1
    assert "trainer.gamma" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"trainer\.gamma was 0\.3 and is now 0\.4"):
        train(load_settings(config, ["trainer.gamma=0.4"]))


def test_the_manuals_method_trains_from_another_package(tmp_path, llama, install):
    manual = (ROOT / "docs/methods.md").read_text()
    install("focal", manual.rpartition("```python")[2].partition("```")[0], "[easydel.methods]", "focal = focal:Focal")
    losses = tiny.losses(train(tiny.config(tmp_path, llama, trainer={"trainer_type": "focal"})).folder)
    assert losses[-1] < losses[0] - 0.2


OWN_KEY = """
from typing import TypedDict

from easydel.trainers.methods import Method


class Keys(TypedDict, total=False):
    deterministic: bool


class Idle(Method):
    def terms(self, model, batch, guidance): ...
"""


def test_only_a_plug_ins_own_deterministic_key_must_stay_the_same_on_resume(install):
    install("idle", OWN_KEY, "[easydel.methods]", "idle = idle:Idle", "[easydel.method_settings]", "idle = idle:Keys")

    def kept(**trainer):
        return trainer_keys(load_settings({"model": {"name_or_path": "any"}, "trainer": trainer}))

    assert kept(deterministic=True) == {}
    assert kept(trainer_type="idle", deterministic=False) == {"trainer_type": "idle", "deterministic": False}
    assert kept(trainer_type="dpo") == {"trainer_type": "dpo"}  # Its usual beta is no part of a stored fingerprint.


def resume(then, now, settings=None):
    """From the `trainer` keys of two fingerprints."""
    saved, now = ({"trainer": keys, "record": {"commits": {}, "sources": []}} for keys in (then, now))
    saved["data"] = now["data"] = {"content": []}
    check_same_run("run", saved, now, settings or load_settings({"model": {"name_or_path": "any"}}), ())


@pytest.mark.parametrize(
    ("shared", "added", "refused"),
    [
        ({}, {"neftune_noise_alpha": 0, "warmup_ratio": 0, "frozen_parameters": []}, None),
        ({"trainer_type": "dpo"}, {"beta": 0.1, "use_weighting": False, "f_divergence_type": "reverse_kl"}, None),
        (GRPO | {"reward_funcs": ["exact_match"]}, {"top_k": 0, "top_p": 1, "loss_type": "dapo"}, None),
        ({"clip_grad": None}, {"clip_grad": 0}, None),
        ({"trainer_type": "gkd"}, {"max_new_tokens": 128}, None),
        ({"trainer_type": "gkd", "max_completion_length": 9}, {"max_new_tokens": 128}, "max_new_tokens"),
        ({"trainer_type": "seq_kd"}, {"top_k": 0}, "top_k"),
        ({}, {"neftune_noise_alpha": 5}, "neftune_noise_alpha"),
        ({}, {"clip_grad": None}, "clip_grad"),
    ],
)
def test_a_key_may_be_spelt_out_between_two_starts_if_it_changes_nothing(shared, added, refused):
    models = {key: {"name_or_path": "any"} for key in ("model", "teacher_model")}
    both = [load_settings(models | {"trainer": keys}) for keys in (shared, shared | added)]
    for then, now in both, both[::-1]:
        with pytest.raises(ValueError, match=f"trainer.{refused} was") if refused else contextlib.nullcontext():
            resume(trainer_keys(then), trainer_keys(now), now)


def test_a_plug_ins_run_resumes_though_its_value_is_the_default_of_a_newer_key():
    resume({"tools": []}, {})
    for then, now in (([], {"tools": ["a"]}), ([], {"tools": None}), (["a"], {})):
        with pytest.raises(ValueError, match=r"trainer\.tools was"):
            resume({"tools": then}, now)
