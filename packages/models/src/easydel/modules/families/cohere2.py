"""Command R7B and Command A: attention and MLP side by side behind one norm, and positions only within windows."""

from dataclasses import replace

from ..decoder import DecoderConfig, DecoderSpec, LayerSpec, register_decoder
from ..layers import AttentionSpec, NormSpec, Rotary


class Cohere2Config(DecoderConfig):
    model_type = "cohere2"
    vocab_size = 256000
    hidden_size = 8192
    intermediate_size = 22528
    num_hidden_layers = 40
    num_attention_heads = 64
    max_position_embeddings = 8192
    layer_norm_eps = 1e-5
    logit_scale = 0.0625
    tie_word_embeddings = True
    pad_token_id = 0
    sliding_window = 4096
    sliding_window_pattern = 4

    def norm_spec(self) -> NormSpec:
        return NormSpec("layer", self.layer_norm_eps, bias=False)

    def attention_spec(self) -> AttentionSpec:
        return replace(super().attention_spec(), interleaved=True)

    def layer_spec(self, index: int) -> LayerSpec:
        return replace(super().layer_spec(index), parallel=True, one_norm=True)

    def decoder_spec(self) -> DecoderSpec:
        return replace(super().decoder_spec(), logit_scale=self.logit_scale)

    def slides(self, index: int) -> bool:
        return self.listed_as_sliding(index, (index + 1) % self.positive("sliding_window_pattern") != 0)

    def rotary_spec(self, index: int) -> Rotary | None:
        return super().rotary_spec(index) if self.window(index) else None


Cohere2Model, Cohere2ForCausalLM, Cohere2ForSequenceClassification = register_decoder(Cohere2Config)
