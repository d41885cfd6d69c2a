import subprocess
import sys

import optax
import pytest

from easydel.core.hypergraph import (
    DatasetNode,
    ElasticLauncher,
    ExecutableGraph,
    GradScaler,
    HyperGraph,
    LossNode,
    MetricNode,
    ModuleNode,
    Node,
    Task,
)
from tests.hypergraph.toys import Linear, regression, rows


@pytest.fixture
def graph():
    graph = HyperGraph()
    for name, tags in (("all", "*"), ("data", "train"), ("data", "val"), ("head", ["train", "a"])):
        graph.add(name, Node(), tags=tags)
    return graph


@pytest.mark.parametrize(
    ("query", "uids"),
    [
        (["train"], ["*/all", "train/data"]),
        ([["a", "train"]], ["*/all", "train/data", "train,a/head"]),
        (["a", "train"], ["*/all", "train/data", "train,a/head"]),
        (["a"], ["*/all"]),
        (["*"], ["*/all", "train/data", "val/data", "train,a/head"]),
        (["a,train/head", "val/data"], ["val/data", "train,a/head"]),
    ],
)
def test_a_node_is_selected_when_all_its_tags_are_asked_for(graph, query, uids):
    assert [node.uid for node in graph.select_nodes(*query)] == uids


def test_look_up_and_removal(graph):
    assert graph["a,train/head"] is graph["head"] is graph.nodes["train,a/head"]
    assert isinstance(egraph := graph.select_egraph("val"), ExecutableGraph)
    assert egraph["data"] is graph["val/data"]
    graph.remove("val")
    graph.remove("a,train/head")
    assert list(graph.nodes) == ["*/all", "train/data"]
    assert "train/data" in graph and "val/data" not in graph


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g: g["train/dta"], "nearest are .*train/data"),
        (lambda g: g["data"], "train/data.*val/data"),
        (lambda g: g.add("a/b", Node()), "name"),
        (lambda g: g.add("x", Linear()), "ModuleNode"),
        (lambda g: g.add("x", Node(), tags=[]), "tags"),
        (lambda g: g.add("head", Node(), tags="a,train"), "already has"),
        (lambda g: g.remove("test"), "selects no node"),
        (lambda g: g.select_nodes("*/none"), "selects no node"),
        (lambda g: g.select_egraph("*"), "'train/data' and 'val/data' share a name"),
        (lambda g: g.run(Task(epochs=1, tags="a")), "no DatasetNode"),
        (lambda g: Task(False, steps=1), "train= and steps= by name"),
        (lambda g: Task(steps=1, every=(2, [print])), "list of pairs"),
        (lambda g: g.run(["train"]), "task list"),
        (lambda g: g.run([], seed=-1), "seed"),
        (lambda g: g.run([], save_steps=2), "out_dir"),
        (lambda g: g.run([], out_dir="gs://bucket/run"), "mounted"),
        (lambda g: g.run([], out_dir="gs://bucket/run", nproc_per_node=2), "mounted"),
        (lambda g: ElasticLauncher().launch(["true"], "gs://bucket/run"), "mounted"),
        (lambda g: g.save_checkpoint("gs://bucket/weights"), "save_to .* mounted"),
        (lambda g: g.load_checkpoint(123), "resume_from must be a path"),
        (lambda g: g.add("step", MetricNode()), "another name"),
        (lambda g: g.init_grad_scaler(GradScaler(), init_scale=4), "not both"),
        (lambda g: (g.add("again", g["train/data"]), g.select_egraph("train")), "'train/data' and '.*again' are one"),
        (lambda g: g.set_gradient_accumulate(0), "at least 1"),
        (lambda g: g.init_autocast(autocast_dtype="int8"), "autocast_dtype"),
        (lambda g: g.init_grad_scaler("yes"), "grad_scaler"),
        (lambda g: GradScaler(backoff_factor=2), "backoff_factor"),
        (lambda g: g.print_forward_output("nobody"), "nobody"),
        (lambda g: g.backup_source_files("missing.py"), "missing.py"),
        (lambda g: g.save_checkpoint(), "nowhere"),
        (lambda g: g.end_task(), "no task is running"),
        (lambda g: g["head"].forward(), "has not run"),
        (lambda g: ModuleNode(Linear(), optimizer=optax.adam), "optimizer"),
    ],
)
def test_mistakes_are_named(graph, mistake, message):
    with pytest.raises(ValueError, match=message):
        mistake(graph)


def test_settings_for_no_scaler_get_a_warning(graph, caplog):
    graph.init_grad_scaler(False)
    assert not caplog.text
    graph.init_grad_scaler(init_scale=4)
    assert "unused" in caplog.text and not graph.is_grad_scaler_enabled()


def test_a_task_that_selects_nothing_fails_before_any_task_runs():
    graph, ran = HyperGraph(), []
    graph.add("spy", Node(lambda n, x: ran.append(1)), tags="train")
    with pytest.raises(ValueError, match=r"'trian'.*selects no node.*train/spy"):
        graph.run([Task(steps=1, tags="train"), Task(steps=1, tags="trian")])
    assert not ran


@pytest.mark.parametrize("traced", [False, True])
def test_cycles_and_unknown_names_name_the_nodes(traced):
    graph = HyperGraph()
    graph.add("a", Node(lambda n, x: x["b"], traced=traced))
    with pytest.raises(ValueError, match=r"'a' reads 'b'.*\['a'\]"):
        graph.run(Task(steps=1))
    graph.add("b", Node(lambda n, x: x["a"], traced=traced))
    with pytest.raises(ValueError, match="cycle: a -> b -> a"):
        graph.run(Task(steps=1))


def test_a_host_node_between_traced_nodes_is_refused_with_the_cure():
    graph = regression()
    graph.add("middle", Node(lambda n, x: x["net"] * 2))
    graph.add("second", LossNode(lambda n, x: x["middle"].sum()))
    with pytest.raises(ValueError, match=r"'middle' reads the traced node 'net'.*traced=True"):
        graph.run(Task(steps=1))


def test_a_traced_node_may_not_override_update():
    class Eager(LossNode):
        def update(self): ...

    with pytest.raises(ValueError, match=r"overrides update.*host Node"):
        HyperGraph().add("loss", Eager())


def test_a_loss_must_be_scalar():
    graph = regression()
    graph.add("rows", LossNode(lambda n, x: x["net"]))
    with pytest.raises(ValueError, match=r"'rows' must give a scalar.*\(4,\)"):
        graph.run(Task(steps=1))


def test_node_narrows_a_task_to_what_it_reads():
    graph, ran = HyperGraph(), []
    graph.add("data", DatasetNode(rows(), 2))
    graph.add("ids", Node(lambda n, x: x["data"]["id"]))
    total = graph.add("total", Node(lambda n, x: int(x["ids"].sum())))
    graph.add("other", Node(lambda n, x: ran.append(1)))
    graph.run([Task(total, steps=1), Task(node="total", steps=1), Task(graph.select_egraph("*/total"), steps=1)])
    assert total.forward() == 4 + 5 and not ran
    assert graph.edges == {"*/total": {"*/ids"}, "*/ids": {"*/data"}}


def test_importing_starts_no_device_and_loads_no_slow_library():
    check = (
        "import sys, easydel.core.hypergraph, jax._src.xla_bridge as bridge;"
        "print(bridge.backends_are_initialized(), "
        "{'orbax', 'matplotlib', 'tensorboardX', 'grain', 'wandb', 'tqdm', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", check], text=True).strip() == "False set()"
