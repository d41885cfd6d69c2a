"""DeepSeek-V2: as V3, but its router takes a softmax, has no bias, and ranks a group by its best expert."""

from dataclasses import replace
from typing import Any

from ..decoder import register_decoder
from ..layers import RouterSpec
from .deepseek_v3 import DeepseekV3Config


class DeepseekV2Config(DeepseekV3Config):
    model_type = "deepseek_v2"
    vocab_size = 102400
    hidden_size = 4096
    intermediate_size = 11008
    num_hidden_layers = 32
    num_attention_heads = 32
    max_position_embeddings = 2048
    first_k_dense_replace = 0
    moe_intermediate_size = 1407
    n_routed_experts = 64
    n_shared_experts = 2
    num_experts_per_tok: Any = None
    n_group: Any = None
    topk_group: Any = None
    routed_scaling_factor = 1.0
    topk_method = "greedy"

    def router_spec(self) -> RouterSpec:
        # As in transformers, norm_topk_prob has no effect. It is false in every release.
        spec = RouterSpec(
            self.n_routed_experts, self.num_experts_per_tok, normalize=False, scale=self.routed_scaling_factor
        )
        if self.topk_method == "greedy":
            return spec
        if self.topk_method != "group_limited_greedy" or not (self.n_group and self.topk_group):
            raise ValueError(
                "topk_method in config.json must be 'greedy', or 'group_limited_greedy' with n_group and topk_group"
            )
        return replace(spec, groups=self.n_group, active_groups=self.topk_group, group_leaders=1)


DeepseekV2Model, DeepseekV2ForCausalLM, DeepseekV2ForSequenceClassification = register_decoder(DeepseekV2Config)
