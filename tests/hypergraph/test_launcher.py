"""Real workers, on loopback."""

import os
import re
import resource
import shutil
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

from easydel.core.hypergraph import (
    ElasticLauncher,
    HyperGraph,
    MetricNode,
    Node,
    Task,
    global_shared_events,
)
from easydel.core.hypergraph.checkpoint import storage
from tests.hypergraph.toys import (
    Holder,
    Noisy,
    descend,
    flip_a_bit_of,
    metrics,
    regression,
    rows,
    saved_steps,
    state_bytes,
    weight,
)

pytestmark = [pytest.mark.heavy, pytest.mark.usefixtures("no_plot")]
ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"start_method": "fork"}, "fork.*spawn"),
        ({"rdzv_backend": "etcd"}, "ranks are fixed"),
        ({"dist_backend": "mpi"}, "gloo"),
        ({"dist_backend": "nccl"}, "can't connect cpu"),
        ({"rdzv_configs": "is_host=1"}, "timeout=SECONDS"),
        ({"rdzv_endpoint": "localhost"}, "host:29500"),
        ({"rdzv_endpoint": "localhost:1", "master_port": 2}, "contradicts"),
        ({"nnodes": "3:2"}, "range"),
        ({"nnodes": 2}, "master_port"),
        ({"nnodes": 2, "standalone": True}, "one node"),
        ({"node_rank": 1}, "more nodes"),
        ({"tee": "4"}, "stdout"),
        ({"max_restarts": -1}, "at least 0"),
        ({"devices": "gpus"}, "cuda:0,1"),
        ({"devices": "cuda:0"}, "JAX has only"),
        ({"devices": 99}, "JAX has only"),
        ({"launcher": ElasticLauncher(), "nnodes": 1}, "to the launcher"),
    ],
)
def test_options_are_refused_with_the_reason(options, message):
    with pytest.raises(ValueError, match=message):
        HyperGraph().run([], **options)


def worker_pids(folder):
    return [
        int(pid) for log in (folder / "logs").iterdir() for pid in re.findall(r"pid (\d+), restart", log.read_text())
    ]


def is_alive(pid):
    """An orphan that has died stays a zombie where nothing reaps it."""
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout.strip()
    return state[:1] not in ("", "Z")


def test_a_command_is_restarted_and_only_the_first_worker_is_heard(tmp_path, capsys):
    script = (
        "import json, os, sys, time; me = json.loads(os.environ['EASYDEL_WORKER']);"
        "print('out', me['rank'], os.environ['OMP_NUM_THREADS']); print('err', me['rank'], file=sys.stderr);"
        "time.sleep(0.5 if me['rank'] else 60); sys.exit(3)"
    )
    launcher = ElasticLauncher(nproc_per_node=2, max_restarts=1, omp_num_threads=7, role="w")
    with pytest.raises(ChildProcessError, match=r"(?s)worker 1 exited with 3.*w-1\.log.*err 1"):
        launcher.launch([sys.executable, "-c", script], tmp_path)
    console = capsys.readouterr()
    assert console.out == "out 0 7\n" * 2 and "err" not in console.err
    assert all((tmp_path / "logs" / f"w-{rank}.log").read_text().count(f"err {rank}") == 2 for rank in (0, 1))
    assert len(pids := worker_pids(tmp_path)) == 4 and not any(map(is_alive, pids))


class Logged:
    """Rows that note which process reads them."""

    def __init__(self, count, folder):
        self.rows, self.folder = rows(count), folder

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        (self.folder / f"read-{index}-by-{jax.process_index()}").touch()
        return self.rows[index]


def test_processes_may_reach_a_collective_by_different_lines(tmp_path):
    def gather(node, x):
        mesh = jax.sharding.Mesh(np.array(jax.devices()), "all")
        split, whole = (jax.NamedSharding(mesh, spec) for spec in (jax.P("all"), jax.P()))
        ranks = jax.make_array_from_process_local_data(split, np.float32([jax.process_index()]))
        double = jax.jit(lambda ranks: 2 * ranks, out_shardings=whole)
        lowered = double.lower(ranks) if jax.process_index() else double.trace(ranks).lower()
        assert ".py" not in lowered.as_text(debug_info=True)  # Or what follows hangs on JAX 0.12.
        np.save(tmp_path / str(jax.process_index()), lowered.compile()(ranks))

    graph = regression(rows(4), 4)
    graph.add("gather", Node(gather))
    graph.run(Task(steps=1), nproc_per_node=2)
    assert [np.load(tmp_path / f"{rank}.npy").tolist() for rank in (0, 1)] == [[0, 2]] * 2


