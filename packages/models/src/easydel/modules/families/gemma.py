"""Gemma: scaled embeddings, a GELU gate, and norm weights that are stored less one."""

from dataclasses import replace

from ..decoder import DecoderConfig, DecoderSpec, register_decoder
from ..layers import MLPSpec, NormSpec


class GemmaConfig(DecoderConfig):
    model_type = "gemma"
    vocab_size = 256000
    hidden_size = 3072
    intermediate_size = 24576
    num_hidden_layers = 28
    num_attention_heads = 16
    num_key_value_heads = 16
    head_dim = 256
    hidden_act = "gelu_pytorch_tanh"
    max_position_embeddings = 8192
    tie_word_embeddings = True
    pad_token_id = 0

    def norm_spec(self) -> NormSpec:
        return NormSpec("rms", self.rms_norm_eps, offset=1.0)

    def mlp_spec(self, index: int) -> MLPSpec:
        # The first releases say "gelu" and were trained with its tanh approximation.
        return MLPSpec(self.intermediate_size, "gelu_pytorch_tanh" if self.hidden_act == "gelu" else self.hidden_act)

    def decoder_spec(self) -> DecoderSpec:
        return replace(super().decoder_spec(), embedding_scale=self.hidden_size**0.5, scales_noise=False)


GemmaModel, GemmaForCausalLM, GemmaForSequenceClassification = register_decoder(GemmaConfig)
