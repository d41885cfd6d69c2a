import os
import signal
import threading

import optax
import pytest

from easydel.core.hypergraph import (
    MetricNode,
    ModuleNode,
    Node,
    Repeat,
    ResumeTaskFailed,
    SaveCheckpointTask,
    Task,
    check_resume,
    global_shared_events,
    lock_run_folder,
)
from tests.hypergraph.toys import (
    Crash,
    Linear,
    Noisy,
    Tally,
    at,
    crash,
    host_graph,
    metrics,
    regression,
    rows,
    saved_steps,
    state_bytes,
)

pytestmark = pytest.mark.usefixtures("no_plot")


def test_a_broken_run_ends_bit_for_bit_like_an_unbroken_one(tmp_path):
    def run(folder, accident=None):
        graph = regression(rows(12), 2, net=Noisy(), optimizer=optax.adam(0.05), shuffle=True)
        graph.set_gradient_accumulate(2)
        graph.add("tally", Tally())
        graph.add("count", MetricNode(lambda n, x: x["tally"]))
        graph.add("accident", accident or Node())

        def halve(graph):
            graph["*/loss"].weight /= 2

        tasks = Repeat([Repeat([Task(steps=2)], 2), halve, Task(train=False, epochs=1)], 2)
        graph.run(tasks, out_dir=folder, seed=3, save_steps=3)
        return graph

    expected = run(tmp_path / "whole")
    with pytest.raises(Crash):
        run(tmp_path / "broken", at(5, crash))
    assert run(tmp_path / "broken", at(2, global_shared_events["stop"].set, train=False)).interrupted is True
    assert run(tmp_path / "broken", at(7, lambda: os.kill(os.getpid(), signal.SIGTERM))).interrupted == signal.SIGTERM
    graph = run(tmp_path / "broken")
    assert graph.interrupted is None and graph.global_counters == expected.global_counters
    assert state_bytes(graph) == state_bytes(expected)
    assert metrics(tmp_path / "broken") == metrics(tmp_path / "whole") and len(metrics(tmp_path / "whole")) == 10


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_finishes_the_step_saves_and_says_how_to_resume(number, tmp_path, caplog):
    graph, seen = host_graph()
    graph.add("signal", at(3, lambda: os.kill(os.getpid(), number)))
    handler = signal.getsignal(number)
    graph.run(Task(steps=9), out_dir=tmp_path)
    assert (graph.interrupted, len(seen), saved_steps(tmp_path)) == (number, 3, [3])
    assert f"{number.name} after step 3" in caplog.text and "again to resume" in caplog.text
    assert signal.getsignal(number) is handler


def trail(folder, tasks, **options):
    """Runs `tasks(call)`, and gives t for each training step, e for each evaluation step and c for each call."""
    graph, _ = host_graph()
    letters = []
    graph.add("letter", Node(lambda n, x: letters.append("t" if n.training else "e")))
    graph.run(tasks(lambda graph: letters.append("c")), out_dir=folder, **options)
    return "".join(letters)


def test_a_finished_run_does_nothing_and_a_longer_one_goes_on(tmp_path):
    def tasks(steps, times):
        return lambda call: [call, Repeat([Task(steps=steps), call], times), Task(train=False, steps=1)]

    assert trail(tmp_path, tasks(2, 2)) == "cttcttce"
    assert trail(tmp_path, tasks(2, 2)) == ""
    assert trail(tmp_path, tasks(3, 2), log_steps=5) == "tce"
    assert trail(tmp_path, tasks(3, 3)) == "tttce"
    assert trail(tmp_path, tasks(1, 1)) == ""


def test_a_finished_repeat_of_evaluations_stays_finished(tmp_path):
    def tasks(steps):
        return lambda call: [Task(steps=steps), Repeat([Task(train=False, steps=1)], 2), call]

    assert [trail(tmp_path, tasks(steps)) for steps in (1, 1, 2)] == ["teec", "", "teec"]


def test_a_checkpoint_saved_after_a_run_resumes_it(tmp_path):
    graph, _ = host_graph()
    graph.run(Task(steps=2))
    graph.save_checkpoint(tmp_path)
    graph, seen = host_graph()
    graph.run(Task(steps=3), resume_from=tmp_path)
    assert seen == [[4, 5]]
    graph, seen = host_graph()
    graph.resume_tags = "*/data"
    graph.run(Task(train=True, steps=1, tags="other"), resume_from=tmp_path)
    assert seen == [[4, 5]] and graph.global_counters.steps.total == 1


