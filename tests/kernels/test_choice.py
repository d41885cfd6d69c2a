"""A kernel earns its place on the user's device. Here the CPU acts as a TPU, by interpreting the Pallas kernels."""

import json
import logging
import os
import socket
import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from easydel import kernels
from easydel.kernels import __main__ as doctor
from easydel.kernels import _choice, _trial
from easydel.kernels._arrays import UNLIMITED
from easydel.kernels._attention import pallas
from easydel.kernels._attention.problem import Options
from easydel.kernels._attention.trial import AttentionTrial
from easydel.kernels._grouped_matmul import megablox, tiled
from easydel.kernels._grouped_matmul.trial import GroupedTrial
from easydel.kernels._loss import pallas as pallas_loss
from easydel.kernels._paged_attention import back_ends as paged
from easydel.kernels._paged_attention import pallas as pallas_paged
from easydel.kernels._rms_norm.trial import NormTrial
from tests.kernels import oracle
from tests.kernels.cases import GROUPED, LOSS, PACKED, attention_case
from tests.kernels.compare import assert_exact
from tests.kernels.paged import Call, assert_matches

CASE = attention_case(1, 150, 150, 2, 1, segment_ids=PACKED[:1], window=np.int32(40))  # Splash is a reserve.
attention = partial(kernels.attention, interpret=True)


def this_cpu_as(kind):
    return kernels.compiling_for(kernels.Device("tpu", kind, local=jax.local_devices()[0]))


def start_again():
    """As a new process would find things."""
    _choice._choices.clear()
    _choice.announce.cache_clear()


@pytest.fixture
def times(monkeypatch, tmp_path, caplog):
    """What each kernel is said to take. `times["asked"]` lists those that were timed."""
    given = {
        "pallas": 1.0,
        "megablox": 1.0,
        "blockwise": 2.0,
        "jax": 2.0,
        "ragged_dot": 2.0,
        "splash": 3.0,
        "asked": [],
    }
    monkeypatch.setattr(_trial, "seconds", lambda trial, name: given["asked"].append(name) or given[name])
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    caplog.set_level(logging.INFO, "easydel.kernels")
    start_again()
    with this_cpu_as("a TPU"):
        yield given
    start_again()


def chosen(**options):
    """Under `jit`, as a model's step is."""
    program, traced = CASE.program(partial(attention, **options))
    text = program.lower(*CASE.draw(), traced).as_text(debug_info=True)
    (name,) = (name for name in ("pallas", "splash", "blockwise") if f"kernel.attention.{name}" in text)
    return name


def spoil(monkeypatch, module, function, change):
    right = getattr(module, function)
    monkeypatch.setattr(module, function, lambda *arguments: change(right(*arguments)))


def refuse(_):
    raise RuntimeError("out of shared memory")


FAULTS = {
    "its result is off": ("forward", lambda result: (result[0] * 1.05, result[1])),
    "its gradient of k is off": ("backward", lambda d: d._replace(k=d.k.at[:, 100].set(0))),
    "its gradient of q is off by inf": ("backward", lambda d: d._replace(q=d.q.at[0, -1, 0, 0].set(jnp.nan))),
    "it failed with RuntimeError: out of shared memory": ("forward", refuse),
}


@pytest.mark.parametrize("reason", FAULTS)
def test_a_wrong_kernel_loses_its_place_however_fast(times, monkeypatch, caplog, reason):
    spoil(monkeypatch, pallas, *FAULTS[reason])
    assert chosen() == "blockwise"
    assert f"The pallas kernel for attention can't be used on a TPU: {reason}" in caplog.text


@pytest.mark.parametrize(
    ("module", "function", "operation", "case"),
    [
        (megablox, "by_group", "grouped_matmul", GROUPED["uneven"]),
        (pallas_loss, "backward", "token_logprobs", LOSS["one_token"]),
    ],
)
def test_the_other_operations_are_checked_too(times, monkeypatch, caplog, module, function, operation, case):
    spoil(monkeypatch, module, function, partial(jax.tree.map, lambda x: 1.1 * x))
    call = partial(getattr(kernels, operation), interpret=True, precision="default")
    assert_exact(case, call, getattr(oracle, operation))
    assert "can't be used on a TPU: its gradient" in caplog.text


@pytest.mark.heavy
@pytest.mark.parametrize("shift", [0.0, 0.5], ids=["right", "wrong normalizer"])
def test_paged_attention_is_checked_without_gradients(times, monkeypatch, caplog, shift):
    spoil(monkeypatch, pallas_paged, "attend", lambda result: result._replace(lse=result.lse + shift))
    monkeypatch.setattr(paged, "attend", paged.attend.__wrapped__)  # No trace of the spoilt kernel is kept.
    assert_matches(Call([200, 3], [1, 1], page_size=128, sinks=True), interpret=True)
    assert f"paged_attention: {'blockwise' if shift else 'pallas'} kernel" in caplog.text
    assert ("its result is off" in caplog.text) == bool(shift)


def test_an_explicit_choice_is_checked_and_never_falls_back(times, monkeypatch):
    spoil(monkeypatch, pallas, *FAULTS["its result is off"])
    with pytest.raises(ValueError, match=r"pallas kernel for attention can't be used on a TPU: its result is off"):
        chosen(platform="pallas")


