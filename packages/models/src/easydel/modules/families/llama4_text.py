"""Llama 4's text models. A layer has rotary positions and sees its own chunk, or has none and sees everything."""

from dataclasses import replace

from easydel.infra.base_module import WeightTable

from ..decoder import DecoderConfig, DecoderSpec, LayerSpec, register_decoder
from ..layers import ExpertsSpec, MLPSpec, Rotary, RouterSpec
from ..layers.rotary import GrowingGain

CHUNKED = "chunked_attention"


class Llama4TextConfig(DecoderConfig):
    model_type = "llama4_text"
    weight_table = WeightTable(
        rename={
            "mlp": "feed_forward",
            "gate": "router",
            "shared_experts": "shared_expert",
            r"experts.{}.(\w+).weight": r"experts.\1",
        },
        untransposed=("experts",),
        swaps_factors=True,
    )
    vocab_size = 202048
    hidden_size = 5120
    intermediate_size = 8192
    intermediate_size_mlp = 16384
    num_hidden_layers = 48
    num_attention_heads = 40
    num_key_value_heads = 8
    head_dim = 128
    max_position_embeddings = 131072
    rms_norm_eps = 1e-5
    rope_theta = 5e5
    use_qk_norm = attn_temperature_tuning = True
    floor_scale = 8192
    attn_scale = 0.1
    attention_chunk_size: int | None = 8192
    no_rope_layers: list[int] | None = None
    no_rope_layer_interval = 4
    num_local_experts = 16
    num_experts_per_tok = 1
    moe_layers: list[int] | None = None
    interleave_moe_layer_step = 1
    router_aux_loss_coef = 0.001

    def window(self, index: int) -> int | None:
        chunked = self.listed_as_sliding(index, self.listed_as_rotary(index), CHUNKED)
        return self.attention_chunk_size if chunked else None

    def rotary_spec(self, index: int) -> Rotary | None:
        rotary = super().rotary_spec(index) if self.listed_as_rotary(index) else None
        # Llama normalizes after it rotates, and we before. That differs only by the rotation's magnitude.
        return replace(rotary, magnitude=1.0) if rotary and self.use_qk_norm else rotary

    def mlp_spec(self, index: int) -> MLPSpec | ExpertsSpec:
        listed = self.moe_layers
        if (index + 1) % self.positive("interleave_moe_layer_step") if listed is None else index not in listed:
            return MLPSpec(self.intermediate_size_mlp, self.hidden_act)
        router = RouterSpec(self.num_local_experts, self.num_experts_per_tok, scoring="sigmoid", normalize=False)
        shared = MLPSpec(self.intermediate_size, self.hidden_act)
        return ExpertsSpec(router, replace(shared, fused="halves"), shared_mlp=shared, weigh_inputs=True)

    def layer_spec(self, index: int) -> LayerSpec:
        norm = replace(self.norm_spec(), weight=False) if self.use_qk_norm and self.listed_as_rotary(index) else None
        attention = replace(self.attention_spec(), interleaved=True, qk_norm=norm, chunk=self.window(index))
        return replace(super().layer_spec(index), attention=attention)

    def decoder_spec(self) -> DecoderSpec:
        spec, rate = super().decoder_spec(), self.attn_scale * bool(self.attn_temperature_tuning)
        gains = (GrowingGain(0 if rotary else rate, self.floor_scale, shift=1) for rotary in spec.rotaries)
        return replace(spec, gains=tuple(gains))


Llama4TextModel, Llama4ForCausalLM, Llama4TextForSequenceClassification = register_decoder(
    Llama4TextConfig, causal_lm="Llama4ForCausalLM"
)
