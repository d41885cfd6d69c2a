"""A step that can't fit ends in a message, and `easydel plan` answers for it."""

import json
import re
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from easydel.infra.elarge_model import load_settings
from easydel.infra.elarge_model.cli import main
from easydel.trainers import train
from easydel.trainers.plan import estimate, memory
from easydel.trainers.preparation import prepare
from tests.trainers import tiny
from tests.trainers.data.tokenizers import VOCAB_SIZE, write_tokenizer

GB = 10**9
GRPO = {"trainer_type": "grpo", "reward_funcs": ["exact_match"], "num_return_sequences": 4096}


def job(tmp_path, llama, mixture=(), **trainer):
    return prepare(load_settings(tiny.config(tmp_path, llama, trainer=trainer, mixture=dict(mixture))))


@pytest.fixture
def small_machine(monkeypatch):
    monkeypatch.setattr(memory, "_host_memory", lambda: 2 * GB)


@pytest.mark.parametrize(
    ("mixture", "trainer", "key"),
    [
        ({}, {"total_batch_size": 10**7}, "total_batch_size"),
        ({"streaming": True}, {"total_batch_size": 10**7}, "total_batch_size"),
        ({"eval_fraction": 2}, {"eval_batch_size": 10**7}, "eval_batch_size"),
        ({}, {"total_batch_size": 1024, "gradient_accumulation_steps": 16384}, "total_batch_size"),
        ({}, GRPO | {"total_batch_size": 64}, "total_batch_size"),
    ],
)
def test_what_certainly_cannot_fit_is_refused_with_no_compilation(
    tmp_path, llama, small_machine, monkeypatch, mixture, trainer, key
):
    monkeypatch.delattr(memory, "estimate")
    message = rf"at least [\d.]+ [GT]B of memory, and there is 2.0 GB. Lower trainer.{key} .*easydel plan"
    with pytest.raises(ValueError, match=message):
        memory.check_memory(job(tmp_path, llama, mixture, **trainer))


def test_rows_count_at_their_own_width(tmp_path, llama, small_machine, monkeypatch):
    monkeypatch.delattr(memory, "estimate")
    memory.check_memory(job(tmp_path, llama, total_batch_size=512, max_length=10**7))


def test_samples_may_be_far_shorter_than_their_limit(tmp_path, llama, small_machine, monkeypatch):
    monkeypatch.delattr(memory, "estimate")
    memory.check_memory(
        job(tmp_path, llama, **GRPO | {"num_return_sequences": 64, "max_completion_length": 2**15, "max_length": 2**16})
    )


