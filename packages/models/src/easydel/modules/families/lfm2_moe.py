"""LFM2 with experts after its first layers."""

from easydel.infra.base_module import WeightTable

from ..decoder import register_decoder
from ..layers import ExpertsSpec, MLPSpec, RouterSpec
from .lfm2 import NAMES, Lfm2Config


class Lfm2MoeConfig(Lfm2Config):
    model_type = "lfm2_moe"
    weight_table = WeightTable(rename=NAMES | {"gate.e_score_correction_bias": "expert_bias"}, joins_experts=True)
    hidden_size = 2048
    intermediate_size = 7168
    moe_intermediate_size = 1792
    num_dense_layers = 2
    num_experts = 32
    num_experts_per_tok = 4
    norm_topk_prob = use_expert_bias = True
    routed_scaling_factor = 1.0

    def mlp_spec(self, index: int) -> MLPSpec | ExpertsSpec:
        if index < self.num_dense_layers:
            return MLPSpec(self.intermediate_size)
        router = RouterSpec(
            self.num_experts,
            self.num_experts_per_tok,
            scoring="sigmoid",
            normalize=self.norm_topk_prob,
            scale=self.routed_scaling_factor,
            selection_bias=self.use_expert_bias,
        )
        return ExpertsSpec(router, MLPSpec(self.moe_intermediate_size))


Lfm2MoeModel, Lfm2MoeForCausalLM, Lfm2MoeForSequenceClassification = register_decoder(Lfm2MoeConfig)
