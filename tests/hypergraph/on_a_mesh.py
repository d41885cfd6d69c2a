"""Checks that need eight devices. test_mesh.py runs this module in a process that has them."""

import sys
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

from easydel.core.hypergraph import HyperGraph, MetricNode, ModuleNode, Task
from easydel.core.hypergraph.tracking.trackers import LossPlot
from tests.hypergraph.toys import Linear, Noisy, descend, flip_a_bit_of, metrics, regression, rows, weight


class Wide(Linear):
    """The linear model with each weight split into 8 equal parts, which makes it 8 times as quick to learn."""

    def __init__(self, mesh, spec):
        super().__init__(jax.device_put(np.tile(Linear().w[...] / 8, (8, 1)), NamedSharding(mesh, spec)))

    def __call__(self, x):
        return x @ self.w[...].sum(0)


def devices_auto_is_data_parallel():
    data = rows(19)  # The last batch doesn't divide.
    graph = regression(data, 8)
    graph.set_gradient_accumulate(2)
    graph.add("error", MetricNode(lambda n, x: ((np.asarray(x["net"]) - x["data"]["y"]) ** 2).mean()))
    graph.run(task := Task(epochs=1))
    expected, losses = descend([data[:16], data[16:]])
    np.testing.assert_allclose(weight(graph), expected, rtol=1e-5)
    np.testing.assert_allclose(task.results["error"], np.mean(losses), rtol=1e-5)
    assert len(graph["net"].module.w[...].devices()) == 8


def batch_statistics_and_dropout_ignore_the_mesh():
    results = []
    for devices in ("cpu:3", 4):
        graph = regression(net=(net := Noisy()))
        graph.run(Task(steps=2), devices=devices)
        results.append(np.concatenate([np.asarray(net.norm.var[...]), np.asarray(net.out.kernel[...])[:, 0]]))
    np.testing.assert_allclose(*results, rtol=1e-5)


def state_follows_the_weights_and_resumes_on_another_mesh(folder):
    data = rows(16)
    layouts = [
        (jax.make_mesh((8,), ("fsdp",), (AxisType.Auto,)), P("fsdp"), None, (1, 3)),
        (
            jax.make_mesh((2, 2), ("dp", "tp"), (AxisType.Explicit,) * 2, devices=jax.devices()[:4]),
            P("tp"),
            P("dp"),
            (4, 3),
        ),
    ]
    for steps, (mesh, spec, batch_spec, shard) in enumerate(layouts, 1):
        graph = HyperGraph(mesh=mesh, batch_spec=batch_spec, grad_scaler=True)
        regression(data, 8, net=Wide(mesh, spec), optimizer=optax.sgd(0.1 / 8, momentum=0.0), graph=graph)
        graph.run(Task(steps=2 * steps), out_dir=folder)
        arrays = [array for array in jax.tree.leaves(graph["net"].state_dict()) if array.ndim]
        assert [array.addressable_shards[0].data.shape for array in arrays] == [shard] * 2
    losses = descend([data[:8], data[8:]] * 2)[1]
    np.testing.assert_allclose([line["loss"] for line in metrics(folder)], losses, rtol=1e-5)


def digests_are_checked_on_another_mesh(folder):
    values = np.random.default_rng(0).normal(size=(16, 512)).astype(np.float32)

    def holding(array, shape, spec):
        mesh = jax.make_mesh(shape, ("a", "b"), (AxisType.Auto,) * 2)
        graph = HyperGraph(mesh=mesh)
        graph.add("net", ModuleNode(Linear(jax.device_put(array, NamedSharding(mesh, spec)))))
        return graph

    holding(values, (4, 2), P("a")).save_checkpoint(folder)
    (graph := holding(0 * values, (2, 4), P("b", "a"))).load_checkpoint(folder, strict=True)
    np.testing.assert_array_equal(weight(graph), values)
    flip_a_bit_of(values, folder)
    with pytest.raises(ValueError, match="has changed since it was written"):
        graph.load_checkpoint(folder)


if __name__ == "__main__":
    LossPlot.finish = lambda self: None
    devices_auto_is_data_parallel()
    batch_statistics_and_dropout_ignore_the_mesh()
    state_follows_the_weights_and_resumes_on_another_mesh(Path(sys.argv[1]))
    digests_are_checked_on_another_mesh(Path(sys.argv[1]) / "flipped")
