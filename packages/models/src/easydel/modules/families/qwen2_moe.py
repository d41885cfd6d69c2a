"""Qwen1.5-MoE and Qwen2 with experts: beside the routed ones, a wide shared one behind a gate."""

from dataclasses import replace

from easydel.infra.base_module import WeightTable

from ..decoder import register_decoder
from ..layers import AttentionSpec, ExpertsSpec, MLPSpec
from .qwen3_moe import Qwen3MoeConfig


class Qwen2MoeConfig(Qwen3MoeConfig):
    model_type = "qwen2_moe"
    weight_table = WeightTable(rename={"shared_experts": "shared_expert"})
    intermediate_size = 5632
    num_attention_heads = 16
    num_key_value_heads = 16
    qkv_bias = True
    num_experts = 60
    num_experts_per_tok = 4
    moe_intermediate_size = 1408
    shared_expert_intermediate_size = 5632

    def attention_spec(self) -> AttentionSpec:
        return replace(super().attention_spec(), bias=self.qkv_bias, output_bias=False, qk_norm=None)

    def mlp_spec(self, index: int) -> MLPSpec | ExpertsSpec:
        if not isinstance(spec := super().mlp_spec(index), ExpertsSpec):
            return spec
        shared = MLPSpec(self.shared_expert_intermediate_size, self.hidden_act)
        return replace(spec, shared_mlp=shared, shared_gate=True)

    def slides(self, index: int) -> bool:
        by_default = index % 2 == 0 and index < self.max_window_layers
        return self.use_sliding_window and self.listed_as_sliding(index, by_default)


Qwen2MoeModel, Qwen2MoeForCausalLM, Qwen2MoeForSequenceClassification = register_decoder(Qwen2MoeConfig)
