"""A bf16 training step against transformers: a dense model, the same with LoRA, and a model with experts."""

import json
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from benchmarks.gpu.sizes import Sizes
from benchmarks.gpu.timing import random, seconds, show
from benchmarks.steppers import Workload, compare

# Dense bf16 FLOP/s, which is half of what NVIDIA lists with sparsity.
LISTED_PEAKS = {"NVIDIA H100 80GB HBM3": 989e12, "NVIDIA H200": 989e12, "NVIDIA A100-SXM4-80GB": 312e12}


def write_model(folder: Path, sizes: Sizes) -> None:
    """A config, and a tokenizer that only has to load: the rows are token ids already."""
    from tokenizers import Tokenizer, models

    (folder / "config.json").write_text(json.dumps(sizes.config()))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "0"}))
    tokens = {str(index): index for index in range(Workload.vocabulary)}
    Tokenizer(models.WordLevel(tokens, "0")).save(str(folder / "tokenizer.json"))


def race(title: str, sizes: Sizes, peers: Sequence[str], lora_rank: int | None = None) -> float:
    """The seconds of our step, in its last race."""
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), sizes)
        workload = Workload(folder, 1, sizes.length, "bfloat16", lora_rank, from_scratch=True)
        # In pairs: three copies of the weights and optimizer state, with activations, don't fit in 80 GB.
        for peer in peers:
            results = compare(workload, [peer, "easydel"], sizes.repeats)
            show(title, {name: result.seconds_per_step for name, result in results.items()})
    return results["easydel"].seconds_per_step


def show_rate(sizes: Sizes, step_seconds: float) -> None:
    import jax

    side, rate, kind = 2 * sizes.length, sizes.step_flops / step_seconds, jax.devices()[0].device_kind
    square = random(side, side)
    best = 2 * side**3 / seconds(partial(jax.jit(jax.numpy.dot), square, square), jax.block_until_ready, sizes.repeats)
    listed = f", and {rate / LISTED_PEAKS[kind]:.0%} of the listed peak" if kind in LISTED_PEAKS else ""
    print(f"  {rate / 1e12:.3g} TFLOP/s on {kind}: {rate / best:.0%} of one large product's rate{listed}.", flush=True)


def dense(sizes: Sizes) -> None:
    show_rate(sizes, race("Training step", sizes, sizes.peers))
    print("  Targets on an H100: 1.3x with Liger, 1.0x compiled, and 55% of the listed peak.", flush=True)


def lora(sizes: Sizes) -> None:
    race("Training step with LoRA", sizes, sizes.peers[:1], lora_rank=16)


def experts(sizes: Sizes) -> None:
    sparse = sizes.with_experts()
    show_rate(sparse, race("Training step with experts", sparse, sizes.peers[:1]))
