import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

from easydel.core.hypergraph import (
    DatasetNode,
    GradScaler,
    HyperGraph,
    LossNode,
    MetricNode,
    ModuleNode,
    Node,
    Repeat,
    Task,
)
from tests.hypergraph.toys import (
    W0,
    Linear,
    Noisy,
    descend,
    loss_and_gradient,
    metrics,
    regression,
    rows,
    state_bytes,
    weight,
)

pytestmark = pytest.mark.usefixtures("no_plot")


def close(actual, expected, rtol=1e-5):
    np.testing.assert_allclose(actual, expected, rtol=rtol, atol=1e-7)


@pytest.mark.parametrize(("batch_size", "accumulation"), [(6, 1), (2, 3)])
def test_training_matches_float64_descent(batch_size, accumulation, tmp_path):
    data, net = rows(9), Linear()
    graph = regression(data, batch_size, net=net, learning_rate=lambda count: 1 / (count + 1))
    graph.set_gradient_accumulate(accumulation)
    graph.run([Task(epochs=1), check := Task(train=False, epochs=1)], out_dir=tmp_path)
    expected, losses = descend([data[:6], data[6:]])
    close(net.w[...], expected)
    first, second, evaluation = metrics(tmp_path)
    close([first["loss"], second["loss"]], losses)
    close(first["grad_norm"], np.linalg.norm(loss_and_gradient(W0, data[:6])[1]))
    assert (first["learning_rate"], second["learning_rate"]) == (1, 0.5)
    close(evaluation["eval_loss"], loss_and_gradient(expected, data)[0])
    assert evaluation == check.results and evaluation["step"] == 2


def test_each_loss_is_normalised_by_its_own_count_over_the_micro_batches():
    data = rows(10)
    masks = {"a": [1, 0, 0, 0, 0] + [1] * 5, "b": [0] * 5 + [1, 1, 0, 0, 0], "none": [0] * 10}
    graph = regression([{**row, **{k: mask[row["id"]] for k, mask in masks.items()}} for row in data], 5)
    graph.remove("*/loss")
    for key, factor in (("a", 1), ("b", 0.25), ("none", 1)):

        def masked(node, x, key=key):
            return ((x["net"] - x["data"]["y"]) ** 2 * x["data"][key]).sum(), x["data"][key].sum()

        graph.add(key, LossNode(masked, weight=factor))
    graph.set_gradient_accumulate(2)
    graph.run(task := Task(steps=1))
    (a, grad_a), (b, grad_b) = loss_and_gradient(W0, data[:1] + data[5:]), loss_and_gradient(W0, data[5:7])
    close(weight(graph), W0 - 0.1 * (grad_a + 0.25 * grad_b))
    assert task.results == pytest.approx({"step": 1, "loss": a + 0.25 * b, "a": a, "b": b, "none": 0}, rel=1e-5)


def test_modules_have_their_own_optimizers_and_frozen_ones_pass_gradients_on():
    graph = HyperGraph()
    scale = lambda n, x: n.module.w[...] * x[{"frozen": "first", "last": "frozen"}[n.name]]  # noqa: E731
    graph.add("first", ModuleNode(Linear(2.0), lambda n, x: n.module.w[...], optax.sgd(0.5), clip_grad=1.0))
    graph.add("frozen", ModuleNode(Linear(3.0), scale))
    graph.add("last", ModuleNode(Linear(5.0), scale, optax.adam(0.25)))
    graph.add("loss", LossNode(lambda n, x: x["last"]))
    graph.run(Task(steps=1))
    close([weight(graph, name) for name in ("first", "frozen", "last")], [2 - 0.5, 3, 5 - 0.25])


