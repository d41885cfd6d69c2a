"""An image classifier on scikit-learn's digits, with `train` and `val` tags.

python examples/hypergraph/digits.py [OUT_DIR]
"""

import sys

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

from easydel.core.hypergraph import DatasetNode, HyperGraph, LossNode, MetricNode, ModuleNode, Repeat, Task


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(1, 16, kernel_size=(3, 3), rngs=rngs)
        self.norm = nnx.BatchNorm(16, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.2, rngs=rngs)
        self.head = nnx.Linear(8 * 8 * 16, 10, rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        features = nnx.relu(self.norm(self.conv(images[..., None])))
        return self.head(self.dropout(features.reshape(len(images), -1)))


def cross_entropy(node, x):
    losses = optax.softmax_cross_entropy_with_integer_labels(x["net"], x["data"]["label"])
    return losses.sum(), len(losses)


def accuracy(node, x):
    correct = np.asarray(x["net"]).argmax(-1) == x["data"]["label"]
    return correct.mean(), len(correct)


def main(out_dir: str | None = None) -> float:
    digits = load_digits()
    rows = [{"image": image / 16, "label": label} for image, label in zip(digits.images, digits.target, strict=True)]
    rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]
    net = Classifier(nnx.Rngs(0))

    graph = HyperGraph()
    graph.add("data", DatasetNode(rows[:1440], batch_size=32, shuffle=True), tags="train")
    graph.add("data", DatasetNode(rows[1440:], batch_size=119), tags="val")
    graph.add("net", ModuleNode(net, forward=lambda n, x: n.module(x["data"]["image"]), optimizer=optax.adam(3e-3)))
    graph.add("loss", LossNode(forward=cross_entropy))
    graph.add("accuracy", MetricNode(forward=accuracy))

    validate = Task(train=False, epochs=1, tags="val")
    graph.run(Repeat([Task(train=True, epochs=2, tags="train"), validate], times=4), out_dir=out_dir)
    return validate.results["eval_accuracy"]


if __name__ == "__main__":
    print(f"validation accuracy: {main(*sys.argv[1:]):.1%}")