def test_packed_pairs_count_what_they_share_once(tmp_path, llama, monkeypatch):
    def check(pack):
        rows = [{"prompt": "?" * 400, "chosen": "a", "rejected": "b"}] * 256
        trainer = {"trainer_type": "orpo", "total_batch_size": 256, "max_length": 512}
        config = tiny.config(tmp_path, llama, rows, trainer=trainer, mixture={"pack_tokens": pack})
        memory.check_memory(prepare(load_settings(config)))

    monkeypatch.setattr(memory, "_DOUBTFUL", 1)  # Nothing is compiled.
    monkeypatch.setattr(memory, "_host_memory", lambda: GB // 8)
    check(True)
    with pytest.raises(ValueError, match="at least"):  # 512 sequences of over 400 tokens, each with 6 x 128 bytes
        check(False)


@pytest.mark.parametrize(
    ("trainer", "message"),
    [
        ({}, "rows of 96: lower trainer.max_length"),
        (GRPO | {"max_prompt_length": 40, "max_completion_length": 25}, "rows of 65: lower trainer.max_prompt_length"),
    ],
)
def test_rows_beyond_learned_positions_are_refused_with_no_weights(tmp_path, trainer, message):
    sizes = {"model_type": "gpt2", "vocab_size": VOCAB_SIZE, "n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": 64}
    (write_tokenizer(tmp_path / "gpt2") / "config.json").write_text(json.dumps(sizes))
    with pytest.raises(ValueError, match=f"64 positions, too few for {message}"):
        train(tiny.config(tmp_path, tmp_path / "gpt2", trainer=trainer))


def test_a_model_too_large_to_load(tmp_path, llama, small_machine):
    sizes = {"extra_kwargs": {"hidden_size": 2**14}}
    settings = load_settings(tiny.config(tmp_path, llama) | {"model": {"name_or_path": str(llama), **sizes}})
    with pytest.raises(ValueError, match=r"at least 19\.\d GB"):  # 6 x 2**28 weights, with two moments, of 4 bytes
        memory.check_memory(prepare(settings))


@pytest.mark.heavy
def test_a_doubtful_step_is_compiled(tmp_path, llama, small_machine):
    with pytest.raises(ValueError, match=r"needs about [\d.]+ GB"):
        memory.check_memory(job(tmp_path, llama, total_batch_size=8192))
    memory.check_memory(job(tmp_path, llama, total_batch_size=2048))


@pytest.mark.parametrize("allocate", [lambda n: jnp.zeros(n, "int8").block_until_ready(), lambda n: np.ones(n, "int8")])
def test_an_allocation_that_fails(allocate):
    settings = load_settings({"model": {"name_or_path": "m"}})
    with (
        pytest.raises(ValueError, match=r"out of memory: it asked for 1125.9 TB more.*total_batch_size \(8\).*plan"),
        memory.explaining_memory(settings),
    ):
        allocate((2**25, 2**25))  # more than an address space


@pytest.mark.parametrize(
    "error", [ValueError("RESOURCE_EXHAUSTED: No space left on device"), jax.errors.JaxRuntimeError("INTERNAL: other")]
)
def test_other_errors_pass(error):
    with (
        pytest.raises(type(error)) as raised,
        memory.explaining_memory(load_settings({"model": {"name_or_path": "m"}})),
    ):
        raise error
    assert raised.value is error


@pytest.mark.heavy
def test_plan_answers_for_any_batch_under_a_cap(tmp_path, llama):
    sizes = {"total_batch_size": 10**7, "gradient_accumulation_steps": 16384, "max_length": 512}
    (tmp_path / "run.json").write_text(json.dumps(tiny.config(tmp_path, llama, trainer=sizes)))
    command = 'ulimit -v 8000000; exec "$0" -m easydel.infra.elarge_model plan "$1" --json'
    done = subprocess.run(
        ["bash", "-c", command, sys.executable, tmp_path / "run.json"], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    found = json.loads(done.stdout)
    assert found["tokens_per_step"] == 10**7 * 16384 * 512
    assert found["bytes_per_device"] > 3 * 4 * found["tokens_per_step"]  # ids, segments and targets alone


@pytest.mark.slow
def test_a_step_that_is_cut_down_gives_the_whole_ones_figures(tmp_path, llama, monkeypatch):
    trainer = {"total_batch_size": 4096, "gradient_accumulation_steps": 8}
    settings = load_settings(tiny.config(tmp_path, llama, trainer=trainer))
    whole = estimate.estimate(settings)
    monkeypatch.setattr(estimate, "_MOST_TOKENS", 1024 * 96)
    monkeypatch.setattr(estimate, "_MOST_MICRO_BATCHES", 2)
    scaled = estimate.estimate(settings)
    assert scaled.flops_per_step == whole.flops_per_step
    assert scaled.bytes_per_device == pytest.approx(whole.bytes_per_device, rel=0.05)


def test_plan_takes_a_limited_number_of_devices(tmp_path, llama, capsys):
    (tmp_path / "run.json").write_text(json.dumps(tiny.config(tmp_path, llama)))
    assert main(["plan", str(tmp_path / "run.json"), "--devices", "1000000"]) == 1
    assert re.search("at most 16,384 devices", capsys.readouterr().err)
