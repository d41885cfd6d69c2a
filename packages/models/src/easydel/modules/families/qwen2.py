"""Qwen2 and Qwen2.5: biased queries, keys and values, and optionally a window in the upper layers."""

from dataclasses import replace

from ..decoder import DecoderConfig, register_decoder
from ..layers import AttentionSpec


class Qwen2Config(DecoderConfig):
    model_type = "qwen2"
    vocab_size = 151936
    intermediate_size = 22016
    num_key_value_heads = 32
    max_position_embeddings = 32768
    use_sliding_window = False
    sliding_window = 4096
    max_window_layers = 28

    def attention_spec(self) -> AttentionSpec:
        return replace(super().attention_spec(), bias=True, output_bias=False)

    def slides(self, index: int) -> bool:
        return self.use_sliding_window and self.listed_as_sliding(index, index >= self.max_window_layers)


Qwen2Model, Qwen2ForCausalLM, Qwen2ForSequenceClassification = register_decoder(Qwen2Config)
