import re
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
def test_the_dry_run_reaches_every_stage():
    command = [sys.executable, "-m", "benchmarks.gpu", "--dry-run"]
    done = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for row in "PyTorch SDPA", "blockwise, four documents", "plain", "ragged_dot", "torch", "easydel":
        assert re.search(rf"^  {row} +[\d.]+ ms +[\d.]+x$", done.stdout, re.MULTILINE), row
    assert all(f"Training step{kind}\n" in done.stdout for kind in ("", " with LoRA", " with experts"))
    assert "not run: platform 'triton' needs a GPU" in done.stdout
