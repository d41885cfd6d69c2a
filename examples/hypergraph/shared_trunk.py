"""Two tasks that take turns to train one trunk: naming a digit, and telling how much ink it has.

python examples/hypergraph/shared_trunk.py [OUT_DIR]
"""

import sys

import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

from easydel.core.hypergraph import DatasetNode, HyperGraph, LossNode, MetricNode, ModuleNode, Repeat, Task


def main(out_dir: str | None = None) -> dict[str, float]:
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.data))
    pixels = (digits.data[order] - digits.data.mean(axis=0)) / 16
    ink = pixels.sum(axis=1)
    columns = {"pixels": pixels, "digit": digits.target[order], "ink": (ink - ink.mean()) / ink.std()}
    train = {name: column[:1440] for name, column in columns.items()}
    val = {name: column[1440:] for name, column in columns.items()}
    rngs = nnx.Rngs(0)

    def head(width: int) -> ModuleNode:
        return ModuleNode(nnx.Linear(128, width, rngs=rngs), lambda n, x: n.module(x["trunk"]), optax.adam(3e-3))

    def digit_loss(node, x):
        return optax.softmax_cross_entropy_with_integer_labels(x["digit"], x["data"]["digit"]).mean()

    graph = HyperGraph()
    graph.add("data", DatasetNode(train, batch_size=48, shuffle=True), tags="train")
    graph.add("data", DatasetNode(val, batch_size=119), tags="val")
    # Tagged "*", the trunk and its optimizer are in every task. A head is only in the tasks that have its tag.
    trunk = nnx.Sequential(nnx.Linear(64, 128, rngs=rngs), nnx.relu)
    graph.add("trunk", ModuleNode(trunk, lambda n, x: n.module(x["data"]["pixels"]), optax.adam(3e-3)))
    graph.add("digit", head(10), tags="digit")
    graph.add("digit_loss", LossNode(digit_loss), tags="digit")
    graph.add("ink", head(1), tags="ink")
    graph.add("ink_loss", LossNode(lambda n, x: ((x["ink"][:, 0] - x["data"]["ink"]) ** 2).mean(), weight=0.5), "ink")
    right = MetricNode(lambda n, x: np.asarray(x["digit"]).argmax(-1) == x["data"]["digit"])
    graph.add("accuracy", right, tags=["digit", "val"])

    turns = [Task(name=tag, steps=10, tags=["train", tag]) for tag in ("digit", "ink")]
    validate = Task(train=False, epochs=1, tags=["val", "digit", "ink"])
    graph.run([Repeat(turns, times=25), validate], out_dir=out_dir, log_steps=100)
    return validate.results


if __name__ == "__main__":
    print(main(*sys.argv[1:]))
