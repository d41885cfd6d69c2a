"""Everything that needs a GPU, in one command with no network and random weights: `python -m benchmarks.gpu`.

It runs the kernel suite on the device, then times attention, the loss, the norm and a training step against their
peers. Each stage has a process of its own, and what is unfinished after eight minutes is stopped and reported.
It needs the full stack with the `cuda` and `triton` extras, pytest, transformers, and PyTorch built for CUDA.
"""

import argparse
import importlib.util
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.steppers import Workload, compare

DEADLINE_SECONDS = 470
ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Sizes:
    """Llama 3.2 1B on one row of 4,096 tokens."""

    length: int = 4096
    layers: int = 16
    width: int = 2048
    mlp: int = 8192
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128_256
    repeats: int = 10
    suites: tuple[str, ...] = ("attention", "loss", "rms_norm", "grouped_matmul")
    peers: tuple[str, ...] = ("torch", "torch-compiled")

    @property
    def dim(self) -> int:
        return self.width // self.heads

    @property
    def step_flops(self) -> int:
        """Of the products that a step needs: forward and backward, half of attention's square, nothing recomputed."""
        layer = self.width * (2 * self.width + 2 * self.kv_heads * self.dim + 3 * self.mlp + self.length)
        return 6 * self.length * (self.layers * layer + self.vocabulary * self.width)


TINY = Sizes(160, 1, 32, 64, 4, 2, 300, repeats=2, suites=("rms_norm",), peers=("torch",))


def seconds(call: Callable[[], Any], wait: Callable[[Any], Any], repeats: int) -> float:
    """Per call: the median of three runs of `repeats` calls, with one wait after each run."""
    wait(call())
    runs = []
    for _ in range(3):
        started = time.perf_counter()
        for _ in range(repeats):
            result = call()
        wait(result)
        runs.append((time.perf_counter() - started) / repeats)
    return statistics.median(runs)


def random(*shape: int) -> Any:
    import jax

    return jax.random.normal(jax.random.key(shape[-1]), shape, "bfloat16")


def time_gradients(sizes: Sizes, function: Callable[..., Any], arrays: tuple, **traced: Any) -> float | str:
    """Seconds for forward plus backward, or the reason that this kernel can't run here."""
    import jax

    def both(arrays: tuple, traced: dict) -> Any:
        out, pull_back = jax.vjp(partial(function, **traced), *arrays)
        return out, pull_back(out)

    try:
        return seconds(partial(jax.jit(both), arrays, traced), jax.block_until_ready, sizes.repeats)
    except (ValueError, ImportError) as error:
        return str(error)


def time_torch_attention(sizes: Sizes) -> float:
    import torch

    device = "cuda" if torch.cuda.is_available() else "cpu"
    q, k, v = (
        torch.randn(1, heads, sizes.length, sizes.dim, dtype=torch.bfloat16, device=device, requires_grad=True)
        for heads in (sizes.heads, sizes.kv_heads, sizes.kv_heads)
    )

    def both() -> Any:
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return torch.autograd.grad(out, (q, k, v), out.detach())

    return seconds(both, lambda gradients: gradients[0][0, 0, 0, 0].item(), sizes.repeats)


def show(title: str, timings: dict[str, float | str]) -> None:
    """A table of times, and of speed relative to the first row."""
    print(f"\n{title}")
    peer = next(iter(timings.values()))
    for name, timing in timings.items():
        if isinstance(timing, str):
            print(f"  {name:<28}not run: {timing}", flush=True)
        else:
            ratio = "" if isinstance(peer, str) else f"{peer / timing:8.2f}x"
            print(f"  {name:<28}{timing * 1e3:9.3f} ms{ratio}", flush=True)


