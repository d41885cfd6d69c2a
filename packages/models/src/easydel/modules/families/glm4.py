"""GLM-4: norms on both sides of each block, a fused MLP, and rotary positions on neighbours in half of each head."""

from dataclasses import replace

from easydel.infra.base_module import WeightTable

from ..decoder import DecoderConfig, LayerSpec, register_decoder
from ..layers import AttentionSpec, MLPSpec


class Glm4Config(DecoderConfig):
    model_type = "glm4"
    weight_table = WeightTable(
        rename={"attention_output_norm": "post_self_attn_layernorm", "mlp_output_norm": "post_mlp_layernorm"}
    )
    supports_partial_rotary = True
    vocab_size = 151552
    intermediate_size = 13696
    num_hidden_layers = 40
    num_key_value_heads = 2
    head_dim = 128
    max_position_embeddings = 131072
    rms_norm_eps = 1.5625e-7
    attention_bias = True
    partial_rotary_factor = 0.5
    pad_token_id = 151329

    def attention_spec(self) -> AttentionSpec:
        return replace(super().attention_spec(), output_bias=False, interleaved=True)

    def mlp_spec(self, index: int) -> MLPSpec:
        return MLPSpec(self.intermediate_size, self.hidden_act, fused="halves")

    def layer_spec(self, index: int) -> LayerSpec:
        return replace(super().layer_spec(index), norm_outputs=True)


Glm4Model, Glm4ForCausalLM, Glm4ForSequenceClassification = register_decoder(Glm4Config)
