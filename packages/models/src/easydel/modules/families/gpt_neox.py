"""GPT-NeoX and Pythia: attention and MLP side by side, and rotary positions on part of each head."""

from dataclasses import replace
from typing import Any, Self

from easydel.infra.base_module import WeightTable
from easydel.infra.factory.hub import Json

from ..decoder import DecoderConfig, DecoderSpec, LayerSpec, register_decoder
from ..layers import AttentionSpec, MLPSpec, NormSpec

_OWN_ROPE_KEYS = {"rope_theta": "rotary_emb_base", "partial_rotary_factor": "rotary_pct"}


class GPTNeoXConfig(DecoderConfig):
    model_type = "gpt_neox"
    weight_table = WeightTable(
        prefix="gpt_neox",
        rename={
            "model": "gpt_neox",
            "embed_tokens": "embed_in",
            "lm_head": "embed_out",
            "norm": "final_layer_norm",
            "self_attn": "attention",
            "qkv_proj": "query_key_value",
            "o_proj": "dense",
            "up_proj": "dense_h_to_4h",
            "down_proj": "dense_4h_to_h",
        },
        aliases={"lm_head": "embed_out"},
        modules={"embed_out": "lm_head"},
        droppable=("attention.bias", "attention.masked_bias"),
    )
    supports_partial_rotary = True
    _rope_keys = (*DecoderConfig._rope_keys, *_OWN_ROPE_KEYS.values())
    vocab_size = 50432
    hidden_size = 6144
    intermediate_size = 24576
    num_hidden_layers = 44
    num_attention_heads = 64
    hidden_act = "gelu"
    layer_norm_eps = 1e-5
    attention_bias = True
    hidden_dropout = 0.0
    use_parallel_residual = True
    rotary_emb_base = 10000.0
    rotary_pct = 0.25

    def norm_spec(self) -> NormSpec:
        return NormSpec("layer", self.layer_norm_eps)

    def attention_spec(self) -> AttentionSpec:
        return replace(super().attention_spec(), fused="per_head")

    def mlp_spec(self, index: int) -> MLPSpec:
        return MLPSpec(self.intermediate_size, self.hidden_act, gated=False, bias=True)

    def layer_spec(self, index: int) -> LayerSpec:
        return replace(super().layer_spec(index), parallel=self.use_parallel_residual, dropout=self.hidden_dropout)

    def decoder_spec(self) -> DecoderSpec:
        return replace(super().decoder_spec(), embedding_dropout=self.hidden_dropout, padding_id=None)

    def rope(self) -> dict[str, Any]:
        given = {"partial_rotary_factor": self.rotary_pct} | (self.rope_scaling or self.rope_parameters or {})
        return self.completed_rope(given, self.rotary_emb_base)

    def rope_spellings(self) -> dict[str, Any]:
        values = super().rope_spellings()
        return values | {own: values[common] for common, own in _OWN_ROPE_KEYS.items()}

    @classmethod
    def with_overrides(cls, values: Json, overrides: Json) -> Self:
        spelt = {own: overrides[common] for common, own in _OWN_ROPE_KEYS.items() if common in overrides}
        return super().with_overrides(values, spelt | overrides)


GPTNeoXModel, GPTNeoXForCausalLM, GPTNeoXForSequenceClassification = register_decoder(GPTNeoXConfig)
