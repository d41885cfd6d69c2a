"""Whole steps of real sizes, built by a GPU's and a TPU's compiler with neither device. No time is measured.

hatch run accelerators:offline python -m benchmarks.compiled [WORD ...]

With words, only the cases whose names have one of them. The status is 1 if a case is over its limit.
Without libtpu, a TPU's cases are listed as not compiled.
"""

import math
import sys
from importlib.util import find_spec
from typing import NamedTuple

from tests.accelerators.plans import (
    BF16_WEIGHTS,
    EIGHT_BITS,
    LORA,
    LORA_ON_ATTENTION,
    OFFLOADED,
    PLAIN_JAX,
    RECOMPUTED,
    mesh,
    plan,
)

LLAMA_1B = {
    "model_type": "llama",
    "num_hidden_layers": 16,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128_256,
    "max_position_embeddings": 131_072,
    "tie_word_embeddings": True,
}
LLAMA_8B = LLAMA_1B | {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "tie_word_embeddings": False,
}
QWEN3_30B = LLAMA_1B | {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 48,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "vocab_size": 151_936,
    "tie_word_embeddings": False,
}


class Case(NamedTuple):
    sizes: dict
    target: str
    overrides: tuple[str, ...] = ()
    most_gb: float = math.inf
    most_tflop: float = math.inf


LONG = RECOMPUTED, "trainer.max_length=131072"
LONGER = RECOMPUTED, OFFLOADED, "trainer.max_length=262144"
CASES = {
    "1B, full": Case(LLAMA_1B, "h100:1"),
    "1B, full, fp8": Case(LLAMA_1B, "h100:1", ("loader.dtype=fp8",)),
    "1B, full, fsdp: 4": Case(LLAMA_1B, "v6e:2x2", mesh(4, fsdp=4)),
    "8B, full, bf16 weights, adamw_8bit": Case(LLAMA_8B, "h100:1", (RECOMPUTED, BF16_WEIGHTS, EIGHT_BITS), 64),
    "8B, QLoRA, 262,144 tokens, offloaded": Case(LLAMA_8B, "h100:1", (*LONGER, *LORA, "quantization.model=nf4"), 48),
    "8B, full, 131,072 tokens, sp: 8": Case(LLAMA_8B, "h100:8", (*LONG, *mesh(1, sp=8)), 32),
    "8B, full, 131,072 tokens, sp: 16": Case(LLAMA_8B, "v6e:4x4", (*LONG, *mesh(1, sp=16)), 32),
    "30B-A3B, LoRA on attention": Case(QWEN3_30B, "h100:1", (RECOMPUTED, *LORA_ON_ATTENTION), 68, 110),
    "30B-A3B, LoRA on attention, no Triton": Case(
        QWEN3_30B, "h100:1", (RECOMPUTED, *LORA_ON_ATTENTION, PLAIN_JAX), 68, 110
    ),
    "30B-A3B, LoRA on everything, ep: 8": Case(QWEN3_30B, "h100:8", (RECOMPUTED, *LORA, *mesh(8, ep=8)), 30),
}


def main(words: list[str]) -> int:
    print("| case | target | GB a device | GB of host | TFLOP a device | kernels |", "| --- " * 6 + "|", sep="\n")
    missed = []
    for name, case in CASES.items():
        if words and not any(word in name for word in words):
            continue
        if not case.target.startswith("h100") and not find_spec("libtpu"):
            print(f"| {name} | {case.target} | | | | not compiled: needs libtpu |", flush=True)
            continue
        found = plan(case.sizes, case.target, *case.overrides)
        gb, host, tflop = found["bytes_per_device"] / 1e9, found["host_bytes"] / 1e9, found["compiled_flops"] or 0
        kernels = "; ".join(f"{operation}: {', '.join(names)}" for operation, names in found["kernels"].items())
        figures = (f"{figure:.1f}" if figure else "" for figure in (gb, host, tflop / 1e12))
        print("|", " | ".join([name, case.target, *figures, kernels]), "|", flush=True)
        missed += [name] * (gb > case.most_gb or tflop / 1e12 > case.most_tflop)
    if missed:
        print("Over the limit:", "; ".join(missed))
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
