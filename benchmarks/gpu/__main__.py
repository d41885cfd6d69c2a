"""Everything that needs a GPU, in one command with no network and random weights: `python -m benchmarks.gpu`.

It runs the kernel suite on the device, then times the kernels and three training steps against their peers. Each stage
has a process of its own, and one that is unfinished after eight minutes is stopped and reported.
It needs the full stack with the `cuda` extra, pytest, transformers, PEFT, liger-kernel, and PyTorch built for CUDA.
"""

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from benchmarks.gpu import training
from benchmarks.gpu.kernels import kernels
from benchmarks.gpu.sizes import TINY, Sizes

STAGE_SECONDS = 470
ROOT = Path(__file__).resolve().parents[2]
STAGES = {"kernels": kernels, "training": training.dense, "lora": training.lora, "experts": training.experts}


def run_together(commands: list[list[str]]) -> bool:
    """Whether all succeeded in time. None outlives this call, nor does a worker that it started."""
    deadline = time.monotonic() + STAGE_SECONDS
    start = partial(subprocess.Popen, cwd=ROOT, start_new_session=True)
    processes = [start([sys.executable, "-m", *command]) for command in commands]
    try:
        statuses = [process.wait(max(deadline - time.monotonic(), 0)) for process in processes]
        return not any(statuses)
    except subprocess.TimeoutExpired:
        print("Out of time.", flush=True)
        return False
    finally:
        for process in processes:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()


def missing_parts() -> list[str]:
    needed = "pytest", "jax_triton", "torch", "transformers", "peft", "liger_kernel"
    missing = [name for name in needed if not importlib.util.find_spec(name)]
    probes = {"a GPU for JAX": "import jax; jax.devices('gpu')", "a GPU for PyTorch": "import torch; torch.cuda.init()"}
    probe = partial(subprocess.run, capture_output=True)
    return missing + [name for name, code in probes.items() if probe([sys.executable, "-c", code]).returncode]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--dry-run", action="store_true", help="tiny sizes on the CPU, to check this script")
    parser.add_argument("--stage", choices=STAGES, help="time one stage only, with no deadline")
    args = parser.parse_args()
    sizes, started = TINY if args.dry_run else Sizes(), time.monotonic()
    os.environ.update(
        JAX_PLATFORMS="cpu" if args.dry_run else "cuda,cpu", XLA_PYTHON_CLIENT_PREALLOCATE="false", HF_HUB_OFFLINE="1"
    )
    if args.stage:
        STAGES[args.stage](sizes)
        return 0
    if not args.dry_run and (missing := missing_parts()):
        parser.exit(1, f"error: this benchmark needs {', '.join(missing)}. --dry-run checks it on a CPU.\n")

    stages = {"suite": [["pytest", "-q", f"tests/kernels/test_{name}.py"] for name in sizes.suites]}
    stages |= {name: [["benchmarks.gpu", "--stage", name, *["--dry-run"] * args.dry_run]] for name in STAGES}
    with tempfile.TemporaryDirectory() as cache:
        os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", cache)  # Our step runs twice, and compiles once.
        failed = [name for name, commands in stages.items() if not run_together(commands)]
    print(f"\n{'Failed: ' + ', '.join(failed) if failed else 'Finished'} after {time.monotonic() - started:.0f} s.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
