"""Qwen3: Qwen2 with normalized queries and keys in place of biased ones."""

from dataclasses import replace

from ..decoder import DecoderConfig, register_decoder
from ..layers import AttentionSpec
from .qwen2 import Qwen2Config


class Qwen3Config(Qwen2Config):
    model_type = "qwen3"
    head_dim: int | None = 128

    def attention_spec(self) -> AttentionSpec:
        return replace(DecoderConfig.attention_spec(self), qk_norm=self.norm_spec())


Qwen3Model, Qwen3ForCausalLM, Qwen3ForSequenceClassification = register_decoder(Qwen3Config)