def test_cpu_processes_keep_no_step_since_a_kept_one_can_hang_them(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    for options, kept in ({"nproc_per_node": 2}, False), ({"max_restarts": 1}, True):  # The second is one worker.
        regression(rows(4), 4).run(Task(steps=1), **options)
        assert any(tmp_path.glob("*hypergraph_step*")) == kept


def test_two_processes_match_float64_stop_together_and_resume_in_one(tmp_path, capsys):
    def build():
        graph = regression(Logged(11, tmp_path), 4)
        graph.add("error", MetricNode(lambda n, x: ((np.asarray(x["net"]) - x["data"]["y"]) ** 2).mean()))
        return graph

    graph, run = build(), tmp_path / "run"
    graph.verbose = True
    graph.add("term", Node(lambda n, x: n.step == 2 and jax.process_index() and os.kill(os.getpid(), signal.SIGTERM)))
    graph.run(Task(steps=6), nproc_per_node=2, out_dir=run)
    batches = [rows(11)[start : start + 4] for start in (0, 4, 8)] * 2
    assert (graph.interrupted, graph.global_counters.steps["train"], saved_steps(run)) == (signal.SIGTERM, 3, [3])
    np.testing.assert_allclose(weight(graph), descend(batches[:3])[0], rtol=1e-5)
    assert {path.name for path in tmp_path.glob("read-[0-7]-*")} == {f"read-{i}-by-{i // 2 % 2}" for i in range(8)}
    assert capsys.readouterr().out.count("step 3/6") == 1

    build().run(Task(steps=6), out_dir=run)
    for key in ("loss", "error"):
        np.testing.assert_allclose([line[key] for line in metrics(run)], descend(batches)[1], rtol=1e-4)


def noisy_graph():
    graph = regression(rows(16), 4, net=Noisy(), optimizer=optax.adam(0.05), shuffle=True)
    graph.set_gradient_accumulate(2)
    return graph


@pytest.mark.slow
def test_workers_killed_in_a_step_and_in_a_save_end_like_an_unbroken_run(tmp_path):
    def die_once(name):
        if not (tmp_path / name).exists():
            (tmp_path / name).write_text(str(time.time()))
            os.kill(os.getpid(), signal.SIGKILL)

    def accidents(node, x):
        if node.step == 5 and jax.process_index() == 1:
            die_once("in a step")
        # The first process may get this far before it hears of the other's death, so it waits for a restart.
        restarted = len(worker_pids(tmp_path / "run")) > 2
        if node.step == 6 and jax.process_index() == 0 and restarted and not (tmp_path / "in a save").exists():
            storage.sync = lambda *paths: die_once("in a save")

    whole, broken = noisy_graph(), noisy_graph()
    broken.add("accidents", Node(accidents))
    whole.run(Task(steps=8), "cpu:0,1", out_dir=tmp_path / "whole", save_steps=2)
    broken.run(Task(steps=8), ElasticLauncher(nproc_per_node=2, max_restarts=2), out_dir=tmp_path / "run", save_steps=2)
    assert state_bytes(broken) == state_bytes(whole) and metrics(tmp_path / "run") == metrics(tmp_path / "whole")
    assert len(pids := worker_pids(tmp_path / "run")) == 6 and not any(map(is_alive, pids))


BATCHES = [rows()[:4], rows()[4:]] * 3
BALLAST = np.random.default_rng(0).normal(size=(2, 1 << 19)).astype(np.float32)


class Ballast(Holder):
    """An array that is split among the processes, and grows with the step."""

    def forward_impl(self, x):
        split = jax.NamedSharding(jax.sharding.Mesh(jax.devices(), "rows"), jax.P("rows"))
        self.state = jax.make_array_from_callback(BALLAST.shape, split, lambda at: BALLAST[at] * self.step)

    def clean_up(self):
        self.state = None  # A split array can't travel back from the workers.


@pytest.mark.slow
def test_shards_are_checked_by_another_number_of_processes(tmp_path, caplog):
    def run(steps, processes):
        graph = regression()
        graph.add("ballast", Ballast(None))
        graph.run(Task(steps=steps), nproc_per_node=processes, out_dir=tmp_path, save_steps=1)
        flip_a_bit_of(BALLAST * (steps - 1), tmp_path / "checkpoints" / str(steps - 1))
        shutil.rmtree(tmp_path / "checkpoints" / str(steps))

    run(3, processes=2)
    run(4, processes=1)
    assert "checkpoints/2 is damaged: ballast has changed" in caplog.text
    run(5, processes=2)
    assert "checkpoints/3 is damaged: ballast has changed" in (tmp_path / "logs" / "default-1.log").read_text()
    np.testing.assert_allclose([line["loss"] for line in metrics(tmp_path)], descend(BATCHES[:5])[1], rtol=1e-4)


@pytest.mark.slow
def test_a_write_that_fails_in_one_process_ends_the_run(tmp_path):
    def fill_the_disk(node, x):
        if node.step == 2 and jax.process_index() == 1:
            resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, resource.getrlimit(resource.RLIMIT_FSIZE)[1]))

    graph = regression()
    graph.add("ballast", Ballast(None))
    graph.add("accident", Node(fill_the_disk))
    with pytest.raises(ChildProcessError, match=r"(?s)worker 1 exited.*could not write checkpoint"):
        graph.run(Task(steps=3), nproc_per_node=2, out_dir=tmp_path, save_steps=2)
    assert not list(tmp_path.glob("checkpoints/[0-9]*"))


