"""Times `easydel validate`, as a whole process, against `python -c "import jax"`. The target is a ratio of 0.5."""

import argparse
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CONFIG = """\
model: {name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct}
loader: {dtype: bf16, param_dtype: fp32}
sharding: {axis_dims: [1, -1, 1, 1, 1]}
mixture:
  informs: [{data_files: chats.jsonl}]
trainer: {learning_rate: 1e-4, scheduler: cosine, max_training_steps: 100, lora: {rank: 16}}
"""


def seconds(command: list[str], environment: dict[str, str]) -> tuple[float, float]:
    """Wall-clock and CPU time."""
    used, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
    subprocess.run(command, env=environment, check=True, capture_output=True)
    wall, now = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    return wall, now.ru_utime + now.ru_stime - used.ru_utime - used.ru_stime


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", type=Path, help="default: a small SFT config")
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        config = args.config or Path(folder, "run.yaml")
        if not args.config:
            config.write_text(CONFIG)
        commands = {
            "easydel validate": [str(Path(sys.executable).with_name("easydel")), "validate", str(config)],
            "import jax": [sys.executable, "-c", "import jax"],
        }
        # Both sides get cached bytecode from a first, untimed run. Without it JAX's import is several times slower.
        environment = os.environ | {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": folder}
        rounds = [[seconds(command, environment) for command in commands.values()] for _ in range(args.repeats + 1)]
    ours, jax = (
        [statistics.median(clock) for clock in zip(*runs, strict=True)] for runs in zip(*rounds[1:], strict=True)
    )
    for name, (wall, cpu) in zip(commands, (ours, jax), strict=True):
        print(f"{name:<18}{wall:6.3f} s wall {cpu:6.3f} s CPU")
    print(f"{'ratio':<18}{ours[0] / jax[0]:6.2f}   wall {ours[1] / jax[1]:6.2f}   CPU (medians of {args.repeats})")


if __name__ == "__main__":
    main()
