"""How many steps a run takes."""

import json
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from easydel.trainers.data import load_tokenizer, prepare_data, run_length
from easydel.trainers.data.batching.packing import share_out
from easydel.trainers.data.length import count_steps
from tests.trainers.data.bench import chat

CHATS = [{"messages": chat(f"Question {n}?", "An answer.")} for n in range(48)]
PACKED = {"mixture": {"pack_tokens": True}, "max_length": 1024, "max_training_steps": None}


def length(bench, rows, **settings):
    config = bench.config(rows, **settings)
    return run_length(config, prepare_data(config, load_tokenizer(config.model), "tokens", {}))


def test_a_handful_of_packed_steps_is_a_warning(bench, caplog):
    assert length(bench, CHATS, **PACKED) == (1, "steps: 1, of 8 packed rows each; an epoch has 1")
    (warning,) = bench.warnings(caplog)
    assert "only 1 step," in warning
    assert "mixture.pack_tokens: false gives 6" in warning


@pytest.mark.parametrize(
    ("change", "steps"), [({"num_train_epochs": 50}, 50), ({"max_training_steps": 3}, 3), ({"mixture": {}}, 6)]
)
def test_a_length_that_packing_did_not_spoil_is_no_warning(bench, caplog, change, steps):
    assert length(bench, CHATS, **PACKED | change).steps == steps
    assert not bench.warnings(caplog)


def test_the_count_is_that_of_the_batches(bench):
    rows = [{"input_ids": [1] * n} for n in np.random.default_rng(0).integers(2, 64, 50).tolist()]
    options = PACKED | {"max_length": 64, "shuffle_train_dataset": True, "total_batch_size": 1}
    split = bench.prepare(rows, **options).train
    assert length(bench, rows, **options, num_train_epochs=40).steps == sum(len(split.batches(n, 1)) for n in range(40))


@pytest.mark.parametrize("rules", [1, 2])
def test_a_billion_epochs_are_not_planned(bench, rules):
    def steps(epoch):
        assert epoch < 32
        return 3 + epoch % 2

    for limit, total in ((None, 3_500_000_000), (10**9, 10**9)):
        trainer = bench.config(CHATS, num_train_epochs=1e9, max_training_steps=limit).trainer
        assert count_steps(trainer, steps, rules) == total


def test_a_schedule_may_be_longer_than_an_int32(bench):
    import jax

    from easydel.trainers.step.schedules import build_schedule

    trainer = bench.config(CHATS, scheduler="linear", learning_rate=1.0, warmup_ratio=0.5).trainer
    assert jax.jit(build_schedule(trainer, 10**10))(np.int32(10**9)) == pytest.approx(0.2)
    trainer = bench.config(CHATS, scheduler="linear", learning_rate=1.0).trainer
    assert jax.jit(build_schedule(trainer, 10**10))(np.int32(10**9)) == pytest.approx(0.9)


@settings(max_examples=100, deadline=None, database=None)
@given(
    st.integers(0, 300),
    st.lists(st.tuples(st.sampled_from([0.01, 0.3, 1.0, 2.0, 7.0]), st.integers(0, 200)), min_size=1, max_size=4),
)
def test_a_stream_s_rows_are_shared_out_as_if_one_by_one(rows, sources):
    weights, taken = zip(*sources, strict=True)
    quotas = Counter()
    for _ in range(rows):
        quotas[min(range(len(sources)), key=lambda s: (taken[s] + quotas[s] + 0.5) / weights[s])] += 1
    assert share_out(rows, weights, taken) == list(quotas.items())


@pytest.mark.heavy
def test_a_huge_batch_and_endless_epochs_are_planned_within_a_cap(bench):
    informs = [{"data_files": bench.write("a.jsonl", CHATS), "weight": weight} for weight in (1, 2)]
    script = f"""
import resource
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
from easydel.infra.elarge_model import load_settings
from easydel.trainers.data import load_tokenizer, prepare_data, run_length
for mixture in ({{}}, {{"pack_tokens": False}}, {{"streaming": True}}):
    limit = {{"max_training_steps": 5}} if "streaming" in mixture else {{"num_train_epochs": 1e9}}
    config = load_settings({{
        "model": {{"name_or_path": "model"}},
        "mixture": {{"informs": {json.dumps(informs)}, **mixture}},
        "trainer": {{"total_batch_size": 1e7, **limit}},
    }})
    print(run_length(config, prepare_data(config, load_tokenizer(config.model), "tokens", {{}})).steps)
from easydel.trainers.data.batching.packing import share_out
print(share_out(64 * 10**7, [1.0, 3.0], [0, 0]))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert output.splitlines() == ["1000000000", "1000000000", "5", "[(1, 480000000), (0, 160000000)]"]
