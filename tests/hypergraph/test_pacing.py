"""Intervals within an epoch, the time limit, and what a run says while it keeps its user waiting."""

import os
import signal
import socket
import subprocess
import sys
import threading

import pytest

from easydel.core.hypergraph import Node, PerEpoch, Task
from tests.hypergraph.toys import Terminal, host_graph, regression, rows, saved_steps

pytestmark = pytest.mark.usefixtures("no_plot")


@pytest.mark.parametrize(
    ("times", "accumulation", "steps"),
    [(1, 1, [7, 10]), (2, 1, [4, 7, 9, 10]), (2, 2, [2, 4, 5, 6]), (99, 3, [1, 2, 3, 4])],
)
def test_hooks_follow_each_epochs_own_length(times, accumulation, steps):
    graph, _ = host_graph(lambda epoch: rows([13, 6][epoch]))
    graph.set_gradient_accumulate(accumulation)
    called = []
    graph.run(Task(epochs=2, every=[(PerEpoch(times), lambda g: called.append(g.global_counters.steps.train))]))
    assert called == steps


def test_saves_and_a_failed_hook_keep_their_places_across_a_resume(tmp_path):
    called = []

    def hook(graph):
        called.append(graph.global_counters.steps.train)
        assert len(called) > 1

    def run():
        host_graph(rows(10))[0].run(Task(steps=7, every=[(PerEpoch(2), hook)]), out_dir=tmp_path, saves_per_epoch=1)

    with pytest.raises(AssertionError):
        run()
    run()
    assert (called, saved_steps(tmp_path)) == ([3, 3, 5], [3, 5, 7])


@pytest.mark.parametrize(("every", "saves"), [([(PerEpoch(), [])], None), ([], 1)])
def test_a_stream_has_no_epoch_to_divide_and_says_so(every, saves, tmp_path, caplog):
    for source, warnings in (rows(), 0), (lambda epoch: iter(rows()), 1):
        host_graph(source)[0].run(Task(steps=2, every=every), out_dir=tmp_path / str(warnings), saves_per_epoch=saves)
        assert caplog.text.count("no data of known length") == warnings


def test_each_start_makes_a_step_and_the_last_is_not_called_late(tmp_path):
    for step, cause in (1, "the time limit"), (2, None):
        graph, seen = host_graph()
        graph.run(Task(steps=2), out_dir=tmp_path, time_limit=0)
        assert (graph.interrupted, seen, saved_steps(tmp_path)[-1]) == (cause, [[2 * step - 2, 2 * step - 1]], step)
    graph.run(Task(steps=3), time_limit=600)
    assert graph.interrupted is None and len(seen) == 4
    with pytest.raises(ValueError, match="time_limit must be a number of seconds"):
        graph.run([], time_limit="1h")


def test_ctrl_c_is_acknowledged_before_its_handler_can_run(monkeypatch):
    ours, theirs = socket.socketpair()
    said = []

    def wait_outside_python(node, x):
        # With the signal blocked here, this call is as deaf to it as a compilation.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            sender.start()
            said.append(ours.recv(200))
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])

    monkeypatch.setattr("easydel.core.hypergraph.requests.notify", lambda text: theirs.send(text.encode()))
    sender = threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT])
    graph, seen = host_graph()
    graph.add("wait", Node(wait_outside_python))
    with ours, theirs:
        ours.settimeout(20)
        graph.run(Task(steps=9))
    assert said[0].startswith(b"Ctrl-C: finishing the step") and (graph.interrupted, len(seen)) == (signal.SIGINT, 1)
    assert signal.set_wakeup_fd(-1) == -1


TWO_CTRL_CS = """
import atexit, ctypes, os, signal, sys, threading, jax, jax.numpy as jnp
from easydel.core.hypergraph import HyperGraph, Node, Task

atexit.register(print, "tidied up")
if sys.platform == "linux":  # XLA's own destructors crash only at some moments of a compilation. This one always does.
    libc = ctypes.CDLL(None)
    libc.on_exit(libc.abort, None)

def slow_to_compile(node, x):
    value = jnp.ones((8, 8)) * node.step
    for index in range(200):
        value = jnp.tanh(value @ value + index).cumsum(0)
    return value

def press_twice(task, lowered):
    signal.raise_signal(signal.SIGINT)
    threading.Timer(0.4, os.kill, [os.getpid(), signal.SIGINT]).start()

jax.config.update("jax_enable_compilation_cache", False)
graph = HyperGraph()
graph.add("value", Node(slow_to_compile, traced=True, keep=True))
try:
    graph.run(Task(steps=1), before_compile=press_twice)
except KeyboardInterrupt:
    raise SystemExit(7)
"""


@pytest.mark.slow
def test_a_script_ends_its_own_way_after_two_ctrl_cs_during_a_compilation():
    done = subprocess.run([sys.executable, "-c", TWO_CTRL_CS], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (7, "tidied up\n"), done.stderr


def test_compiling_the_epoch_and_the_rate_are_shown(capsys, monkeypatch):
    graph = regression(rows(6), learning_rate=0.1)
    graph.verbose = True
    graph.run(Task(name="fit", steps=3))
    lines = capsys.readouterr().err.splitlines()
    notices = ["Compiling the fit step.", "Compiling the fit step for another shape of batch."]
    assert [line for line in lines if "Compiling" in line] == notices and lines[-1].endswith("epoch 1.50")
    monkeypatch.setattr(sys, "stderr", Terminal())
    graph.run(Task(name="fit", steps=1))
    assert "epoch 2.00" in (bar := sys.stderr.getvalue()) and "lr 0.1" in bar and "Compiling" not in bar