def kernels(sizes: Sizes) -> None:
    import jax.numpy as jnp

    from easydel.kernels import attention, linear_cross_entropy, rms_norm
    from easydel.kernels._loss import reference

    qkv = tuple(random(1, sizes.length, heads, sizes.dim) for heads in (sizes.heads, sizes.kv_heads, sizes.kv_heads))
    documents = 1 + jnp.arange(sizes.length)[None] * 4 // sizes.length
    choices = {
        "cudnn": {"mechanism": "cudnn"},
        "triton": {"platform": "triton"},
        "blockwise": {"mechanism": "blockwise"},
    }
    timings: dict[str, float | str] = {"PyTorch SDPA": time_torch_attention(sizes)}
    for suffix, ids in ("", None), (", four documents", documents):
        for name, choice in choices.items():
            timings[name + suffix] = time_gradients(sizes, partial(attention, **choice), qkv, segment_ids=ids)
    show("Causal attention, forward and backward", timings)

    def fused(platform: str, *arrays: Any, labels: Any) -> Any:
        return linear_cross_entropy(*arrays, labels, platform=platform)[0]

    hidden, labels = random(sizes.length, sizes.width), jnp.arange(sizes.length) % sizes.vocabulary
    head = hidden, random(sizes.vocabulary, sizes.width) * 0.02
    losses: dict[str, Callable[..., Any]] = {
        "plain": lambda *arrays, labels: -reference.token_logprobs(*arrays, labels).sum(),
        **{platform: partial(fused, platform) for platform in ("jax", "triton")},
    }
    show("Loss", {name: time_gradients(sizes, loss, head, labels=labels) for name, loss in losses.items()})
    norm = hidden, random(sizes.width)
    show(
        "RMS norm", {name: time_gradients(sizes, partial(rms_norm, platform=name), norm) for name in ("jax", "triton")}
    )


def write_model(folder: Path, sizes: Sizes) -> None:
    """A config, and a tokenizer that only has to load: the rows are token ids already."""
    from tokenizers import Tokenizer, models

    config = {
        "model_type": "llama",
        "architectures": ["LlamaForCausalLM"],
        "num_hidden_layers": sizes.layers,
        "hidden_size": sizes.width,
        "intermediate_size": sizes.mlp,
        "num_attention_heads": sizes.heads,
        "num_key_value_heads": sizes.kv_heads,
        "vocab_size": sizes.vocabulary,
        "max_position_embeddings": sizes.length,
        "tie_word_embeddings": True,
        "eos_token_id": 0,
    }
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "0"}))
    Tokenizer(models.WordLevel({str(i): i for i in range(Workload.vocabulary)}, "0")).save(
        str(folder / "tokenizer.json")
    )


def training(sizes: Sizes) -> None:
    import jax

    side = 2 * sizes.length
    square = random(side, side)
    rate = 2 * side**3 / seconds(partial(jax.jit(jax.numpy.dot), square, square), jax.block_until_ready, sizes.repeats)
    print(f"\nMatrix-product rate of {jax.devices()[0].device_kind}: {rate / 1e12:.3g} TFLOP/s in bf16", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), sizes)
        workload = Workload(folder, batch=1, length=sizes.length, dtype="bfloat16", from_scratch=True)
        # In pairs: three copies of the weights and optimizer state, with activations, don't fit in 80 GB.
        for peer in sizes.peers:
            results = compare(workload, [peer, "easydel"], sizes.repeats)
            show("Training step", {name: result.seconds_per_step for name, result in results.items()})
            share = sizes.step_flops / results["easydel"].seconds_per_step / rate
            target = "1.3" if peer == "torch" else "1.0"
            print(f"  {share:.0%} of the matrix-product rate. Targets on an H100: {target}x, 50%.", flush=True)


STAGES = {"kernels": kernels, "training": training}


def run_together(commands: list[list[str]], deadline: float) -> bool:
    """Whether all succeeded in time. None outlives this call, nor does a worker that it started."""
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
    missing = [name for name in ("pytest", "jax_triton", "torch", "transformers") if not importlib.util.find_spec(name)]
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
        failed = [name for name, commands in stages.items() if not run_together(commands, started + DEADLINE_SECONDS)]
    print(f"\n{'Failed: ' + ', '.join(failed) if failed else 'Finished'} after {time.monotonic() - started:.0f} s.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
