"""Small graphs that the tests share, and a NumPy reference for the linear one."""

import io
import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from easydel.core.hypergraph import DatasetNode, HyperGraph, LossNode, ModuleNode, Node

W0 = np.array([0.5, -0.25, 1.0], np.float32)


def rows(count=8, seed=0):
    inputs = np.random.default_rng(seed).normal(size=(count, 3)).astype(np.float32)
    return [{"x": x, "y": np.float32(x @ [1, 2, -1]), "id": index} for index, x in enumerate(inputs)]


class Linear(nnx.Module):
    def __init__(self, w=W0):
        self.w = nnx.Param(jnp.asarray(w))

    def __call__(self, x):
        return x @ self.w[...]


class Noisy(nnx.Module):
    """Has all that a resume can get wrong: batch statistics and dropout."""

    def __init__(self):
        rngs, constant = nnx.Rngs(0), lambda value: lambda key, shape, dtype: jnp.asarray(np.full(shape, value, dtype))
        self.norm = nnx.BatchNorm(3, momentum=0.5, rngs=rngs)
        self.drop = nnx.Dropout(0.25, rngs=rngs)
        self.out = nnx.Linear(3, 1, kernel_init=constant(0.5), rngs=rngs)

    def __call__(self, x):
        return self.out(self.drop(self.norm(x)))[:, 0]


def squared_error(node, x):
    return ((x["net"] - x["data"]["y"]) ** 2).sum(), len(x["net"])


def regression(data=None, batch_size=4, *, net=None, optimizer=None, shuffle=False, graph=None, **module_options):
    graph = graph or HyperGraph()
    graph.verbose = False
    graph.add("data", DatasetNode(rows() if data is None else data, batch_size, shuffle))
    net, optimizer = net or Linear(), optimizer or optax.sgd(0.1)
    graph.add("net", ModuleNode(net, lambda n, x: n.module(x["data"]["x"]), optimizer, **module_options))
    graph.add("loss", LossNode(squared_error))
    return graph


def host_graph(data=None, batch_size=2, shuffle=False, **options):
    """A graph with nothing to compile, and the list of the ids that it has seen at each step."""
    graph, seen = HyperGraph(), []
    graph.verbose = False
    graph.add("data", DatasetNode(rows() if data is None else data, batch_size, shuffle, **options))
    graph.add("spy", Node(lambda n, x: seen.append(np.asarray(x["data"]["id"]).tolist())))
    return graph, seen


def loss_and_gradient(w, batch):
    x, y = (np.array([row[key] for row in batch], np.float64) for key in "xy")
    return np.mean((x @ w - y) ** 2), 2 * x.T @ (x @ w - y) / len(batch)


def descend(batches, rate=0.1):
    """The weights after plain gradient descent in float64, and the loss before each update."""
    w, losses = W0.astype(np.float64), []
    for batch in batches:
        loss, gradient = loss_and_gradient(w, batch)
        w, losses = w - rate * gradient, [*losses, loss]
    return w, losses


def weight(graph, uid="*/net"):
    return np.array(graph[uid].module.w[...])


def state_bytes(graph):
    return [np.asarray(leaf).tobytes() for leaf in jax.tree.leaves(graph["*/net"].state_dict())]


def metrics(folder):
    return [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]


def saved_steps(folder):
    return sorted(int(path.name) for path in (folder / "checkpoints").iterdir())


def flip_a_bit_of(array, checkpoint):
    """Changes the array where Orbax stores it as plain bytes, with no checksum: any shard of over 1 KiB."""
    part = np.asarray(array).tobytes()[-64:]
    (path,) = (path for path in checkpoint.rglob("d/*") if part in path.read_bytes())
    data = bytearray(path.read_bytes())
    data[data.index(part)] ^= 1
    path.write_bytes(data)


class Holder(Node):
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Crash(Exception): ...


class Tally(Node):
    """Counts steps within a task, and within an epoch."""

    in_task = in_epoch = 0

    def prepare(self):
        self.in_task = 0

    def epoch_start(self):
        self.in_epoch = 0

    def forward_impl(self, x):
        self.in_task, self.in_epoch = self.in_task + 1, self.in_epoch + 1
        return 100 * self.in_task + self.in_epoch

    def state_dict(self):
        return {"counts": (self.in_task, self.in_epoch)}

    def load_state_dict(self, state):
        self.in_task, self.in_epoch = state["counts"]


def at(step, action, train=True):
    return Node(lambda n, x: n.training == train and n.step == step and action())


def crash():
    raise Crash


class Terminal(io.StringIO):
    def isatty(self):
        return True
