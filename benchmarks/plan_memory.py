"""`easydel plan` against the peak memory of `easydel train`, on a Llama with random weights.

python -m benchmarks.plan_memory

Virtual devices share a process, so a device's memory is its share of what the run holds beyond a tiny model's.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.trainers import tiny
from tests.trainers.scale import runs

SIZES = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 6, "vocab_size": 16000}
CASES = {"one device": (1, 2, 512), "fsdp=4": (4, 4, 256)}  # devices, rows, tokens in a row


def write_run(folder: Path, rows: int, length: int, **sizes: int) -> list[str]:
    model = tiny.write_tokenizer(folder / "model")
    (model / "config.json").write_text(json.dumps(tiny.LLAMA | sizes))
    config = runs.write_config(folder, model, total_batch_size=rows, max_length=length, max_training_steps=2)
    return [config, "model.from_scratch=true"]


def peak_bytes(arguments: list[str], devices: int) -> int:
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)}
    run = subprocess.Popen([*runs.EASYDEL, "train", *arguments], env=environment, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(run.pid, 0)
    if status:
        sys.exit("training failed")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def compare(folder: Path, name: str, devices: int, rows: int, length: int) -> None:
    run = write_run(folder / "large", rows, length, **SIZES)
    command = [*runs.EASYDEL, "plan", *run, "--devices", str(devices), "--json"]
    planned = json.loads(subprocess.check_output(command))["bytes_per_device"]
    overhead = peak_bytes(write_run(folder / "tiny", rows, length), devices)
    measured = (peak_bytes(run, devices) - overhead) / devices
    print(f"{name}: planned {planned / 1e6:.0f} MB, measured {measured / 1e6:.0f} MB, ratio {planned / measured:.2f}")


if __name__ == "__main__":
    for name, case in CASES.items():
        with tempfile.TemporaryDirectory() as scratch:
            compare(Path(scratch), name, *case)
