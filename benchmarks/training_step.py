"""Our training step against transformers with PyTorch (fused AdamW, SDPA), in alternation.

python -m benchmarks.training_step [--lora RANK] [--batch 4 --length 1024]
"""

import argparse
import os
import tempfile
import time

from benchmarks.report import table
from benchmarks.steppers import Workload, compare


def matrix_rates() -> list[float]:
    """The best float32 FLOP/s that JAX and PyTorch each reach on one large matrix product."""
    import jax
    import torch

    size = 3072
    ours, theirs = jax.numpy.ones((size, size)), torch.ones(size, size)
    product = jax.jit(jax.numpy.matmul)
    seconds = []
    for run in [lambda: product(ours, ours).block_until_ready(), lambda: theirs @ theirs] * 4:
        started = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - started)
    return [2 * size**3 / min(seconds[side::2]) for side in (0, 1)]


def flops_per_token(model: str, length: int) -> float:
    """Of a dense gated decoder's forward and backward pass. Only the causal half of attention counts."""
    from transformers import AutoConfig

    c = AutoConfig.from_pretrained(model)
    queries, keys = c.num_attention_heads * c.head_dim, c.num_key_value_heads * c.head_dim
    layer = c.hidden_size * (2 * queries + 2 * keys + 3 * c.intermediate_size) + queries * length
    return 6 * (c.num_hidden_layers * layer + c.vocab_size * c.hidden_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=Workload.model)
    parser.add_argument("--batch", type=int, default=Workload.batch)
    parser.add_argument("--length", type=int, default=Workload.length)
    parser.add_argument("--lora", type=int, metavar="RANK")
    parser.add_argument("--once", action="store_true", help="start each side once, so time no second start")
    parser.add_argument("--steps", type=int, default=5, help="timed steps, after the first")
    args = parser.parse_args()

    workload = Workload(args.model, args.batch, args.length, lora_rank=args.lora)
    before = matrix_rates()  # Also taken after, so that a slow moment doesn't raise the shares.
    with tempfile.TemporaryDirectory() as empty:
        os.environ |= {"JAX_COMPILATION_CACHE_DIR": empty, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0.1"}
        first_runs = () if args.once else compare(workload, ["easydel", "torch"], 0).values()
        results = compare(workload, ["easydel", "torch"], args.steps).values()
    os.environ.pop("JAX_COMPILATION_CACHE_DIR")
    rates = [args.batch * args.length / result.seconds_per_step for result in results]
    rows = {
        "tokens/s": rates,
        "peak memory, GB": [result.peak_bytes / 1e9 for result in results],
        "last loss": [result.losses[-1] for result in results],
    }
    for name, run in zip(("first", "second"), filter(None, (first_runs, results)), strict=False):
        rows[f"start to end of step 1, {name} run, s"] = [result.first_step_seconds for result in run]
    if not args.lora:
        peaks, flops = list(map(max, before, matrix_rates())), flops_per_token(args.model, args.length)
        rows["one large product, GFLOP/s"] = [peak / 1e9 for peak in peaks]
        rows["the step, % of that rate"] = [100 * rate * flops / peak for rate, peak in zip(rates, peaks, strict=True)]
    print(workload)
    table(["easydel", "PEFT" if args.lora else "PyTorch"], rows)
    print("step seconds:", *([round(seconds, 2) for seconds in result.step_seconds] for result in results))


if __name__ == "__main__":
    main()
