"""SmolLM3: Llama with some layers that have no position encoding."""

from ..decoder import DecoderConfig, register_decoder
from ..layers import Rotary


class SmolLM3Config(DecoderConfig):
    model_type = "smollm3"
    vocab_size = 128256
    hidden_size = 2048
    num_hidden_layers = 36
    num_attention_heads = 16
    num_key_value_heads = 4
    max_position_embeddings = 32768
    tie_word_embeddings = True
    pad_token_id = 128004
    rope_theta = 2e6
    use_sliding_window = False
    no_rope_layers: list[int] | None = None
    no_rope_layer_interval = 4

    def rotary_spec(self, index: int) -> Rotary | None:
        return super().rotary_spec(index) if self.listed_as_rotary(index) else None

    def slides(self, index: int) -> bool:
        return self.listed_as_sliding(index, self.use_sliding_window and not self.listed_as_rotary(index))


SmolLM3Model, SmolLM3ForCausalLM, SmolLM3ForSequenceClassification = register_decoder(SmolLM3Config)
