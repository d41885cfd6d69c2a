"""A hybrid's training step against transformers with PyTorch, on random weights.

python -m benchmarks.hybrid_step [--family granitemoehybrid] [--length 2048]

Each model is four layers of about the size of its family's smallest release, three of them recurrent, with a
vocabulary of 8,192.
"""

import argparse
import tempfile

from benchmarks.report import table
from benchmarks.steppers import Workload, compare

COMMON = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"], "vocab_size": 8192}
COMMON |= {"tie_word_embeddings": True, "max_position_embeddings": 32768}
FAMILIES = {
    "qwen3_5_text": {
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 16,
    },
    "granitemoehybrid": {
        "hidden_size": 768,
        "shared_intermediate_size": 2048,
        "num_local_experts": 0,
        "num_attention_heads": 12,
        "num_key_value_heads": 4,
        "mamba_n_heads": 48,
        "mamba_d_state": 128,
    },
}


def save(family: str, folder: str) -> None:
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **COMMON | FAMILIES[family])).save_pretrained(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--family", choices=FAMILIES, default="qwen3_5_text")
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=2048)
    parser.add_argument("--steps", type=int, default=3, help="timed steps, after the first")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        save(args.family, folder)
        results = compare(Workload(folder, args.batch, args.length), ["easydel", "torch"], args.steps).values()
    rows = {
        "tokens/s": [args.batch * args.length / result.seconds_per_step for result in results],
        "peak memory, GB": [result.peak_bytes / 1e9 for result in results],
        "last loss": [result.losses[-1] for result in results],
    }
    print(f"{args.family}, {args.batch} x {args.length} tokens, float32")
    table(["easydel", "PyTorch"], rows)
    print("step seconds:", *([round(seconds, 2) for seconds in result.step_seconds] for result in results))


if __name__ == "__main__":
    main()
