import importlib.util
import sys
import time

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from easydel.core.hypergraph import MetricNode, Task, Tracker
from easydel.core.hypergraph.tracking.trackers import TensorBoard
from tests.hypergraph.toys import Terminal, descend, host_graph, metrics, regression, rows


def counting_graph():
    graph, _ = host_graph(size=("rows", lambda batch: len(batch["id"])))
    graph.verbose = True
    graph.add("first", MetricNode(lambda n, x: x["data"]["id"][0]))
    return graph


def test_the_run_folder_shows_each_step_once_after_a_rewind(tmp_path):
    regression().run(Task(steps=3), out_dir=tmp_path, save_steps=2)
    with open(tmp_path / "metrics.jsonl", "a") as file:
        file.write('{"step": 4, "lo')
    regression().run(Task(steps=4), out_dir=tmp_path, resume_from=tmp_path / "checkpoints" / "2")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert [event.step for event in events] == [line["step"] for line in metrics(tmp_path)] == [1, 2, 3, 4]
    np.testing.assert_allclose([event.value for event in events], descend([rows()[:4], rows()[4:]] * 2)[1], rtol=1e-5)
    assert (tmp_path / "loss.png").read_bytes().startswith(b"\x89PNG")


def test_tensorboard_reads_long_names_and_late_steps_and_gets_no_value_beyond_float32(tmp_path):
    name, steps = "é" * 100, [0, 127, 128, *range(2**40, 2**40 + 40)]
    (board := TensorBoard(tmp_path)).start([])
    for index, step in enumerate(steps):
        board.log({"step": step, name: -index / 4, "nan": np.nan, "infinite": -np.inf, "huge": 1e39})
    board.finish()
    reader = EventAccumulator(str(tmp_path / "tensorboard"))
    assert reader.Reload().Tags()["scalars"] == [name] and reader.file_version == 2
    assert [(event.step, event.value) for event in reader.Scalars(name)] == [(s, -i / 4) for i, s in enumerate(steps)]
    assert abs(reader.Scalars(name)[0].wall_time - time.time()) < 600


class Recorder(Tracker):
    def start(self, history):
        self.calls = [[line["step"] for line in history]]

    def log(self, line):
        self.calls.append(dict(line))

    def finish(self):
        self.calls.append("finish")


def test_a_tracker_gets_the_history_then_each_line_and_is_finished(tmp_path, no_plot):
    def run(steps, **options):
        graph, _ = host_graph()
        graph.add("first", MetricNode(lambda n, x: 1 / (4 - n.step) and x["data"]["id"][0]))
        graph.run([Task(steps=steps), Task(train=False, steps=1)], trackers=[recorder], **options)

    recorder = Recorder()
    run(1)
    assert recorder.calls == [[], {"step": 1, "first": 0}, {"step": 1, "eval_first": 0}, "finish"]
    run(2, out_dir=tmp_path)
    with pytest.raises(ZeroDivisionError):
        run(4, out_dir=tmp_path)
    assert recorder.calls == [[1, 2, 2], {"step": 3, "first": 4}, "finish"]
    with pytest.raises(ValueError, match="start, log and finish"):
        counting_graph().run([], trackers=[print])


def test_log_steps_and_plain_lines(tmp_path, capsys, no_plot):
    counting_graph().run([Task(name="fit", steps=4), Task(train=False, epochs=1)], out_dir=tmp_path, log_steps=2)
    lines, shown = metrics(tmp_path), capsys.readouterr().err
    assert all(line.pop("rows_per_second") > 0 for line in lines[:2])
    assert lines == [{"step": 2, "first": 2}, {"step": 4, "first": 6}, {"step": 4, "eval_first": 3}]
    assert "fit step 4/4  first 6" in shown and "eval at step 4  eval_first 3" in shown
    assert "\r" not in shown and "\x1b" not in shown


def test_a_terminal_gets_a_bar(monkeypatch):
    monkeypatch.setattr(sys, "stderr", Terminal())
    counting_graph().run(Task(epochs=2))
    assert "100%" in sys.stderr.getvalue() and "8/8" in sys.stderr.getvalue()


def test_print_forward_output(capsys):
    graph = regression()
    graph.print_forward_output("net", every=2, total=1)
    graph.print_forward_output("loss", tags="other")
    graph.run([Task(train=False, steps=2, tags="a"), Task(steps=4, tags="a")])
    label, values = capsys.readouterr().out.split(":")
    expected = [row["x"] @ descend([rows()[:4]])[0] for row in rows()[4:]]
    assert label == "step 2 net"
    np.testing.assert_allclose(np.array(values.strip(" []\n").split(), float), expected, atol=1e-5)


def test_backup_source_files(tmp_path, monkeypatch, no_plot):
    project = tmp_path / "project"
    (project / "parts").mkdir(parents=True)
    for name in ("train.py", "helper.py", "parts/used.py", "data.bin"):
        (project / name).write_text(f"# {name}")
    spec = importlib.util.spec_from_file_location("used", project / "parts" / "used.py")
    monkeypatch.setitem(sys.modules, "used", importlib.util.module_from_spec(spec))
    graph, _ = host_graph()
    graph.backup_source_files(str(project / "train.py"))
    graph.run(Task(steps=1), out_dir=project / "run")
    copies = sorted(path.read_text() for path in (project / "run" / "source").rglob("*.*"))
    assert copies == ["# helper.py", "# parts/used.py", "# train.py"]


def test_weights_and_biases_offline(tmp_path, monkeypatch, no_plot):
    import wandb

    for name in ("CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    settings = wandb.Settings(x_disable_stats=True, x_disable_meta=True, x_disable_machine_info=True, console="off")
    summaries = []
    tasks = [Task(steps=3), lambda graph: summaries.append(dict(wandb.run.summary))]
    try:
        counting_graph().run(
            tasks, out_dir=tmp_path, wandb={"mode": "offline", "project": "tests", "settings": settings}
        )
    finally:
        wandb.teardown()
    assert (summaries[0]["step"], summaries[0]["first"]) == (3, 4)
    (log,) = (tmp_path / "wandb").glob(f"offline-run-*/run-{(tmp_path / 'wandb_id').read_text()}.wandb")
    assert b"rows_per_second" in log.read_bytes()


def test_missing_wandb_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(ImportError, match=r"easydel-hypergraph\[wandb\]"):
        counting_graph().run(Task(steps=1), wandb=True)
