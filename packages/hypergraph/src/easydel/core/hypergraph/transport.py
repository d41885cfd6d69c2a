"""Runs a graph in fresh workers: it travels to them through a pipe, and its final state travels back."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

import cloudpickle

from . import cluster
from .supervisor import RESULT_VARIABLE, Supervisor

if TYPE_CHECKING:
    from .graph import HyperGraph
    from .launcher import ElasticLauncher
    from .runner import RunOptions
    from .tasks import Repeat


def run_in_workers(graph: HyperGraph, program: Repeat, launcher: ElasticLauncher, options: RunOptions) -> None:
    if graph.mesh is not None:
        raise ValueError(
            "a mesh belongs to the process that made it, so this graph can't be sent to workers; start the script "
            "with ElasticLauncher.launch, and build the mesh after ElasticLauncher.join"
        )
    try:
        payload = cloudpickle.dumps((graph, program, launcher, options))
    except Exception as error:
        raise ValueError(f"the graph can't be sent to workers: {error}; open such things in Node.prepare") from error
    start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import work; work()"
    supervisor = Supervisor(launcher, [sys.executable, "-c", start], options.out_dir, payload)
    code = supervisor.run()
    graph._launcher, graph.out_dir = launcher, options.out_dir
    if not supervisor.result:  # A signal came before the first step.
        graph.interrupted = code - 128
        return
    states, run, graph.global_counters, scaler, graph.interrupted = cloudpickle.loads(supervisor.result)
    for uid in states.keys() & graph.nodes.keys():
        graph.nodes[uid].load_state_dict(states[uid])
    graph._last_run = run
    program.load_state_dict(run["tasks"])
    if graph.grad_scaler:
        graph.grad_scaler.load_state_dict(scaler)
    if graph.interrupted:
        advice = "Run the same command again to resume." if options.out_dir else "Nothing is saved."
        graph.logger.warning("the workers stopped after step %d. %s", graph.global_counters.steps.train, advice)


def _read(size: int) -> bytearray:
    """Exactly that much of standard input: a buffered read would swallow the events that follow."""
    data = bytearray()
    while len(data) < size:
        data += os.read(0, min(size - len(data), 1 << 20)) or sys.exit("the launcher has gone")
    return data


def work() -> None:
    worker = cluster.this_worker()
    assert worker is not None
    payload = _read(int.from_bytes(_read(8)))
    cluster.join_launcher(worker)  # First, since unpickling an array starts JAX.
    graph, program, launcher, options = cloudpickle.loads(payload)
    del payload
    graph._execute(program, launcher, options)
    if RESULT_VARIABLE in os.environ:
        states = {uid: node.state_dict() for uid, node in graph.nodes.items()}
        scaler = graph.grad_scaler and graph.grad_scaler.state_dict()
        with open(int(os.environ[RESULT_VARIABLE]), "wb") as pipe:
            cloudpickle.dump((states, graph._last_run, graph.global_counters, scaler, graph.interrupted), pipe)