def test_shared_and_cloned_weights_survive_donation():
    net = Linear()
    mine, graph = net.w.get_raw_value(), regression(net=net)
    graph.add("view", ModuleNode(net, lambda n, x: n.module.w[...].sum()))
    graph.add("target", ModuleNode(target := nnx.clone(net), lambda n, x: n.module.w[...], keep=True))
    graph.add("pull", LossNode(lambda n, x: x["view"]))
    graph.add("live", MetricNode(lambda n, x: net.w.get_raw_value()))
    graph.run([Task(steps=1), lambda g: nnx.update(target, nnx.state(net)), Task(steps=2)])
    close(mine, W0)
    close(graph["*/target"].forward(), W0 - 0.1 * (loss_and_gradient(W0, rows()[:4])[1] + 1))
    graph.add("rival", ModuleNode(net, optimizer=optax.sgd(1)))
    with pytest.raises(ValueError, match="'net' and 'rival' both optimize"):
        graph.run(Task(steps=1))


def test_trainable_filters_and_modules_as_outputs():
    class Head(nnx.Param): ...

    net = Linear()
    net.head = Head(jnp.asarray(np.float32(2)))
    graph = HyperGraph()
    graph.add("net", ModuleNode(net, optimizer=optax.sgd(1.0), trainable=Head))
    graph.add("loss", LossNode(lambda n, x: x["net"].head[...] * x["net"].w[...].sum()))
    graph.run(Task(steps=1))
    close([net.head[...], *net.w[...]], [2 - W0.sum(), *W0])


def test_batch_statistics_follow_each_micro_batch_and_rest_in_evaluation():
    graph = regression(net=(net := Noisy()))
    graph.set_gradient_accumulate(2)
    graph.run([Task(steps=1), Task(train=False, steps=1)])
    x = np.array([row["x"] for row in rows()])
    close(net.norm.mean[...], 0.25 * x[:4].mean(0) + 0.5 * x[4:].mean(0))


def test_dropout_differs_by_step_micro_batch_and_seed_and_only_while_training():
    graph, masks = HyperGraph(), []
    net = Linear()
    net.drop = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    node = graph.add("net", ModuleNode(net, lambda n, x: n.module.drop(jnp.ones((1, 64))), optax.sgd(0.1)))
    graph.add("loss", LossNode(lambda n, x: x["net"].sum()))
    graph.add("spy", Node(lambda n, x: masks.extend(map(tuple, np.asarray(x["net"]).tolist()))))
    graph.set_gradient_accumulate(2)
    for seed, steps in ((0, 2), (1, 1), (0, 1)):
        graph.global_counters.steps["train"] = 0
        graph.run(Task(steps=steps), seed=seed)
    assert len(set(masks[:6])) == 6 and masks[6:] == masks[:2] and set(masks[0]) == {0, 2}
    node.dropout = False
    graph.run([Task(steps=1), Task(train=False, steps=1)])
    assert masks[8:] == [(1,) * 64] * 3


def test_a_linen_module_trains_through_the_bridge():
    dense = linen.Dense(1, use_bias=False, kernel_init=lambda *_: jnp.asarray(W0[:, None]))
    net = nnx.bridge.ToNNX(dense, rngs=nnx.Rngs(0)).lazy_init(np.ones((1, 3), np.float32))
    graph = regression()
    graph.remove("*/net")
    graph.add("net", ModuleNode(net, lambda n, x: n.module(x["data"]["x"])[:, 0], optax.sgd(0.1)))
    graph.run(Task(steps=1))
    close(net.kernel[...][:, 0], descend([rows()[:4]])[0])


def test_host_nodes_run_before_per_micro_batch_or_once_after_with_live_weights():
    graph, calls = regression(batch_size=2), []

    def before(node, x):
        calls.append(("before", x["data"]["id"].tolist()))
        return {"shift": float(weight(graph)[0]), "notes": ["stays", "here"]}

    graph.add("before", Node(before))
    graph.add("shifted", Node(lambda n, x: x["net"] + x["before"]["shift"], traced=True))
    graph.add(
        "after", Node(lambda n, x: calls.append((x["data"]["id"].tolist(), x["shifted"], x["loss"], weight(graph))))
    )
    graph.set_gradient_accumulate(2)
    graph.run(Task(steps=1))
    first, second, (ids, shifted, loss, live) = calls
    assert (first, second, ids) == (("before", [0, 1]), ("before", [2, 3]), [0, 1, 2, 3])
    close(shifted, [row["x"] @ W0 + W0[0] for row in rows()[:4]])
    close(live, descend([rows()[:4]])[0])
    close(loss, descend([rows()[:4]])[1][0])
    assert graph["*/loss"].forward() == loss
    with pytest.raises(ValueError, match="keep=True"):
        graph["*/net"].forward()