def test_the_fastest_wins_and_is_remembered_for_its_device(times, monkeypatch):
    times["blockwise"] = 0.5
    assert chosen() == chosen() == "blockwise" and times["asked"] == ["pallas", "blockwise"]
    start_again()
    times["blockwise"] = 0.99  # Too near to count
    with monkeypatch.context() as patched:
        patched.setattr(_trial, "check", refuse)
        assert chosen() == "blockwise" and len(times["asked"]) == 2
    with this_cpu_as("another TPU"):
        assert chosen() == "pallas"


def test_with_no_room_to_time_them_the_order_of_preference_decides_for_now(times):
    times["pallas"] = "it failed with JaxRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4GiB"
    assert chosen() == "pallas"
    start_again()
    times["pallas"] = "it failed with JaxRuntimeError: RESOURCE_EXHAUSTED: Ran out of memory in memory space vmem"
    assert chosen() == "blockwise"


def test_a_deterministic_run_times_nothing(times, monkeypatch):
    jax.devices()
    monkeypatch.setenv("XLA_FLAGS", "--xla_gpu_deterministic_ops=true")
    times["blockwise"] = 0.5
    assert chosen() == "pallas" and not times["asked"]


def test_the_first_launch_is_not_what_is_timed(monkeypatch):
    """On a clock that this test moves: 5 s for the first launch, and 0.5 s for each later one."""
    now = [0.0]
    monkeypatch.setattr(_trial, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(jax, "block_until_ready", lambda _: now.__setitem__(0, now[0] + (0.5 if now[0] else 5)))
    assert _trial.seconds(NormTrial(8, 8, jnp.float32), "jax") == 0.5


def test_a_masked_kernel_is_the_reserve_for_a_faulty_one(times, monkeypatch):
    monkeypatch.setattr(_trial, "check", lambda trial, name: "it is wrong" if name == "pallas" else None)
    times["splash"] = 1.0
    assert chosen() == "splash"


def test_the_check_sees_a_decoding_query_and_whole_spare_tiles(times, monkeypatch):
    spoil(monkeypatch, pallas, "forward", lambda result: (0 * result[0], result[1]))
    options = Options(1.0, None, None, "tpu", True, (-UNLIMITED, UNLIMITED))
    decoding = AttentionTrial((1, 2, 1, 512), 1, (8, 8), jnp.float32, None, options, offset=None)
    assert "its result is off" in _trial.check(decoding, "pallas")
    small = GroupedTrial(32_768, (16, 64, 64), jnp.float32, None).small()
    assert small.rows - small.inputs()[1]["sizes"].sum() > 512


def test_a_resumed_run_keeps_its_kernels_when_another_has_become_faster(times, monkeypatch, tmp_path):
    record = tmp_path / "kernels.json"
    with kernels.recording_choices(record):
        assert chosen() == "pallas"
    assert list(json.loads(record.read_text()).values()) == ["pallas"]
    start_again()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    times["blockwise"] = 0.5
    assert chosen() == "blockwise"
    with kernels.recording_choices(record):
        assert chosen() == "pallas"
    record.write_text("[")
    with pytest.raises(ValueError, match="is not a record of kernels"), kernels.recording_choices(record):
        pass


def test_a_target_takes_the_order_of_preference_and_runs_nothing(times, monkeypatch):
    monkeypatch.setattr(_trial, "check", refuse)
    times["blockwise"] = 0.5
    with kernels.compiling_for(kernels.Device("tpu")):
        assert chosen() == "pallas"


def test_doctor_checks_and_times_each_kernel(monkeypatch, capsys):
    spoil(monkeypatch, tiled, "by_row", lambda out: out.at[0].set(0))
    monkeypatch.setattr(doctor, "trials", lambda device, all=doctor.trials: list(all(device))[-3::2])
    assert doctor.main() == 1
    _, _, experts, _, norm = capsys.readouterr().out.splitlines()
    assert "tiled" in experts and "BROKEN" in experts
    assert norm.split()[:2] == ["jax", "ok"] and float(norm.split()[2]) > 0


def test_all_processes_take_the_first_ones_choice(tmp_path, unused_port):
    def start(rank):
        command = [sys.executable, "-m", "tests.kernels.test_choice", str(rank), str(unused_port)]
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / str(rank)), "JAX_PLATFORMS": "cpu"}
        return subprocess.Popen(
            command, cwd=Path(__file__).parents[2], env=environment, stdout=subprocess.PIPE, text=True
        )

    workers = [start(0), start(1)]
    try:
        assert [worker.communicate(timeout=200)[0].split()[-1] for worker in workers] == ["blockwise"] * 2
    finally:
        for worker in workers:
            worker.kill()


@pytest.fixture
def unused_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


if __name__ == "__main__":
    rank, address = int(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}"
    from easydel.core.hypergraph.launch import cluster

    cluster.keep_gloo_on_loopback()
    options = {"cluster_detection_method": "deactivate", "coordinator_bind_address": address}
    jax.distributed.initialize(address, 2, rank, **options)
    _trial.check = lambda trial, name: None
    _trial.seconds = lambda trial, name: 1.0 if name == ["blockwise", "pallas"][rank] else 2.0
    with this_cpu_as("a TPU"), jax.set_mesh(Mesh(np.array(jax.devices()), ("dp",))):
        print(chosen())
