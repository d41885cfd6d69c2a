"""What is timed: real sizes, and tiny ones for a dry run."""

from dataclasses import dataclass, replace
from typing import Any, Self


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
    experts: int = 0
    chosen: int = 1
    repeats: int = 10
    suites: tuple[str, ...] = (
        "attention",
        "loss",
        "rms_norm",
        "grouped_matmul",
        "float8",
        "paged_attention",
        "recurrence",
    )
    peers: tuple[str, ...] = ("torch-liger", "torch-compiled")

    @property
    def dim(self) -> int:
        return self.width // self.heads

    @property
    def step_flops(self) -> int:
        """Of the products that a step needs: forward and backward, half of attention's square, nothing recomputed."""
        mlp = 3 * self.chosen * self.mlp + self.experts
        layer = self.width * (2 * self.width + 2 * self.kv_heads * self.dim + mlp + self.length)
        return 6 * self.length * (self.layers * layer + self.vocabulary * self.width)

    def with_experts(self) -> Self:
        """At the real width, two layers with the experts of Qwen3-30B-A3B."""
        return replace(self, layers=min(self.layers, 2), mlp=self.width * 3 // 8, experts=self.width // 16, chosen=8)

    def config(self) -> dict[str, Any]:
        experts = {"num_experts": self.experts, "num_experts_per_tok": self.chosen, "moe_intermediate_size": self.mlp}
        return {
            "model_type": "qwen3_moe" if self.experts else "llama",
            "num_hidden_layers": self.layers,
            "hidden_size": self.width,
            "intermediate_size": self.mlp,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.dim,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": self.length,
            "tie_word_embeddings": True,
            "eos_token_id": 0,
            **(experts if self.experts else {}),
        }


TINY = Sizes(160, 1, 128, 64, 4, 2, 300, repeats=2, suites=("rms_norm",), peers=("torch",))
