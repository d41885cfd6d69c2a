"""`easydel train` in several real processes, on loopback."""

import contextlib
import json
import re
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest

from easydel.infra.elarge_model.cli import main
from tests.trainers import tiny
from tests.trainers.scale import runs
from tests.trainers.scale.runs import STEPS, mesh

pytestmark = pytest.mark.heavy
PATIENCE = 900


@contextlib.contextmanager
def launched(config, *options, devices=1, accident=(), **variables):
    """`accident` is a place ("step" or "save"), a step's number or a staging folder's name, a rank and a signal."""
    probe = {"PYTHONPATH": str(Path(__file__).parent / "probe"), "NOTES": str(Path(config).parent)}
    environment = runs.environment(devices, ACCIDENT=json.dumps(accident), **probe, **variables)
    command = [*runs.EASYDEL, "train", config, *map(str, options)]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        try:
            yield run
        finally:
            run.kill()  # Its workers go with it.


def finish(process, status=0):
    output = process.communicate(timeout=PATIENCE)[0]
    assert process.returncode == status, output
    return output


def workers(run, restart=r"\d+"):
    logs = "".join(log.read_text() for log in sorted(run.glob("logs/*")))
    return [int(pid) for pid in re.findall(rf"pid (\d+), restart {restart}\]", logs)]


def is_alive(pid):
    with contextlib.suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


def wait_for(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def nodes(rank, port):
    return "--nnodes", "1:4", "--node-rank", rank, "--master-addr", "127.0.0.1", "--master-port", port


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def check_each_process_read(notes, rows):
    """A single row is read too, to estimate memory."""
    expected = {f"rank {rank} read {count} rows" for rank in (0, 1) for count in (1, rows)}
    assert {note.name for note in notes.glob("rank*")} == expected


def test_two_processes_share_the_rows_save_on_sigterm_and_resume_as_one(tmp_path, models, alone):
    config, run = runs.write_config(tmp_path, models("dense")), tmp_path / "run"
    with launched(config, "--nproc-per-node", 2, "--max-restarts", 1, accident=("step", 2, 1, "SIGTERM")) as launcher:
        output = finish(launcher, 143)
    (stopped,) = (int(folder.name) for folder in run.glob("checkpoints/*"))
    assert 2 <= stopped == len(tiny.losses(run)) < STEPS
    check_each_process_read(tmp_path, 4)
    assert output.count("80 kept") == output.count("stopped by SIGTERM") == 1
    assert len(pids := workers(run)) == 2 and not any(map(is_alive, pids))

    assert main(["train", config]) == 0
    runs.assert_same_run(run, alone("dense").folder)


@pytest.mark.slow
def test_two_processes_start_from_a_run_and_stop_at_one_step_in_time(tmp_path, alone):
    config, run = runs.write_config(tmp_path, alone("dense").folder, max_training_steps=3), tmp_path / "run"
    with launched(config, "--nproc-per-node", 2, "trainer.training_time_limit=1s") as launcher:
        output = finish(launcher)
    assert output.count("stopped by the time limit after step 2") == output.count("in 2 processes") == 1
    assert [path.name for path in run.glob("checkpoints/*")] == ["2"] and (run / "export/model.safetensors").is_file()
    assert main(["train", config]) == 0
    assert runs.train(runs.write_config(tmp_path / "one", alone("dense").folder / "export", max_training_steps=3)) == []
    runs.assert_same_run(run, tmp_path / "one/run")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--nnodes", "2"], "master_port"),
        (["--nnodes", "4:2"], "range"),
        (["--node-rank", "1"], "more nodes"),
        (["--nproc-per-node", "0"], "at least 1"),
        (["--nproc-per-node", "2", "mixture.informs=[{data_files: absent.jsonl}]"], "absent.jsonl"),
    ],
)
def test_mistakes_start_no_worker(tmp_path, models, capsys, arguments, message):
    assert main(["train", runs.write_config(tmp_path, models("dense")), *arguments]) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


