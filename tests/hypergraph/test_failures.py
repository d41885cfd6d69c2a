"""A run that fails, diverges or is cut off keeps the steps that it had finished."""

import os
import pty
import signal
import sys
from types import SimpleNamespace

import numpy as np
import optax
import pytest
from flax import nnx

from easydel.core.hypergraph import Node, Repeat, Task, Tracker, find_checkpoint
from easydel.core.hypergraph.checkpoint import keeper
from tests.hypergraph.toys import (
    Crash,
    Linear,
    Tally,
    at,
    crash,
    descend,
    host_graph,
    metrics,
    regression,
    rows,
    saved_steps,
    weight,
)

pytestmark = pytest.mark.usefixtures("no_plot")


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGXCPU"])
def test_a_signal_that_would_end_the_process_saves_first(name, tmp_path):
    graph, _ = host_graph()
    graph.add("signal", at(3, lambda: os.kill(os.getpid(), getattr(signal, name))))
    previous = signal.signal(getattr(signal, name), signal.SIG_DFL)
    graph.run(Task(steps=9), out_dir=tmp_path)
    assert signal.signal(getattr(signal, name), previous) == signal.SIG_DFL
    assert (graph.interrupted, saved_steps(tmp_path)) == (getattr(signal, name), [3])


def test_what_is_written_after_the_terminal_has_closed_raises_nothing(tmp_path):
    def hang_up():
        os.close(window)
        os.kill(os.getpid(), signal.SIGHUP)
        os.write(2, b"a program's own line\n")

    (window, terminal), stderr = pty.openpty(), os.dup(2)
    graph, _ = host_graph()
    graph.add("signal", at(3, hang_up))
    previous = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    os.dup2(terminal, 2)
    try:
        graph.run(Task(steps=9), out_dir=tmp_path)
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(terminal)
        signal.signal(signal.SIGHUP, previous)
    assert (graph.interrupted, saved_steps(tmp_path)) == (signal.SIGHUP, [3])


def test_under_nohup_a_closed_terminal_stops_nothing(tmp_path, monkeypatch):
    def closed(text):
        raise OSError(5, "Input/output error")

    graph, seen = host_graph()
    graph.verbose = True
    graph.add("signal", at(3, lambda: os.kill(os.getpid(), signal.SIGHUP)))
    monkeypatch.setattr(sys, "stderr", SimpleNamespace(isatty=lambda: False, write=closed))
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    graph.run(Task(steps=4), out_dir=tmp_path)
    signal.signal(signal.SIGHUP, previous)
    assert graph.interrupted is None and len(seen) == 4


def test_a_broken_row_in_the_midst_of_a_step_keeps_the_steps_before(tmp_path):
    def run(broken):
        def stream(epoch):
            for row in rows(12):
                yield crash() if row["id"] == broken else row

        graph = regression(stream, 2)
        graph.set_gradient_accumulate(2)
        graph.run(Task(steps=3), out_dir=tmp_path)
        return graph

    with pytest.raises(Crash):
        run(broken=11)
    assert saved_steps(tmp_path) == [2]
    expected, losses = descend([rows(12)[start : start + 4] for start in (0, 4, 8)])
    np.testing.assert_allclose(weight(run(broken=None)), expected, atol=1e-6)
    assert [line["loss"] for line in metrics(tmp_path)] == pytest.approx(losses, rel=1e-5)


@pytest.mark.parametrize(
    ("fails", "again"), [("b2", "b2 t3 t4 a4 b4 e1 c4"), ("a4", "a4 b4 e1 c4"), ("e1", "e1 c4"), ("c4", "c4")]
)
def test_the_hook_function_or_evaluation_that_failed_runs_again(fails, again, tmp_path):
    def run(fails):
        def note(event):
            events.append(event)
            if event == fails:
                crash()

        def call(letter):
            return lambda graph: note(f"{letter}{graph.global_counters.steps.train}")

        graph, _ = host_graph()
        graph.add("note", Node(lambda n, x: note(f"{'t' if n.training else 'e'}{n.step}")))
        training = Task(steps=4, every=[(2, call("a")), (2, call("b"))])
        graph.run([training, Task(train=False, steps=1), Repeat(call("c"), 1)], out_dir=tmp_path)

    events = []
    with pytest.raises(Crash):
        run(fails)
    events.clear()
    run(None)
    assert " ".join(events) == again


