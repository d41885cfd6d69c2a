"""Qwen3.5's text models: three layers of four have a gated delta net, and the fourth has gated attention."""

from dataclasses import replace
from typing import Any

from easydel.infra.base_module import WeightTable

from ..decoder import register_decoder
from ..decoder.config import FULL
from ..decoder.hybrid import LINEAR, HybridConfig
from ..layers import AttentionSpec, DeltaNetSpec, NormSpec


class Qwen3_5TextConfig(HybridConfig):
    model_type = "qwen3_5_text"
    weight_table = WeightTable(aliases={"^model.language_model": "model"}, carried=("^mtp",))
    mixer_name = "linear_attn"
    supports_partial_rotary = True
    vocab_size = 248320
    intermediate_size = 12288
    num_attention_heads = 16
    num_key_value_heads = 4
    head_dim = 256
    max_position_embeddings = 32768
    partial_rotary_factor = 0.25
    full_attention_interval = linear_conv_kernel_dim = 4
    linear_key_head_dim = linear_value_head_dim = 128
    linear_num_key_heads = 16
    linear_num_value_heads = 32

    def default_layer_types(self) -> list[str]:
        every = self.positive("full_attention_interval")
        return [LINEAR if (index + 1) % every else FULL for index in range(self.num_hidden_layers)]

    def norm_spec(self) -> NormSpec:
        return NormSpec("rms", self.rms_norm_eps, offset=1.0)

    def attention_spec(self) -> AttentionSpec:
        return replace(super().attention_spec(), qk_norm=self.norm_spec(), gated=True)

    def mixer_spec(self) -> DeltaNetSpec:
        heads = self.linear_num_value_heads, self.linear_num_key_heads
        dims = self.linear_key_head_dim, self.linear_value_head_dim
        return DeltaNetSpec(*heads, *dims, self.linear_conv_kernel_dim, self.rms_norm_eps, self.hidden_act)

    def rope(self) -> dict[str, Any]:
        return {"mrope_section": [11, 11, 10]} | super().rope() | {"mrope_interleaved": True}


Qwen3_5TextModel, Qwen3_5ForCausalLM, Qwen3_5TextForSequenceClassification = register_decoder(
    Qwen3_5TextConfig, causal_lm="Qwen3_5ForCausalLM"
)