def test_a_schedulers_process_joins_its_peers_before_it_builds_anything(tmp_path, models, monkeypatch, capsys):
    def initialize(**arguments):
        raise OSError(f"joining through {arguments['cluster_detection_method']}")

    config = runs.write_config(tmp_path, models("dense"))
    monkeypatch.setattr("easydel.core.hypergraph.launch.cluster.initialize", initialize)
    job = {"JOB_ID": "1", "STEP_NODELIST": "localhost", "NTASKS": "4", "STEP_NUM_NODES": "2"}
    for name, value in (job | {"PROCID": "0", "LOCALID": "0"}).items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert main(["train", config, "--nnodes", "2:4"]) == main(["train", config, "--nnodes", "3:4"]) == 1
    assert re.search("joining through slurm\n.*2 nodes, outside", capsys.readouterr().err)
    assert not (tmp_path / "cache").exists()


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("unbroken")
    with launched(runs.write_config(folder, models("dense"), save_steps=2), "--nproc-per-node", 2) as launcher:
        finish(launcher)
    return folder / "run"


def assert_identical(run, unbroken):
    assert tiny.losses(run) == tiny.losses(unbroken)
    assert (run / "export/model.safetensors").read_bytes() == (unbroken / "export/model.safetensors").read_bytes()
    assert len(pids := workers(run)) == 4 and not any(map(is_alive, pids))


@pytest.mark.slow
def test_two_processes_give_the_run_of_one(unbroken, alone):
    runs.assert_same_run(unbroken, alone("dense").folder)


@pytest.mark.slow
def test_a_worker_killed_in_a_save(tmp_path, models, unbroken):
    config, accident = runs.write_config(tmp_path, models("dense"), save_steps=2), ("save", ".4.partial", 0, "SIGKILL")
    with launched(config, "--nproc-per-node", 2, "--max-restarts", 1, accident=accident) as launcher:
        output = finish(launcher)
    assert re.search("(?s)worker 0 was killed by SIGKILL.*resuming from step 2", output)
    assert_identical(tmp_path / "run", unbroken)
    assert sorted(folder.name for folder in (tmp_path / "run/checkpoints").iterdir()) == ["2", "4", "6", "8"]


@pytest.mark.slow
def test_a_worker_killed_in_a_step_on_another_node(tmp_path, models, unbroken):
    config, port = runs.write_config(tmp_path, models("dense"), save_steps=2), free_port()
    options = {"accident": ("step", 5, 1, "SIGKILL"), "EASYDEL_NNODES": "2"}
    with (
        launched(config, *nodes(0, port), "--max-restarts", 1, **options) as first,
        launched(config, *nodes(1, port), "--max-restarts", 1, **options) as second,
    ):
        wait_for(lambda: (tmp_path / "accident").exists() or first.poll() is not None, PATIENCE)
        pids = workers(tmp_path / "run", restart=0)
        wait_for(lambda: not any(map(is_alive, pids)), 30)
        assert re.search("resuming from step [24]", finish(first))
        assert "step" not in finish(second)
    assert_identical(tmp_path / "run", unbroken)


@pytest.mark.slow
def test_a_run_of_one_device_goes_on_over_two_nodes_that_hold_the_same_rows(tmp_path, models, alone):
    config, port = runs.write_config(tmp_path, models("expert"), **runs.EVALUATED), free_port()
    assert main(["train", config, *map(str, nodes(0, port)), "trainer.max_training_steps=4"]) == 0
    runs.write_config(tmp_path, models("expert"), sharding=mesh(tp=1, ep=2, dcn={"tp": -1}), **runs.EVALUATED)
    with (
        launched(config, *nodes(0, port), devices=2, EASYDEL_NNODES="2") as first,
        launched(config, *nodes(1, port), devices=2, EASYDEL_NNODES="2") as second,
    ):
        output, _ = finish(first), finish(second)
    reference = alone("expert", **runs.EVALUATED)
    assert "resuming from step 4" in output and reference.replies[-1] in output
    check_each_process_read(tmp_path, 8)
    assert tiny.losses(tmp_path / "run") == pytest.approx(tiny.losses(reference.folder), abs=1e-4)
    runs.assert_same_export(tmp_path / "run", reference.folder)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [[1, -1, 1, 1, 1], [1, 1, 1, -1, 1]], ids=["fsdp", "tp"])
