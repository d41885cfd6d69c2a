"""Granite: Llama with constant factors on embeddings, attention scores, residuals and logits."""

from dataclasses import replace

from ..decoder import DecoderConfig, DecoderSpec, LayerSpec, register_decoder
from ..layers import AttentionSpec


class GraniteConfig(DecoderConfig):
    model_type = "granite"
    embedding_multiplier = 1.0
    attention_multiplier = 1.0
    residual_multiplier = 1.0
    logits_scaling = 1.0

    def attention_spec(self) -> AttentionSpec:
        return replace(super().attention_spec(), scale=self.attention_multiplier)

    def layer_spec(self, index: int) -> LayerSpec:
        return replace(super().layer_spec(index), residual_scale=self.residual_multiplier)

    def decoder_spec(self) -> DecoderSpec:
        spec, scale = super().decoder_spec(), 1 / self.positive("logits_scaling")
        return replace(spec, embedding_scale=self.embedding_multiplier, logit_scale=scale)


GraniteModel, GraniteForCausalLM, GraniteForSequenceClassification = register_decoder(GraniteConfig)
