"""LoRA runs on a base that never learned its chat tokens, or that an adapter resized."""

import json
import shutil
import subprocess

import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from easydel.infra.elarge_model import load_settings
from easydel.infra.elarge_model.cli import main
from easydel.modules import load_model
from easydel.trainers import export, train
from easydel.trainers.preparation import prepare
from easydel.trainers.step.models import load_trained_model
from easydel.trainers.step.untrained_tokens import warn_of_untrained_tokens
from tests.models.adapters import write_adapter
from tests.trainers import tiny
from tests.trainers.data.tokenizers import BOS, IM_END, IM_START, PAD, VOCAB_SIZE, write_tokenizer
from tests.trainers.scale import runs

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
CHAT_TOKENS, UNSEEN = ["<|im_start|>", "<|im_end|>"], [*range(200, 256), PAD, BOS]
BOTH, END = json.dumps(CHAT_TOKENS), json.dumps(CHAT_TOKENS[1:])


def edited(llama, folder, tensor, ids, factor=1.0, noise=0.0, tied=False):
    """A copy in which the rows `ids` are a multiple of the first of them. `noise` is relative to a row's length."""
    weights = load_file(shutil.copytree(llama, folder) / "model.safetensors")
    table = weights[tensor]
    table[ids] = factor * table[ids[0]] + noise * table[: len(ids)]
    if tied:
        del weights[HEAD]
        (folder / "config.json").write_text(json.dumps(tiny.LLAMA | {"tie_word_embeddings": True}))
    save_file(weights, folder / "model.safetensors")
    return folder


LIKE_UNSEEN = {"ids": [*UNSEEN, IM_START, IM_END]}
PROMPTS = {"trainer_type": "grpo", "reward_funcs": [{"type": "regex", "pattern": "1"}], "max_completion_length": 8}


@pytest.mark.parametrize(
    ("edit", "sections", "named"),
    [
        ({"tensor": EMBEDDING, "tied": True, "noise": 0.02} | LIKE_UNSEEN, {}, BOTH),
        ({"tensor": EMBEDDING, "tied": True, "noise": 0.15} | LIKE_UNSEEN, {}, None),  # as in an instruct model
        ({"tensor": EMBEDDING, "ids": [IM_END], "factor": 0}, {}, END),
        ({"tensor": EMBEDDING, "noise": 0.02} | LIKE_UNSEEN, {}, None),  # enough for a token that is only read
        ({"tensor": HEAD, "ids": [*UNSEEN, IM_START]}, {}, None),  # never a target
        ({"tensor": EMBEDDING, "ids": UNSEEN, "factor": 0}, {}, None),  # never used, but to pad
        ({"tensor": HEAD} | LIKE_UNSEEN, {"mixture": {"streaming": True}}, END),
        ({"tensor": HEAD} | LIKE_UNSEEN, {"trainer": PROMPTS}, END),
        ({"tensor": HEAD} | LIKE_UNSEEN, {"trainer": {"lora": None}}, None),
        ({"tensor": HEAD} | LIKE_UNSEEN, {"trainer": {"lora": {"target_modules": ["q_proj", "lm_head"]}}}, None),
        ({"tensor": EMBEDDING} | LIKE_UNSEEN, {"trainer": {"lora": {"trainable_tokens": [IM_START]}}}, END),
        ({"tensor": EMBEDDING} | LIKE_UNSEEN, {"trainer": {"lora": {"trainable_tokens": CHAT_TOKENS}}}, None),
        pytest.param(
            {"tensor": HEAD} | LIKE_UNSEEN,
            {"quantization": {"model": "nf4"}, "loader": {"param_dtype": "bf16"}},
            END,
            marks=pytest.mark.heavy,
        ),
    ],
)
def test_the_warning_names_the_tokens_that_the_run_cannot_learn(edit, sections, named, llama, tmp_path, caplog):
    sections = sections | {"trainer": {"lora": {"rank": 4}} | sections.get("trainer", {})}
    job = prepare(load_settings(tiny.config(tmp_path, edited(llama, tmp_path / "base", **edit), **sections)))
    warn_of_untrained_tokens(job, load_trained_model(job.resolved))
    assert f"trainer.lora.trainable_tokens: {named}" in caplog.text if named else "trainable_tokens" not in caplog.text


def test_a_text_must_be_one_token(llama, tmp_path):
    config = tiny.config(tmp_path, llama, trainer={"lora": {"trainable_tokens": ["a", "<|im_ned|>"]}})
    with pytest.raises(ValueError, match=r"trainable_tokens: '<\|im_ned\|>' is not one token"):
        prepare(load_settings(config))


def grown(base):
    """Its embedding and head with two more tokens."""
    weights, new = load_file(base / "model.safetensors"), np.random.default_rng(0).normal(0, 0.02, (2, 32)).astype("f")
    return {name: np.concatenate([weights.get(name, weights[EMBEDDING]), new]) for name in (EMBEDDING, HEAD)}


