"""Greedy decoding against `transformers.generate`, in alternation, in float32.

python -m benchmarks.decoding
"""

import argparse
import statistics
import time

import numpy as np
import torch
from transformers import AutoModelForCausalLM

from benchmarks.report import table
from benchmarks.steppers import Workload
from easydel.infra.elarge_model import build_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default=Workload.model)
    parser.add_argument("--prompt-length", type=int, default=16)
    parser.add_argument("--new-tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()

    ours = build_model({"model": {"name_or_path": args.model}, "loader": {"dtype": "fp32"}})
    theirs = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    options = {"max_new_tokens": args.new_tokens, "min_new_tokens": args.new_tokens, "do_sample": False}
    sides = [
        lambda ids, **more: ours.generate(ids, **options | more),
        lambda ids, **more: theirs.generate(
            torch.tensor(ids), attention_mask=torch.ones(ids.shape, dtype=torch.long), **options | more
        ).numpy(),
    ]
    rows = {}
    for batch in (1, 8):
        ids = np.random.default_rng(0).integers(100, 1000, (batch, args.prompt_length))
        sides[0](ids)  # compiles
        sides[1](ids, max_new_tokens=2, min_new_tokens=2)
        seconds, outputs = ([], []), [None, None]
        for _ in range(args.rounds):
            for side, generate in enumerate(sides):
                started = time.perf_counter()
                outputs[side] = generate(ids)
                seconds[side].append(time.perf_counter() - started)
        print(f"batch {batch}: the tokens are {'the same' if np.array_equal(*outputs) else 'DIFFERENT'}")
        rows[f"tokens/s at batch {batch}"] = [batch * args.new_tokens / statistics.median(times) for times in seconds]
    table(["easydel", "transformers"], rows)


if __name__ == "__main__":
    main()
