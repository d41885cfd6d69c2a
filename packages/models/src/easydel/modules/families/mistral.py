"""Mistral: Llama with a sliding window in every layer."""

from ..decoder import DecoderConfig, register_decoder


class MistralConfig(DecoderConfig):
    model_type = "mistral"
    intermediate_size = 14336
    num_key_value_heads = 8
    max_position_embeddings = 131072
    sliding_window: int | None = 4096

    def slides(self, index: int) -> bool:
        return self.listed_as_sliding(index, True)


MistralModel, MistralForCausalLM, MistralForSequenceClassification = register_decoder(MistralConfig)
