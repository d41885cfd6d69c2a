"""Gemma 3's text models: normalized queries and keys, and separate rotary settings for the sliding layers."""

from dataclasses import replace

from ..decoder import register_decoder
from ..decoder.config import TwoRopesConfig
from ..layers import AttentionSpec
from .gemma2 import Gemma2Config


class Gemma3TextConfig(Gemma2Config, TwoRopesConfig):
    model_type = "gemma3_text"
    vocab_size = 262208
    max_position_embeddings = 131072
    attn_logit_softcapping = None
    final_logit_softcapping = None
    sliding_window_pattern = 6
    rope_theta = 1e6
    rope_local_base_freq = 1e4

    def attention_spec(self) -> AttentionSpec:
        return replace(super().attention_spec(), qk_norm=self.norm_spec())

    def slides(self, index: int) -> bool:
        return self.listed_as_sliding(index, (index + 1) % self.positive("sliding_window_pattern") != 0)


Gemma3TextModel, Gemma3ForCausalLM, Gemma3TextForSequenceClassification = register_decoder(
    Gemma3TextConfig, causal_lm="Gemma3ForCausalLM"
)
