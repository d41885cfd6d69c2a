"""GLM-4.7-Flash: DeepSeek-V3 with a list that says which layers have experts."""

from ..decoder import register_decoder
from .deepseek_v3 import DeepseekV3Config


class Glm4MoeLiteConfig(DeepseekV3Config):
    model_type = "glm4_moe_lite"
    vocab_size = 154880
    hidden_size = 2048
    intermediate_size = 10240
    num_hidden_layers = 47
    num_attention_heads = 20
    max_position_embeddings = 202752
    rms_norm_eps = 1e-5
    q_lora_rank = 768
    qk_nope_head_dim = 192
    v_head_dim = 256
    moe_intermediate_size = 1536
    n_routed_experts = 64
    num_experts_per_tok = 4
    n_group = topk_group = 1
    routed_scaling_factor = 1.8
    mlp_layer_types: list[str] | None = None

    def has_experts(self, index: int) -> bool:
        if self.mlp_layer_types is None:
            return index > 0
        if index >= len(self.mlp_layer_types) or self.mlp_layer_types[index] not in ("dense", "sparse"):
            raise ValueError("mlp_layer_types in config.json needs 'dense' or 'sparse' for each layer")
        return self.mlp_layer_types[index] == "sparse"


Glm4MoeLiteModel, Glm4MoeLiteForCausalLM, Glm4MoeLiteForSequenceClassification = register_decoder(Glm4MoeLiteConfig)
