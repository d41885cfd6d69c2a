"""`train` from Python in two real processes, on loopback."""

import json
import subprocess
import sys

import pytest

from tests.trainers.scale import runs

SCRIPT = """
import sys

from easydel.core.hypergraph import ElasticLauncher

config, folder, name = sys.argv[1:]
if (launcher := ElasticLauncher(nproc_per_node=2, tee="3")).needs_workers:
    sys.exit(launcher.launch([sys.executable, *sys.argv], folder))
launcher.join()

import jax

from easydel.modules import load_model
from easydel.trainers import Callback, train


class SecondStops(Callback):
    def on_step(self, step, metrics):
        return step == 2 and jax.process_index() == 1

    def on_save(self, step, path):
        assert (path / "graph.json").is_file()


model = load_model(name, sharding={})
first = train(config, model=model, callbacks=[SecondStops()])
assert first.step == 2 and first.stopped_by and len(first.history) == 2, first
assert train(config, model=model).step == 4
"""


@pytest.mark.slow
def test_a_sharded_model_is_copied_and_one_process_stops_both(tmp_path, models, alone):
    config = runs.write_config(tmp_path, "unnamed", max_training_steps=4)
    (tmp_path / "config.json").write_text(
        json.dumps(json.loads((tmp_path / "config.json").read_text()) | {"model": {}})
    )
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, script, config, tmp_path / "run", models("dense")]
    done = subprocess.run(command, env=runs.environment(1), capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    runs.assert_same_run(tmp_path / "run", alone("dense", max_training_steps=4).folder)
