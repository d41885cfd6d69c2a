import threading

import pytest

from easydel.core.hypergraph import (
    Counter,
    ElasticLauncher,
    GlobalCounters,
    MetricNode,
    Node,
    Repeat,
    ResumeTaskFailed,
    Task,
    global_shared_events,
)
from tests.hypergraph.toys import host_graph, rows, saved_steps


def test_counters():
    counter = Counter()
    counter["train"] += 3
    counter["eval"] = 2
    assert (counter["train"], counter["eval"], counter.total) == (3, 2, 5)
    with pytest.raises(KeyError, match="test"):
        counter["test"] = 1
    assert GlobalCounters().steps is not GlobalCounters().steps


def test_nested_repeats_run_in_order_and_count():
    graph, _ = host_graph()
    order = []
    graph.add("order", Node(lambda n, x: order.append(n.task.name)))
    train, check = Task(name="t", total_steps=2), Task(name="e", train=False, total_epochs=1)
    inner = Repeat(task=train, repeat=2)
    tasks = [Repeat([inner, check, lambda g: order.append(str(g.global_counters.steps["train"]))], times=2)]
    launcher = ElasticLauncher()
    assert graph.exec_tasks(tasks, launcher) == tasks
    assert "".join(order) == "tttteeee4tttteeee8"
    assert graph.global_counters == GlobalCounters(Counter(8, 8), Counter(2, 2))
    assert (train.global_auto_steps, check.global_auto_epochs) == (8, 2)
    assert (inner.task, inner.repeat, inner.total_steps, inner.epoch_size, tasks[0].total_epochs) == (train, 2, 4, 4, 2)
    assert (inner.hypergraph, inner.launcher, inner.events) == (graph, launcher, global_shared_events)
    assert graph.tasks == {"t": train, "e": check} and graph.launchers == {"none": launcher}


def test_hooks_run_in_order():
    calls = []

    class Spy(Node):
        def __init__(self, label):
            self.name = label  # No call to Node.__init__, and a name of its own.

    for hook in ("prepare", "epoch_start", "forward_impl", "backward", "update", "epoch_end", "clean_up"):
        setattr(Spy, hook, lambda self, *x, hook=hook: calls.append(f"{hook} {self.name}"))
    graph, _ = host_graph(rows(2))
    graph.add("a", Spy("a"))
    graph.add("b", Spy("b"))
    graph.run([Task(epochs=1), Task(train=False, epochs=1)])
    training = ["prepare", "epoch_start", "forward_impl", "backward", "update", "epoch_end"]
    evaluation = ["prepare", "epoch_start", "forward_impl", "epoch_end"]
    expected = [
        [*(f"{h} {n}" for h in hooks for n in "ab"), "clean_up b", "clean_up a"] for hooks in (training, evaluation)
    ]
    assert calls == expected[0] + expected[1]


def test_every_runs_between_steps_and_end_task_ends_the_training():
    graph, seen = host_graph()
    check = Task(train=False, steps=1)
    stop_at_four = (4, [lambda g: g.exec_tasks([Task(train=False, steps=1)]), lambda g: g.end_task()])
    graph.run(Task(steps=100, every=[(2, [check]), stop_at_four]))
    assert [ids[0] for ids in seen] == [0, 2, 0, 4, 6, 2, 4]
    assert graph.global_counters.steps == Counter(train=4, eval=3)


def test_metrics_are_weighted_means_of_one_task():
    graph, _ = host_graph(rows(5))
    plain = graph.add("plain", MetricNode(lambda n, x: x["data"]["id"].mean()))
    graph.add(
        "weighted", MetricNode(lambda n, x: (x["data"]["id"].mean(), len(x["data"]["id"])), transform=lambda m: -m)
    )
    graph.add("first", MetricNode(lambda n, x: (7, 1) if n.config["k"] in x["data"]["id"] else (float("nan"), 0)))
    task = Task(train=False, epochs=1, config={"k": 0})
    graph.run(Repeat([task], times=2))
    assert task.results == {"step": 0, "eval_plain": (0.5 + 2.5 + 4) / 3, "eval_weighted": -2, "eval_first": 7}
    assert plain.result == 7 / 3


def test_state_dicts_check_structure():
    saved = Repeat([Task(steps=3, tags="a"), print], 2).state_dict()
    Repeat([Task(steps=9, tags="a"), print], 5).load_state_dict(saved, dry_run=True)
    for other in ([Task(steps=3, tags="b"), print], [Task(train=False, steps=3, tags="a"), print], [print]):
        with pytest.raises(ResumeTaskFailed, match="a training task on a"):
            Repeat(other, 2).load_state_dict(saved)
    task = Task(steps=3)
    task.load_state_dict({**task.state_dict(), "steps_done": 2}, dry_run=True)
    assert task.steps_done == 0


@pytest.mark.parametrize(
    "make", [Task, lambda: Task(steps=1.5), lambda: Task(steps=1, total_steps=1), lambda: Repeat([], -1), Repeat]
)
def test_bad_lengths_are_refused(make):
    with pytest.raises(ValueError, match=r"steps|times"):
        make()


def test_events_pause_save_resume_and_stop(tmp_path):
    graph, seen = host_graph()
    events, steps_while_paused = global_shared_events, []

    def operator():
        events["save"].set()
        while not (tmp_path / "checkpoints" / "2").exists():
            threading.Event().wait(0.01)
        threading.Event().wait(0.1)
        steps_while_paused.append(len(seen))
        events["resume"].set()

    def control(node, x):
        if node.step == 2:
            events["pause"].set()
            threading.Thread(target=operator, daemon=True).start()
        if node.step == 5:
            events["stop"].set()

    graph.add("control", Node(control))
    graph.run([Task(steps=50), lambda g: pytest.fail("ran after the stop")], out_dir=tmp_path)
    assert (steps_while_paused, len(seen), saved_steps(tmp_path)) == ([2], 5, [2, 5])
    assert graph.interrupted is True
    assert not any(event.is_set() for event in events.values())
