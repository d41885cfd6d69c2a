"""Gemma 2: norms on both sides of each block, soft caps, and a window in every other layer."""

from dataclasses import replace

from easydel.infra.base_module import WeightTable

from ..decoder import DecoderSpec, LayerSpec, register_decoder
from ..layers import AttentionSpec, MLPSpec
from .gemma import GemmaConfig


class Gemma2Config(GemmaConfig):
    model_type = "gemma2"
    weight_table = WeightTable(
        rename={
            "post_attention_layernorm": "pre_feedforward_layernorm",
            "attention_output_norm": "post_attention_layernorm",
            "mlp_output_norm": "post_feedforward_layernorm",
        }
    )
    hidden_size = 2304
    intermediate_size = 9216
    num_hidden_layers = 26
    num_attention_heads = 8
    num_key_value_heads = 4
    hidden_activation = "gelu_pytorch_tanh"
    query_pre_attn_scalar = 256
    sliding_window = 4096
    attn_logit_softcapping: float | None = 50.0
    final_logit_softcapping: float | None = 30.0

    def attention_spec(self) -> AttentionSpec:
        spec = super().attention_spec()
        return replace(spec, scale=self.query_pre_attn_scalar**-0.5, softcap=self.attn_logit_softcapping)

    def mlp_spec(self, index: int) -> MLPSpec:
        return MLPSpec(self.intermediate_size, self.hidden_activation)

    def layer_spec(self, index: int) -> LayerSpec:
        return replace(super().layer_spec(index), norm_outputs=True)

    def decoder_spec(self) -> DecoderSpec:
        return replace(super().decoder_spec(), logit_softcap=self.final_logit_softcapping)

    def slides(self, index: int) -> bool:
        return self.listed_as_sliding(index, index % 2 == 0)


Gemma2Model, Gemma2ForCausalLM, Gemma2ForSequenceClassification = register_decoder(Gemma2Config)
