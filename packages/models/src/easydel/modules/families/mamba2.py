"""Mamba-2: each layer is its mixer alone, and there are no positions."""

from dataclasses import replace
from typing import Any

from easydel.infra.base_module import WeightTable

from ..decoder import DecoderConfig, DecoderSpec, LayerSpec, register_decoder
from ..layers import Mamba2Spec, NormSpec
from ..layers.mamba import step_limits

NAMES = {"^model.norm": "model.norm_f", "^model": "backbone", "embed_tokens": "embeddings", "input_layernorm": "norm"}
NAMES |= {"self_attn": "mixer"}


class Mamba2Config(DecoderConfig):
    model_type = "mamba2"
    weight_table = WeightTable(rename=NAMES, aliases={"embedding": "embeddings"}, prefix="backbone")
    vocab_size = 32768
    num_hidden_layers = 64
    num_heads = state_size = 128
    head_dim: int = 64
    n_groups = 8
    conv_kernel = 4
    layer_norm_epsilon = 1e-5
    initializer_range = 0.1
    max_position_embeddings = 2**30  # There is no limit.
    pad_token_id = 1
    use_bias = False
    use_conv_bias = residual_in_fp32 = True
    time_step_limit: Any = None

    def mixer_spec(self) -> Mamba2Spec:
        sizes = self.num_heads, self.n_groups, self.state_size, self.head_dim, self.conv_kernel
        spec = Mamba2Spec(*sizes, self.layer_norm_epsilon, self.hidden_act, step_limits(self.time_step_limit))
        return replace(spec, bias=self.use_bias, conv_bias=self.use_conv_bias, output_bias=self.use_bias)

    def norm_spec(self) -> NormSpec:
        return NormSpec("rms", self.layer_norm_epsilon)

    def layer_spec(self, index: int) -> LayerSpec:
        return LayerSpec(self.mixer_spec(), None, self.norm_spec())

    def rotary_spec(self, index: int) -> None:
        return None

    def rope_spellings(self) -> dict[str, Any]:
        return {}

    def decoder_spec(self) -> DecoderSpec:
        return replace(super().decoder_spec(), padding_id=None, float32_residual=self.residual_in_fp32)


Mamba2Model, Mamba2ForCausalLM, Mamba2ForSequenceClassification = register_decoder(Mamba2Config)