def test_one_trace_and_one_compilation_per_task_and_shape(compilations):
    graph, traces = regression(rows(10), optimizer=optax.adam(0.1)), []
    graph.add("spy", Node(lambda n, x: traces.append((n.training, len(x["net"]))), traced=True))
    graph.add("error", MetricNode(lambda n, x: np.abs(np.asarray(x["net"]) - x["data"]["y"]).mean()))

    def reweigh(graph):
        graph["*/loss"].weight *= 0.5

    for seed in (0, 1):
        graph.run(Repeat([Task(epochs=2), reweigh, Task(train=False, steps=3), Task(epochs=1)], times=3), seed=seed)
    assert traces == [(True, 4), (True, 2), (False, 4), (False, 2)]
    assert sum("hypergraph_step" in name for name in compilations) == 4
    assert len(compilations) <= 5  # The other one makes the optimizer's state.
    traces.clear()
    graph.set_gradient_accumulate(2)
    graph.run(Task(steps=1))
    assert traces == [(True, 4)]


def test_a_config_that_a_trace_read_is_not_stale():
    graph = HyperGraph()
    node = graph.add("value", Node(lambda n, x: n.config["k"] * n.step, traced=True, keep=True))
    graph.run([Task(steps=1, config={"k": 2}), Task(steps=1, config={"k": 5})])
    assert node.forward() == 10


def test_large_outputs_are_returned_only_to_their_readers():
    graph = regression()
    graph.add("large", Node(lambda n, x: jnp.tile(x["net"], 100_000), traced=True))
    graph.add("mean_loss", MetricNode(lambda n, x: x["loss"]))
    batch = {"data": {"x": np.ones((4, 3), np.float32), "y": np.ones(4, np.float32)}}
    assert "400000" not in graph.lower(Task(steps=1), batch).as_text()
    name = "large"
    reader = graph.add("reader", Node(lambda n, x: len(x[name])))
    graph.run(Task(steps=1))
    assert reader.forward() == 400_000


@pytest.mark.parametrize(("accumulation", "gradient_buffers"), [(1, 1), (3, 2)])
def test_the_step_updates_weights_and_optimizer_state_in_place(accumulation, gradient_buffers):
    size, graph = 512 * 512 * 4, HyperGraph()
    graph.add("data", DatasetNode([]))
    net = Linear()
    net.w.set_raw_value(jax.ShapeDtypeStruct((512, 512), np.float32, sharding=net.w[...].sharding))
    graph.add("net", ModuleNode(net, lambda n, x: n.module(x["data"]), optax.adamw(0.1), clip_grad=1.0))
    graph.add("loss", LossNode(lambda n, x: ((x["net"] ** 2).sum(), 2)))
    graph.set_gradient_accumulate(accumulation)
    memory = graph.lower(Task(steps=1), {"data": np.ones((2, 512), np.float32)}).compile().memory_analysis()
    assert memory.alias_size_in_bytes >= 3 * size
    assert memory.temp_size_in_bytes < (gradient_buffers + 0.5) * size


def test_a_non_finite_gradient_changes_nothing_and_repeats_end_the_run(caplog, tmp_path):
    data = [{**row, "x": row["x"] * (np.nan if row["id"] in (2, 6, 8, 10) else 1)} for row in rows(14)]
    graph, states = regression(data, 2, net=Noisy(), optimizer=optax.adam(0.1)), []
    graph.add("spy", Node(lambda n, x: states.append(state_bytes(graph))))
    with pytest.raises(FloatingPointError, match="3 steps in a row, up to step 6"):
        graph.run(Task(steps=6), out_dir=tmp_path)
    assert states[0] == states[1] != states[2] == states[3] == states[5]
    assert "step 2 has a non-finite gradient" in caplog.text
    assert [line["loss"] is None for line in metrics(tmp_path)] == [False, True, False, True, True, True]