def test_a_tracker_that_fails_loses_no_step(tmp_path):
    class Offline(Tracker):
        def log(self, line):
            if line["step"] >= 2:
                crash()

    with pytest.raises(Crash):
        regression(rows(20)).run(Task(steps=5), out_dir=tmp_path, trackers=[Offline()])
    assert saved_steps(tmp_path) == [3]
    (graph := regression(rows(20))).run(Task(steps=5), out_dir=tmp_path)
    expected, losses = descend([rows(20)[start : start + 4] for start in range(0, 20, 4)])
    np.testing.assert_allclose(weight(graph), expected, atol=1e-6)
    assert [line["loss"] for line in metrics(tmp_path)] == pytest.approx(losses, rel=1e-5)


def test_a_half_changed_state_is_not_saved(tmp_path, caplog):
    graph, _ = host_graph()
    graph.add("tally", Tally())
    graph.add("crash", at(3, crash))
    with pytest.raises(Crash):
        graph.run(Task(steps=4), out_dir=tmp_path / "host")
    graph = regression()
    graph.add("crash", at(3, crash))  # After the update, since the step doesn't read it.
    with pytest.raises(Crash):
        graph.run(Task(steps=4), out_dir=tmp_path / "weights", save_steps=1)
    assert find_checkpoint(tmp_path / "host") is None and saved_steps(tmp_path / "weights") == [1, 2]
    assert "the steps after 0 could not be saved" in caplog.text


def test_a_timed_checkpoint_replaces_the_timed_one_before_and_no_other(tmp_path, monkeypatch):
    def run(steps, killed_at=None):
        def tick(node, x):
            clock[0] += 45
            if node.step == killed_at:
                raise KeyboardInterrupt  # Saves nothing, like a kill.

        graph, _ = host_graph()
        graph.add("tick", Node(tick))
        graph.run(Task(steps=steps), out_dir=tmp_path, save_steps=9, save_total_limit=1, save_interval_minutes=1)

    clock = [0]
    monkeypatch.setattr(keeper, "time", SimpleNamespace(monotonic=lambda: clock[0]))
    for killed_at, kept in (7, [4, 6]), (16, [9, 13, 15]):  # The newest has yet to be proved sound.
        with pytest.raises(KeyboardInterrupt):
            run(20, killed_at)
        assert saved_steps(tmp_path) == kept
    run(17)
    assert saved_steps(tmp_path) == [17]


def ruined_by_step_3():
    return regression(optimizer=optax.sgd(lambda count: 0.1 + 1e38 * (count == 2)))


def test_checkpoints_of_ruined_weights_prune_nothing_and_are_set_aside(tmp_path):
    with pytest.raises(FloatingPointError, match="3 steps in a row"):
        ruined_by_step_3().run(Task(steps=9), out_dir=tmp_path, save_steps=1, save_total_limit=1)
    assert saved_steps(tmp_path) == [2]
    assert sorted(path.name for path in (tmp_path / "set_aside").iterdir()) == ["3", "4", "5"]


@pytest.mark.parametrize(("steps", "limit", "message"), [(3, 1e9, "not within ±1e"), (4, np.inf, "ended on")])
def test_with_a_weight_limit_a_run_cannot_end_on_ruined_weights(steps, limit, message, tmp_path):
    with pytest.raises(FloatingPointError, match=message):
        ruined_by_step_3().run(Task(steps=steps), out_dir=tmp_path, save_steps=2, weight_limit=limit)
    assert saved_steps(tmp_path) == [2]


def test_the_weight_limit_is_not_for_statistics(tmp_path):
    net = Linear()
    net.variance = nnx.BatchStat(np.float32([1e6]))
    regression(net=net).run(Task(steps=1), out_dir=tmp_path, weight_limit=1e3)
    assert saved_steps(tmp_path) == [1]


@pytest.mark.parametrize(("accident", "code"), [(crash, 1), (lambda: signal.raise_signal(15), 255), (list, 0)])
def test_weights_and_biases_hears_how_the_run_ended(accident, code, monkeypatch):
    codes = []
    run = SimpleNamespace(define_metric=lambda *_, **__: None, log=id, finish=lambda exit_code: codes.append(exit_code))
    monkeypatch.setitem(sys.modules, "wandb", SimpleNamespace(init=lambda: run))
    graph, _ = host_graph()
    graph.add("accident", at(2, accident))
    try:
        graph.run(Task(steps=3), wandb=True)
    except Crash:
        codes.append("raised")
    assert codes == [code, *["raised"] * (code == 1)]
