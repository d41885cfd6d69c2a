import os
import subprocess
import sys
from pathlib import Path


def test_on_eight_virtual_devices(tmp_path):
    command = [sys.executable, "-m", "tests.hypergraph.on_a_mesh", str(tmp_path)]
    env = {**os.environ, "JAX_NUM_CPU_DEVICES": "8"}
    done = subprocess.run(command, env=env, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
