"""Step time against batch size, and memory over 1,000 steps, on small Llamas with random weights.

python -m benchmarks.scaling
"""

import tempfile
from pathlib import Path

import psutil

from benchmarks.steppers import Workload, compare
from easydel.core.hypergraph import HyperGraph, Task
from easydel.infra.elarge_model import load_settings
from easydel.trainers.preparation import prepare
from easydel.trainers.step.assembly import assemble
from tests.trainers import tiny


def step_times(folder: Path) -> None:
    model = tiny.write_model(folder / "wide", hidden_size=256, intermediate_size=768, num_hidden_layers=4)
    for batch in (2, 4, 8, 16):
        seconds = compare(Workload(str(model), batch, 256), ["easydel"], steps=5)["easydel"].seconds_per_step
        print(f"batch {batch:2} x 256 tokens: {seconds:.3f} s a step, {1000 * seconds / batch:.1f} ms a row")


def memory(folder: Path) -> None:
    settings = load_settings(tiny.config(folder, tiny.write_model(folder / "tiny"), tiny.chats(200)))
    graph = assemble(prepare(settings))
    graph.verbose = False

    def show(graph: HyperGraph) -> None:
        print(f"step {graph.global_counters.steps['train']:4}: {psutil.Process().memory_info().rss / 1e6:.0f} MB")

    graph.run([Task(train=True, steps=1000, tags="train", every=[(200, show)])], out_dir=folder / "run")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        step_times(Path(scratch))
        memory(Path(scratch))
