"""JAX's devices are fixed when it starts, so a check on a mesh runs in a child process."""

import os
import subprocess
import sys
from pathlib import Path


def run_on_eight(module, *arguments, optimized=True):
    """Runs a module as a program, with eight virtual devices."""
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "8"}
    if not optimized:
        environment["XLA_FLAGS"] = "--xla_backend_optimization_level=0"
    command = [sys.executable, "-m", module, *arguments]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
