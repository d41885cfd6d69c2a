"""gpt-oss: attention sinks, a window in every other layer, and biased experts with a clamped gate."""

from dataclasses import dataclass, replace
from typing import Any

import jax

from easydel.infra.base_module import WeightTable

from ..decoder import DecoderConfig, register_decoder
from ..layers import AttentionSpec, ExpertsSpec, MLPSpec, RouterSpec
from ..layers.mlp import Inner


@dataclass(frozen=True, kw_only=True)
class ClampedMLPSpec(MLPSpec):
    alpha: float
    limit: float

    def activate(self, gate: Inner, up: Inner) -> Inner:
        gate = gate.clip(max=self.limit)
        return gate * jax.nn.sigmoid(self.alpha * gate) * (up.clip(-self.limit, self.limit) + 1)


class GptOssConfig(DecoderConfig):
    model_type = "gpt_oss"
    weight_table = WeightTable(
        rename={
            "gate": "router",
            r"experts.{}.(\w+).weight": r"experts.\1",
            r"experts.{}.(\w+).bias": r"experts.\1_bias",
        },
        untransposed=("experts",),
    )
    vocab_size = 201088
    hidden_size = 2880
    intermediate_size = 2880
    num_hidden_layers = 36
    num_attention_heads = 64
    num_key_value_heads = 8
    head_dim = 64
    max_position_embeddings = 131072
    rms_norm_eps = 1e-5
    attention_bias = True
    sliding_window = 128
    rope_theta = 150000.0
    num_local_experts = 128
    num_experts_per_tok = 4
    swiglu_alpha = 1.702
    swiglu_limit = 7.0
    router_aux_loss_coef = 0.001

    def attention_spec(self) -> AttentionSpec:
        return replace(super().attention_spec(), sinks=True)

    def mlp_spec(self, index: int) -> ExpertsSpec:
        expert = ClampedMLPSpec(
            self.intermediate_size, bias=True, fused="interleaved", alpha=self.swiglu_alpha, limit=self.swiglu_limit
        )
        return ExpertsSpec(RouterSpec(self.num_local_experts, self.num_experts_per_tok, bias=True), expert)

    def slides(self, index: int) -> bool:
        return self.listed_as_sliding(index, index % 2 == 0)

    def rope(self) -> dict[str, Any]:
        yarn = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}
        return self.completed_rope(self.rope_scaling or self.rope_parameters or yarn, self.rope_theta)


GptOssModel, GptOssForCausalLM, GptOssForSequenceClassification = register_decoder(GptOssConfig)
