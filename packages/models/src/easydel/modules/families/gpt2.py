"""GPT-2: learned positions, layer norms, and projections that are stored as [inputs, outputs]."""

from dataclasses import replace
from typing import Any, ClassVar

from easydel.infra.base_module import WeightTable

from ..decoder import DecoderConfig, DecoderSpec, LayerSpec, register_decoder
from ..layers import AttentionSpec, MLPSpec, NormSpec


class GPT2Config(DecoderConfig):
    model_type = "gpt2"
    own_names: ClassVar = {
        "hidden_size": "n_embd",
        "num_hidden_layers": "n_layer",
        "num_attention_heads": "n_head",
        "max_position_embeddings": "n_positions",
    }
    weight_table = WeightTable(
        prefix="transformer",
        rename={
            "model.embed_tokens": "transformer.wte",
            "model.embed_positions": "transformer.wpe",
            "model.norm": "transformer.ln_f",
            "model.layers": "transformer.h",
            "input_layernorm": "ln_1",
            "post_attention_layernorm": "ln_2",
            "self_attn": "attn",
            "qkv_proj": "c_attn",
            "up_proj": "c_fc",
            "o_proj|down_proj": "c_proj",
        },
        untransposed=("c_attn|c_fc|c_proj",),
        droppable=("attn.bias", "attn.masked_bias"),
    )
    vocab_size = 50257
    n_positions = 1024
    n_embd = 768
    n_layer = 12
    n_head = 12
    n_inner: int | None = None
    activation_function = "gelu_new"
    layer_norm_epsilon = 1e-5
    embd_pdrop = attn_pdrop = resid_pdrop = 0.1
    scale_attn_weights = True
    scale_attn_by_inverse_layer_idx = False
    tie_word_embeddings = True

    def norm_spec(self) -> NormSpec:
        return NormSpec("layer", self.layer_norm_epsilon)

    def attention_spec(self) -> AttentionSpec:
        spec = replace(super().attention_spec(), bias=True, output_bias=True, fused="thirds", dropout=self.attn_pdrop)
        return spec if self.scale_attn_weights else replace(spec, scale=1.0)

    def mlp_spec(self, index: int) -> MLPSpec:
        return MLPSpec(self.n_inner or 4 * self.n_embd, self.activation_function, gated=False, bias=True)

    def layer_spec(self, index: int) -> LayerSpec:
        return replace(super().layer_spec(index), dropout=self.resid_pdrop)

    def decoder_spec(self) -> DecoderSpec:
        spec = replace(super().decoder_spec(), learned_positions=self.n_positions, padding_id=None)
        gains = (
            tuple(1 / (index + 1) for index in range(self.n_layer)) if self.scale_attn_by_inverse_layer_idx else None
        )
        return replace(spec, embedding_dropout=self.embd_pdrop, gains=gains)

    def rotary_spec(self, index: int) -> None:
        return None

    def rope_spellings(self) -> dict[str, Any]:
        return {}


GPT2Model, GPT2LMHeadModel, GPT2ForSequenceClassification = register_decoder(GPT2Config, causal_lm="GPT2LMHeadModel")