def test_what_a_skipped_function_changed_is_restored_or_named(tmp_path, caplog):
    def run(change):
        graph, seen = host_graph()
        graph.add("net", ModuleNode(Linear(), optimizer=optax.sgd(0.1)), tags="idle")
        graph.add("stop", at(1, global_shared_events["stop"].set))
        graph.run([change, Task(steps=2, tags="host")], out_dir=tmp_path / change.__name__)
        return seen

    def accumulate(graph):
        graph.set_gradient_accumulate(2)

    def slow_down(graph):
        graph["net"].optimizer = optax.sgd(0.01)

    assert run(accumulate) + run(accumulate) == [[0, 1, 2, 3], [4, 5, 6, 7]]
    assert "had changed" not in caplog.text
    run(slow_down)
    run(slow_down)
    assert "had changed its graph" in caplog.text and "was -0.1 and is now -0.01" in caplog.text


def test_a_save_from_inside_a_step_is_no_place_to_resume_from(tmp_path):
    graph, _ = host_graph()
    graph.add("save", at(2, graph.save_checkpoint))
    graph.add("crash", at(3, crash))
    with pytest.raises(Crash):
        graph.run(Task(steps=3), out_dir=tmp_path)
    assert host_graph()[0].load_checkpoint(tmp_path / "saved" / "1-all", strict=True)
    assert saved_steps(tmp_path) == [2]  # by the crash


def test_early_stopping_holds_after_a_resume(tmp_path):
    def tasks(call):
        return [Task(steps=9, every=[(2, [lambda graph: graph.end_task()])]), call]

    assert (trail(tmp_path, tasks), trail(tmp_path, tasks)) == ("ttc", "")


def test_resume_from_starts_after_the_task_that_saved(tmp_path):
    def tasks(call):
        return [Task(steps=1), call, SaveCheckpointTask(tmp_path / "saved"), Task(steps=2), call]

    assert trail(None, tasks) == "tcttc"
    assert trail(tmp_path / "run", tasks, resume_from=tmp_path / "saved") == "ttc"
    assert trail(tmp_path / "run", tasks, resume_from=tmp_path / "saved") == ""
    with pytest.raises(ResumeTaskFailed, match="a callable"):
        trail(None, lambda call: [Task(steps=5)], resume_from=tmp_path / "saved")


def test_resume_from_an_earlier_step_sets_later_ones_aside(tmp_path):
    trail(tmp_path, lambda call: Task(steps=3), save_steps=1)
    assert trail(tmp_path, lambda call: Task(steps=2), resume_from=tmp_path / "checkpoints" / "1") == "t"
    assert saved_steps(tmp_path) == [1, 2] == [line["step"] for line in metrics(tmp_path)]
    assert sorted(path.name for path in (tmp_path / "set_aside").iterdir()) == ["2", "3"]


@pytest.fixture(scope="module")
def adam_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("adam")
    regression(optimizer=optax.adam(0.1)).run(Task(steps=1), out_dir=folder)
    return folder


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": rows(9)}, r"data\.rows was 8 and is now 9"),
        ({"data": rows(seed=1)}, r"data\.content"),
        ({"batch_size": 2}, "batch_size was 4 and is now 2"),
        ({"net": lambda: Linear([1.0, 2.0])}, r"module\.w was 'float32\[3\]' and is now 'float32\[2\]'"),
        ({"optimizer": optax.sgd(0.1)}, r"optimizer.*mu\.w was"),
        ({"optimizer": optax.adam(0.2)}, "was -0.1 and is now -0.2"),
        ({"optimizer": optax.adam(0.1, b2=0.95)}, r"b2.* was 0.999 and is now 0.95"),
        ({"seed": 1}, "seed was 0 and is now 1"),
    ],
)
def test_a_changed_run_is_refused_with_the_difference(adam_run, change, message):
    options = {"optimizer": optax.adam(0.1), **change, "net": change.get("net", Linear)()}
    seed, before = options.pop("seed", 0), metrics(adam_run)
    with pytest.raises(ValueError, match=message):
        regression(**options).run(Task(steps=2), out_dir=adam_run, seed=seed)
    assert metrics(adam_run) == before and saved_steps(adam_run) == [1]


def test_fingerprints_are_compared_by_key(tmp_path):
    assert check_resume(tmp_path, {"a": 1}) is None
    trail(tmp_path, lambda call: Task(steps=2), fingerprint={"data": {"files": ("a", "b")}})
    assert check_resume(tmp_path, {"data": {"files": ["a", "b"]}}) == 2
    changed = {"data": {"files": ["a", "c"]}}
    for attempt in (
        lambda: check_resume(tmp_path, changed),
        lambda: trail(tmp_path, lambda c: [], fingerprint=changed),
    ):
        with pytest.raises(ValueError, match=r"data\.files\.1 was 'b' and is now 'c'"):
            attempt()


def test_two_runs_cannot_share_a_folder(tmp_path):
    errors = []

    def rival():
        try:
            trail(tmp_path, lambda call: Task(steps=1))
        except OSError as error:
            errors.append(str(error))

    with lock_run_folder(tmp_path):
        (thread := threading.Thread(target=rival)).start()
        thread.join()
        assert trail(tmp_path, lambda call: Task(steps=1)) == "t"
    assert "another run is using it" in errors[0]
    assert trail(tmp_path, lambda call: Task(steps=2)) == "t"