def test_small_updates_add_up_in_bfloat16_weights():
    graph = HyperGraph()
    graph.verbose = False
    graph.add("net", ModuleNode(Linear(np.ones((), jnp.bfloat16)), lambda n, x: n.module.w[...], optax.adam(1e-5)))
    graph.add("loss", LossNode(lambda n, x: x["net"]))
    graph.run(Task(steps=1000))
    assert weight(graph).dtype == jnp.bfloat16
    assert weight(graph) == np.float32(0.99).astype(jnp.bfloat16)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_stochastic_rounding_adds_them_up_on_average_and_keeps_no_remainder(dtype):
    graph, net = HyperGraph(), Linear(np.ones(4096, dtype))
    graph.verbose = False
    graph.add("net", ModuleNode(net, lambda n, x: n.module.w[...], optax.sgd(1e-4), stochastic_rounding=True))
    graph.add("loss", LossNode(lambda n, x: x["net"].sum()))
    graph.run(Task(steps=100))
    assert weight(graph).dtype == dtype and len(set(weight(graph))) > 2
    assert weight(graph).astype(float).mean() == pytest.approx(0.99, abs=4e-4)  # four standard errors in bfloat16
    assert sum(map(len, state_bytes(graph))) < 2 * 4096 + 64


def test_a_bfloat16_sum_of_gradients_loses_no_micro_batch():
    """Rounded to the nearest, a sum of 600 equal parts would stop growing at about 256 of them."""
    graph, net = HyperGraph(), Linear(np.zeros(1024, jnp.bfloat16))
    graph.verbose = False
    graph.set_gradient_accumulate(600)
    graph.add("net", ModuleNode(net, lambda n, x: n.module.w[...], optax.sgd(1.0), stochastic_rounding=True))
    graph.add("loss", LossNode(lambda n, x: x["net"].sum()))
    graph.run(Task(steps=1))
    assert weight(graph).astype(float).mean() == pytest.approx(-1, abs=0.01)


def test_autocast_computes_in_the_narrow_type_over_float32_weights():
    graph, seen = regression(graph=HyperGraph(autocast_enabled=True, autocast_dtype="bf16")), []
    graph.add("probe", ModuleNode(Linear(), lambda n, x: seen.extend([n.module.w[...].dtype, x["data"]["x"].dtype])))
    graph.add("reader", Node(lambda n, x: seen.extend([x["net"].dtype, x["data"]["y"].dtype]), traced=True))
    graph.run(Task(steps=1))
    assert graph.is_autocast_enabled() and not graph.is_grad_scaler_enabled()
    assert seen == [jnp.bfloat16, jnp.bfloat16, np.float32, np.float32] and weight(graph).dtype == np.float32
    close(weight(graph) - W0, descend([rows()[:4]])[0] - W0, rtol=0.03)


def test_float16_skips_backs_off_and_grows(caplog, tmp_path):
    """The gradient is 1, so it overflows at any scale from 65,536."""

    def run(steps):
        graph = HyperGraph(True, jnp.float16, GradScaler(init_scale=2.0**19, growth_interval=2))
        graph.add("net", ModuleNode(Linear(1.0), lambda n, x: n.module.w[...], optax.sgd(0.125)))
        graph.add("loss", LossNode(lambda n, x: x["net"]))
        graph.run(Task(steps=steps), out_dir=tmp_path)
        return graph

    caplog.set_level(logging.INFO, "easydel")
    run(5)
    graph = run(8)
    assert [np.log2(line["loss_scale"]) for line in metrics(tmp_path)] == [19, 18, 17, 16, 15, 15, 16, 15]
    assert weight(graph) == 1 - 3 * 0.125 and graph.grad_scaler.get_scale() == 2**15
    assert "step 7 overflowed" in caplog.text
    assert HyperGraph(True, "float16").is_grad_scaler_enabled()


def test_a_forward_that_bypasses_its_node_gets_a_warning(caplog):
    graph, net = HyperGraph(), Linear()
    graph.add("net", ModuleNode(net, lambda n, x: net.w[...].sum(), optax.sgd(0.1)))
    graph.add("loss", LossNode(lambda n, x: x["net"]))
    graph.run(Task(steps=1))
    assert "node.module" in caplog.text