def test_two_processes_sample_and_score_as_one_does(tmp_path, models, sizes):
    judge = tiny.write_model(tmp_path / "judge", architectures=["LlamaForSequenceClassification"], num_labels=1)
    keys = runs.GRPO | {"num_iterations": 2, "judge": judge, "mixture": {"eval_fraction": 3}}
    runs.train(runs.write_config(tmp_path / "one", models("dense"), **keys))
    one = tmp_path / "one/run"
    config = runs.write_config(tmp_path, models("dense"), **keys, sharding={"axis_dims": sizes})
    with launched(config, "--nproc-per-node", 2) as launcher:
        finish(launcher)
    runs.assert_same_run(tmp_path / "run", one)
    ours, alone = (
        [json.loads(line) for line in (run / "completions.jsonl").read_bytes().splitlines()]
        for run in (tmp_path / "run", one)
    )
    assert [line["completion"] for line in ours] == [line["completion"] for line in alone]


@pytest.mark.slow
@pytest.mark.parametrize("more", [{}, {"seq_kd": True}], ids=["replies", "seq_kd"])
def test_two_processes_distil_as_one_does(tmp_path, models, alone, more):
    with launched(runs.write_config(tmp_path, models("dense"), **runs.GKD, **more), "--nproc-per-node", 2) as launcher:
        finish(launcher)
    runs.assert_same_run(tmp_path / "run", alone("dense", **runs.GKD, **more).folder)
    assert {line["on_policy"] for line in tiny.metrics(tmp_path / "run")} == {0, 1}


@pytest.mark.slow
def test_two_processes_pack_their_own_pairs(tmp_path, models, alone):
    rows = [{"prompt": f"{n}?" * (1 + n % 9), "chosen": f"{2 * n}", "rejected": "no" * (1 + n % 4)} for n in range(20)]
    options = {"trainer_type": "cpo", "loss_type": "simpo", "rows": rows}
    with launched(runs.write_config(tmp_path, models("dense"), **options), "--nproc-per-node", 2) as launcher:
        finish(launcher)
    runs.assert_same_run(tmp_path / "run", alone("dense", **options).folder)


@pytest.mark.slow
def test_two_processes_share_their_negatives(tmp_path, models, alone):
    with launched(runs.write_config(tmp_path, models("dense"), **runs.EMBEDDING), "--nproc-per-node", 2) as launcher:
        finish(launcher)
    runs.assert_same_run(tmp_path / "run", alone("dense", **runs.EMBEDDING).folder)


REWARD = """
import os, jax

def letters(completions, trainer_state):
    if os.environ.get("FAIL") and (jax.process_index(), trainer_state.global_step) == (1, 2):
        raise KeyError("no verdict")
    return [sum(map(str.isalpha, text)) for text in completions]
"""


@pytest.mark.slow
def test_two_processes_save_by_the_clock_and_when_a_reward_fails_in_one(tmp_path, models, monkeypatch):
    (tmp_path / "fickle.py").write_text(REWARD)
    monkeypatch.chdir(tmp_path)
    trainer = runs.GRPO | {"reward_funcs": ["fickle:letters"]}
    config, whole = (runs.write_config(tmp_path / name, models("dense"), **trainer) for name in ("broken", "whole"))
    with launched(config, "--nproc-per-node", 2, FAIL="1") as launcher:
        finish(launcher, 1)
    assert [folder.name for folder in tmp_path.glob("broken/run/checkpoints/*")] == ["2"]
    with launched(whole, "--nproc-per-node", 2, "trainer.save_interval_minutes=1e-9") as launcher:
        finish(launcher)
    assert [folder.name for folder in tmp_path.glob("whole/run/checkpoints/*")] == ["3"]
    assert main(["train", config]) == 0
    runs.assert_same_run(tmp_path / "broken" / "run", tmp_path / "whole" / "run")