NODE = """
import os, signal, sys, jax
from easydel.core.hypergraph import Node, Task
from tests.hypergraph.toys import regression, weight

rank, port, folder, steps = int(sys.argv[1]), int(sys.argv[2]), sys.argv[3], int(sys.argv[4])

def die_once(node, x):
    if node.step == 3 and jax.process_index() == 1 and not os.path.exists(folder + "/died"):
        open(folder + "/died", "w").close()
        os.kill(os.getpid(), signal.SIGKILL)

graph = regression()
graph.add("accident", Node(die_once))
address = {"master_port": port} if rank else {"rdzv_endpoint": f"127.0.0.1:{port}"}
graph.run(Task(steps=steps), nnodes="2:4", node_rank=rank, max_restarts=1, out_dir=folder, save_steps=2, **address)
print(*weight(graph))
"""


@pytest.mark.slow
def test_two_nodes_restart_together(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    commands = [[sys.executable, "-c", NODE, str(rank), str(port), str(tmp_path), "4"] for rank in (0, 1)]
    nodes = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) for command in commands]
    try:
        for node in nodes:
            found = np.array(node.communicate(timeout=400)[0].splitlines()[-1].split(), float)
            np.testing.assert_allclose(found, descend([rows()[:4], rows()[4:]] * 2)[0], rtol=1e-5)
    finally:
        for node in nodes:
            node.kill()
    assert len(worker_pids(tmp_path)) == 4


def wait_for(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.slow
def test_events_reach_the_workers(tmp_path):
    def operator():
        wait_for(lambda: (tmp_path / "metrics.jsonl").exists() and (tmp_path / "metrics.jsonl").stat().st_size)
        global_shared_events["pause"].set()
        time.sleep(2)
        global_shared_events["save"].set()
        wait_for(lambda: list(tmp_path.glob("checkpoints/[0-9]*")))
        global_shared_events["stop"].set()

    threading.Thread(target=operator, daemon=True).start()
    (graph := regression()).run(Task(steps=10**6), nproc_per_node=2, standalone=True, out_dir=tmp_path)
    assert graph.interrupted is True and saved_steps(tmp_path) == [graph.global_counters.steps["train"]]


@pytest.mark.slow
def test_workers_die_with_their_launcher(tmp_path):
    script = (
        "import sys; from easydel.core.hypergraph import Task; from tests.hypergraph.toys import regression;"
        "regression().run(Task(steps=10**9), nproc_per_node=2, out_dir=sys.argv[1])"
    )
    with subprocess.Popen([sys.executable, "-c", script, str(tmp_path)], cwd=ROOT) as launcher:
        try:
            wait_for((tmp_path / "metrics.jsonl").exists)
        finally:
            launcher.kill()
    pids = worker_pids(tmp_path)
    assert len(pids) == 2
    wait_for(lambda: not any(map(is_alive, pids)))
