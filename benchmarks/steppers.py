"""Training steps of this stack and of its PyTorch peers, each in a process of its own, taking turns.

`compare(workload, sides, steps)` starts one worker per side. A worker makes a step, reports and waits, so only one
is ever busy, and a change in the machine's load falls on all sides alike.
"""

import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

LEARNING_RATE = 1e-5
PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


@dataclass(frozen=True)
class Workload:
    """AdamW with clipping on full rows of random tokens, every one a target."""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    batch: int = 2
    length: int = 512
    dtype: str = "float32"
    """The compute dtype; parameters are float32."""
    lora_rank: int | None = None
    from_scratch: bool = False
    """Random weights from the model's config.json."""
    vocabulary: int = 256
    """Tokens are drawn below this id."""


@dataclass
class Result:
    first_step_seconds: float
    """From the start of the process to the end of step 1."""
    step_seconds: list[float]
    losses: list[float]
    peak_bytes: int
    """Of the accelerator if there is one, else the process's peak resident set."""

    @property
    def seconds_per_step(self) -> float:
        return statistics.median(self.step_seconds)


def compare(workload: Workload, sides: Sequence[str], steps: int) -> dict[str, Result]:
    """Times `steps` steps after the first. The sides are "easydel", "torch", "torch-liger", "torch-compiled"."""
    workers: dict[str, subprocess.Popen[str]] = {}
    results = {}

    def report(side: str) -> dict[str, Any]:
        line = workers[side].stdout.readline()
        if not line:
            raise RuntimeError(f"The {side} worker ended with status {workers[side].wait()}.")
        return json.loads(line)

    try:
        for side in sides:
            started = time.perf_counter()
            command = [sys.executable, __file__, side, json.dumps(asdict(workload)), str(steps + 1)]
            environment = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", **os.environ}
            workers[side] = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
            )
            first = report(side)
            results[side] = Result(time.perf_counter() - started, [], [first["loss"]], first["peak"])
        for _ in range(steps):
            for side, result in results.items():
                started = time.perf_counter()
                print(file=workers[side].stdin, flush=True)
                done = report(side)
                result.step_seconds.append(time.perf_counter() - started)
                result.losses.append(done["loss"])
                result.peak_bytes = done["peak"]
    finally:
        for worker in workers.values():
            worker.kill()
            worker.wait()
    return results


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


Done = Callable[[float, int], None]


def _easydel(workload: Workload, rows: list[list[int]], steps: int, done: Done) -> None:
    import jax

    from easydel.core.hypergraph import Task
    from easydel.infra.elarge_model import load_settings
    from easydel.trainers.preparation import prepare
    from easydel.trainers.step.assembly import assemble

    with tempfile.TemporaryDirectory() as cache:
        config = {
            "model": {"name_or_path": workload.model, "from_scratch": workload.from_scratch},
            "loader": {"dtype": workload.dtype},
            "mixture": {"informs": [{"data_files": [{"input_ids": row} for row in rows]}], "cache_dir": cache},
            "trainer": {
                "total_batch_size": workload.batch,
                "max_length": workload.length,
                "max_training_steps": steps,
                "learning_rate": LEARNING_RATE,
                "scheduler": "none",
                "weight_decay": 0.0,
                "clip_grad": 1.0,
                "shuffle_train_dataset": False,
                "lora": workload.lora_rank and {"rank": workload.lora_rank, "alpha": 2 * workload.lora_rank},
            },
        }
        graph = assemble(prepare(load_settings(config)))
        graph.verbose = False

        def after_step(graph: Any) -> None:
            loss = float(graph["*/objective"].forward())
            jax.block_until_ready(jax.tree.leaves(graph["*/model"].module))
            done(loss, (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use") or peak_resident_bytes())

        graph["*/objective"].keep = True
        graph.run([Task(train=True, steps=steps, tags="train", every=[(1, [after_step])])])


def _torch(workload: Workload, rows: list[list[int]], steps: int, done: Done, side: str) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    options = {"dtype": torch.float32, "attn_implementation": "sdpa"}
    if workload.from_scratch:
        with torch.device(device):
            model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(workload.model), **options)
    else:
        model = AutoModelForCausalLM.from_pretrained(workload.model, **options).to(device)
    if side == "torch-liger":
        from transformers.integrations.liger import apply_liger_kernel

        apply_liger_kernel(model, {})  # as the Trainer does for `use_liger_kernel`
    if rank := workload.lora_rank:
        from peft import LoraConfig, get_peft_model

        model = get_peft_model(model, LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=PROJECTIONS))
    model.train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=LEARNING_RATE, weight_decay=0.0, fused=True)
    forward = torch.compile(model) if side == "torch-compiled" else model
    for batch in torch.tensor(rows, device=device).split(workload.batch):
        with torch.autocast(device, torch.bfloat16, enabled=workload.dtype == "bfloat16"):
            loss = forward(input_ids=batch, labels=batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        done(loss.item(), torch.cuda.max_memory_allocated() if device == "cuda" else peak_resident_bytes())


def _work(side: str, workload: Workload, steps: int) -> None:
    import random

    # Libraries may print; the reports keep the real standard output to themselves.
    reports = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    def done(loss: float, peak: int) -> None:
        print(json.dumps({"loss": loss, "peak": peak}), file=reports, flush=True)
        if not sys.stdin.readline():
            sys.exit()

    draw = random.Random(0)
    rows = [draw.choices(range(workload.vocabulary), k=workload.length) for _ in range(steps * workload.batch)]
    if side == "easydel":
        _easydel(workload, rows, steps, done)
    else:
        _torch(workload, rows, steps, done, side)


if __name__ == "__main__":
    # This folder's file names must not hide installed packages.
    sys.path.remove(str(Path(__file__).resolve().parent))
    _work(sys.argv[1], Workload(**json.loads(sys.argv[2])), int(sys.argv[3]))
