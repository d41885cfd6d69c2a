"""Qwen3-Next: as Qwen3.5 with experts, but with fused projections in the delta net, and one axis of positions."""

from dataclasses import replace
from typing import Any

from ..decoder import DecoderConfig, register_decoder
from ..layers import DeltaNetSpec, ExpertsSpec, MLPSpec, RouterSpec
from .qwen3_5_moe_text import Qwen3_5MoeTextConfig


class Qwen3NextConfig(Qwen3_5MoeTextConfig):
    model_type = "qwen3_next"
    vocab_size = 151936
    intermediate_size = 5632
    num_hidden_layers = 48
    num_experts = 512
    num_experts_per_tok = 10
    norm_topk_prob = True
    decoder_sparse_step = 1
    mlp_only_layers: list[int] | None = None

    def mixer_spec(self) -> DeltaNetSpec:
        return replace(super().mixer_spec(), fused=True)

    def router_spec(self) -> RouterSpec:
        return replace(super().router_spec(), normalize=self.norm_topk_prob)

    def mlp_spec(self, index: int) -> MLPSpec | ExpertsSpec:
        dense = not self.num_experts or index in (self.mlp_only_layers or ())
        if dense or (index + 1) % self.positive("decoder_sparse_step"):
            return MLPSpec(self.intermediate_size, self.hidden_act)
        return super().mlp_spec(index)

    def rope(self) -> dict[str, Any]:
        return DecoderConfig.rope(self)


Qwen3NextModel, Qwen3NextForCausalLM, Qwen3NextForSequenceClassification = register_decoder(Qwen3NextConfig)
