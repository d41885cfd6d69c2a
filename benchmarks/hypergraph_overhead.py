"""HyperGraph's time per step, as a ratio to a hand-written jitted loop on the same model, data and optimizer.

Both draw shuffled batches. The hand-written loop does nothing more: it never reads a loss and has no non-finite guard.
HyperGraph also checks each gradient, and writes metrics.jsonl and TensorBoard events for every step.
"""

import argparse
import statistics
import tempfile
import time
import timeit

import jax
import numpy as np
import optax
from flax import nnx

from easydel.core.hypergraph import DatasetNode, HyperGraph, LossNode, ModuleNode, Repeat, Task


def build_model(width: int) -> nnx.Module:
    rngs = nnx.Rngs(0)
    return nnx.Sequential(*(part for _ in range(4) for part in (nnx.Linear(width, width, rngs=rngs), nnx.relu)))


def squared_error(prediction: jax.Array, target: jax.Array) -> jax.Array:
    return ((prediction - target) ** 2).mean()


class HandWrittenLoop:
    def __init__(
        self, width: int, columns: dict[str, np.ndarray], batch_size: int, optimizer: optax.GradientTransformation
    ):
        graphdef, params = nnx.split(build_model(width))
        leaves, structure = jax.tree.flatten(params)  # Plain lists are the cheapest arguments that jit takes.

        def step(state, batch):
            def loss(leaves):
                return squared_error(nnx.merge(graphdef, structure.unflatten(leaves))(batch["x"]), batch["y"])

            value, grads = jax.value_and_grad(loss)(state[0])
            updates, slots = optimizer.update(grads, state[1], state[0])
            return (optax.apply_updates(state[0], updates), slots), value

        def batches():
            rng = np.random.default_rng(0)
            while True:
                for rows in rng.permutation(len(columns["x"])).reshape(-1, batch_size):
                    yield {name: column[rows] for name, column in columns.items()}

        self.step, self.state = jax.jit(step, donate_argnums=0), (leaves, optimizer.init(leaves))
        self.batches = batches()

    def run(self, steps: int) -> None:
        for _ in range(steps):
            self.state, _ = self.step(self.state, next(self.batches))
        jax.block_until_ready(self.state)


def random_columns(batch_size: int, width: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal((batch_size * 50, width), np.float32) for name in "xy"}


def rows_in_a_step(width: int, optimizer: optax.GradientTransformation, size: int = 1024) -> int:
    """The target is for a step of about 10 ms, and machines differ twofold in what that holds."""
    loop = HandWrittenLoop(width, random_columns(size, width), size, optimizer)
    seconds = statistics.median(timeit.repeat(lambda: loop.run(20), repeat=15, number=1)) / 20
    return 64 * max(1, round(size * 0.010 / seconds / 64))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=int, default=256)
    parser.add_argument("--batch-size", type=int, help="by default, what makes a hand-written step take about 10 ms")
    parser.add_argument("--steps", type=int, default=80, help="per round")
    parser.add_argument("--rounds", type=int, default=41)
    args = parser.parse_args()

    optimizer = optax.adamw(1e-4)
    size = args.batch_size or rows_in_a_step(args.width, optimizer)
    columns = random_columns(size, args.width)
    loop = HandWrittenLoop(args.width, columns, size, optimizer)

    graph = HyperGraph()
    graph.verbose = False
    graph.add("data", DatasetNode(columns, batch_size=size, shuffle=True))
    graph.add("net", ModuleNode(build_model(args.width), lambda n, x: n.module(x["data"]["x"]), optimizer))
    graph.add("loss", LossNode(lambda n, x: squared_error(x["net"], x["data"]["y"])))

    # The two take turns, so a change in the machine's load falls on both. The first round compiles.
    marks: list[float] = []

    def mark(graph: HyperGraph) -> None:
        marks.append(time.perf_counter())

    turns = [mark, Task(steps=args.steps), mark, lambda graph: loop.run(args.steps), mark]
    with tempfile.TemporaryDirectory() as out_dir:
        graph.run(Repeat(turns, times=args.rounds + 1), devices=1, out_dir=out_dir)
    ours, theirs = np.diff(np.reshape(marks, (-1, 3))[1:]).T / args.steps * 1e3
    low, ratio, high = statistics.quantiles(ours / theirs, n=4)
    print(f"hand-written loop  {np.median(theirs):.2f} ms per step of {size} rows")
    print(f"HyperGraph         {np.median(ours):.2f} ms per step")
    print(f"overhead           {ratio - 1:+.1%} (median of the rounds; quartiles {low - 1:+.1%}, {high - 1:+.1%})")


if __name__ == "__main__":
    main()
