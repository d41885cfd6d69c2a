"""LFM2: gated short convolutions, with attention in a few layers."""

from dataclasses import replace

from easydel.infra.base_module import WeightTable

from ..decoder import register_decoder
from ..decoder.config import FULL
from ..decoder.hybrid import HybridConfig
from ..layers import AttentionSpec, ExpertsSpec, MLPSpec, ShortConvSpec

NAMES = {"^model.norm": "model.embedding_norm", "o_proj": "out_proj", "([qk])_norm": r"\1_layernorm"}
NAMES |= {"input_layernorm": "operator_norm", "post_attention_layernorm": "ffn_norm"}
NAMES |= {"mlp": "feed_forward", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"}


class Lfm2Config(HybridConfig):
    model_type = "lfm2"
    weight_table = WeightTable(rename=NAMES)
    own_names = {"rms_norm_eps": "norm_eps", "tie_embedding": "tie_word_embeddings"}  # noqa: RUF012
    layer_kinds = "conv", FULL
    mixer_name = "conv"
    vocab_size = 65536
    hidden_size = 2560
    intermediate_size = 12288
    num_key_value_heads = 8
    max_position_embeddings = 128000
    norm_eps = 1e-5
    rope_theta = 1e6
    pad_token_id = 0
    tie_word_embeddings = block_auto_adjust_ff_dim = True
    conv_L_cache = 3
    conv_bias = False
    block_ff_dim: int | None = None
    block_ffn_dim_multiplier: float | None = 1.0
    block_multiple_of = 256
    full_attn_idxs: list[int] | None = None

    def default_layer_types(self) -> list[str]:
        listed = self.full_attn_idxs
        return [FULL if listed is None or index in listed else "conv" for index in range(self.num_hidden_layers)]

    def attention_spec(self) -> AttentionSpec:
        return replace(super().attention_spec(), qk_norm=self.norm_spec())

    def mixer_spec(self) -> ShortConvSpec:
        return ShortConvSpec(self.conv_L_cache, self.conv_bias)

    def mlp_spec(self, index: int) -> MLPSpec | ExpertsSpec:
        size = self.block_ff_dim or self.intermediate_size
        if self.block_auto_adjust_ff_dim:
            size = 2 * size // 3
            if self.block_ffn_dim_multiplier is not None:
                multiple = self.positive("block_multiple_of")
                size = -(-int(self.block_ffn_dim_multiplier * size) // multiple) * multiple
        return MLPSpec(size)


Lfm2Model, Lfm2ForCausalLM, Lfm2ForSequenceClassification = register_decoder(Lfm2Config)