def same_files(first, second):
    for name in "model.safetensors", "adapter/adapter_model.safetensors":
        np.testing.assert_equal(*(load_file(next(folder.glob(f"**/{name}"))) for folder in (first, second)))


@pytest.mark.heavy
def test_with_trainable_tokens_the_model_learns_to_stop(llama, tmp_path, capsys):
    base = edited(llama, tmp_path / "base", EMBEDDING, tied=True, **LIKE_UNSEEN)
    trainer = {"lora": {"trainable_tokens": CHAT_TOKENS}, "learning_rate": 3e-2, "max_training_steps": 30}
    config = tiny.config(tmp_path, base, [tiny.chat(f"{n}", "ok") for n in range(24)], trainer=trainer)
    config["trainer"]["save_steps"] = 25
    run = train(config).folder
    ids = [IM_START, *b"user\n7", IM_END, 10, IM_START, *b"assistant\nok"]
    # While the rows are equal, no hidden state gives one of the 60 more than a 60th.
    assert jax.nn.softmax(load_model(run / "export")(np.array([ids])).logits[0, -1])[IM_END] > 0.5

    exported = export(run, tmp_path / "exported")
    same_files(exported, run)
    for name in "checkpoints/30", "export", "adapter":
        shutil.rmtree(run / name)
    same_files(exported, train(config).folder)

    (tmp_path / "config.json").write_text(json.dumps(config))
    capsys.readouterr()
    assert main(["plan", str(tmp_path / "config.json"), "--json"]) == 0
    factors = 2 * 8 * (2 * (32 + 32) + 2 * (32 + 16) + 3 * (32 + 64))
    assert json.loads(capsys.readouterr().out)["trained_parameters"] == factors + 2 * 32


@pytest.mark.parametrize(
    "whole", [pytest.param(True, marks=pytest.mark.slow), pytest.param(False, marks=pytest.mark.heavy)]
)
def test_an_adapter_on_a_resized_base_is_trained_further(whole, llama, tmp_path, caplog):
    base = edited(llama, tmp_path / "base", EMBEDDING, [0], tied=not whole)
    tables = grown(base)
    adapter = write_adapter(tmp_path / "theirs", tables, modules_to_save=["embed_tokens", "lm_head"] * whole)
    write_tokenizer(adapter, extra_tokens=["<a>", "<b>"])
    config = tiny.config(tmp_path, base, [tiny.chat(f"<a>{n}", "<b>") for n in range(8)])
    config["model"]["adapter"] = str(adapter)
    prepare(load_settings(config))
    assert "has 2 more tokens than its base model" in caplog.text

    config["model"]["tokenizer"] = str(adapter)
    run = train(config).folder
    assert json.loads((run / "export/config.json").read_text())["vocab_size"] == VOCAB_SIZE + 2
    moved = abs(load_file(run / "export/model.safetensors")[EMBEDDING] - tables[EMBEDDING])[VOCAB_SIZE:]
    assert moved.max(1).min() > 1e-3 if whole else not moved.any()
    same_files(export(run, tmp_path / "exported"), run)
    ids = np.array([[VOCAB_SIZE, 5, VOCAB_SIZE + 1]])
    merged, adapted = load_model(run / "export"), load_model(base, adapter=run / "adapter")
    np.testing.assert_allclose(merged(ids).logits, adapted(ids).logits, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("resized", [False, True])
def test_two_processes_on_a_mesh_warn_and_train_as_one_device_does(resized, llama, tmp_path):
    base = edited(llama, tmp_path / "base", EMBEDDING, tied=resized, **LIKE_UNSEEN)
    adapter = write_adapter(tmp_path / "theirs", grown(base), modules_to_save=["lm_head"])
    lora = {"trainable_tokens": [IM_START, "1", 10]}

    def configured(name, sharding=None):
        path = runs.write_config(tmp_path / name, base, sharding=sharding, lora=None if resized else lora)
        return [path, "trainer.max_training_steps=2", *[f"model.adapter={adapter}"] * resized]

    command = [*runs.EASYDEL, "train", *configured("mesh", runs.mesh(fsdp=2, tp=2)), "--nproc-per-node", "2"]
    child = subprocess.run(command, env=runs.environment(2), capture_output=True, text=True, timeout=900)
    assert child.returncode == 0, child.stdout + child.stderr
    assert f"trainable_tokens: {BOTH if resized else END}" in child.stdout + child.stderr
    assert main(["train", *configured("alone")]) == 0
    runs.assert_same_run(tmp_path / "mesh/run", tmp_path / "alone/run")
    mesh, alone = (load_file(tmp_path / name / "run/adapter/adapter_model.safetensors") for name in ("mesh", "alone"))
    jax.tree.map(lambda ours, expected: np.testing.assert_allclose(ours, expected, atol=1e-4), mesh, alone)
