"""Llama, and the models that share its architecture, such as SmolLM2 and TinyLlama."""

from ..decoder import DecoderConfig, register_decoder


class LlamaConfig(DecoderConfig):
    model_type = "llama"


LlamaModel, LlamaForCausalLM, LlamaForSequenceClassification = register_decoder(LlamaConfig)
