"""Qwen3 with experts, in every layer or in some."""

from ..decoder import register_decoder
from ..layers import ExpertsSpec, MLPSpec, RouterSpec
from .qwen3 import Qwen3Config


class Qwen3MoeConfig(Qwen3Config):
    model_type = "qwen3_moe"
    own_names = {"num_local_experts": "num_experts"}  # noqa: RUF012
    hidden_size = 2048
    intermediate_size = 6144
    num_hidden_layers = 24
    num_key_value_heads = 4
    head_dim = None
    num_experts = 128
    num_experts_per_tok = 8
    moe_intermediate_size = 768
    norm_topk_prob = False
    decoder_sparse_step = 1
    mlp_only_layers: list[int] | None = None
    router_aux_loss_coef = 0.001

    def mlp_spec(self, index: int) -> MLPSpec | ExpertsSpec:
        dense = not self.num_experts or index in (self.mlp_only_layers or ())
        if dense or (index + 1) % self.positive("decoder_sparse_step"):
            return super().mlp_spec(index)
        router = RouterSpec(self.num_experts, self.num_experts_per_tok, normalize=self.norm_topk_prob)
        return ExpertsSpec(router, MLPSpec(self.moe_intermediate_size, self.hidden_act))

    def slides(self, index: int) -> bool:
        return self.use_sliding_window


Qwen3MoeModel, Qwen3MoeForCausalLM, Qwen3MoeForSequenceClassification = register_decoder(Qwen3MoeConfig)
