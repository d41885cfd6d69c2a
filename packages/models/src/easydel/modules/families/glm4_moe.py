"""GLM-4.5 to 4.7: DeepSeek-V3's experts, with plain attention and rotary positions on half of each head."""

from dataclasses import replace

from ..decoder import register_decoder
from ..layers import AttentionSpec
from .deepseek_v3 import DeepseekExpertsConfig


class Glm4MoeConfig(DeepseekExpertsConfig):
    model_type = "glm4_moe"
    supports_partial_rotary = True
    vocab_size = 151552
    hidden_size = 4096
    intermediate_size = 10944
    num_hidden_layers = 46
    num_attention_heads = 96
    num_key_value_heads = 8
    max_position_embeddings = 131072
    rms_norm_eps = 1e-5
    partial_rotary_factor = 0.5
    use_qk_norm = False
    first_k_dense_replace = 1
    moe_intermediate_size = 1408
    n_routed_experts = 128
    n_group = topk_group = 1
    routed_scaling_factor = 1.0

    def attention_spec(self) -> AttentionSpec:
        norm = self.norm_spec() if self.use_qk_norm else None
        return replace(super().attention_spec(), output_bias=False, qk_norm=norm)


Glm4MoeModel, Glm4MoeForCausalLM, Glm4MoeForSequenceClassification = register_decoder(Glm4MoeConfig)
