"""Gemma 3's text models: normalized queries and keys, and separate rotary settings for the sliding layers."""

from dataclasses import replace
from typing import Any

from ..decoder import register_decoder
from ..decoder.config import FULL, SLIDING
from ..layers import AttentionSpec, Rotary
from .gemma2 import Gemma2Config


class Gemma3TextConfig(Gemma2Config):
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
        return self.listed_as_sliding(index, (index + 1) % self.sliding_window_pattern != 0)

    def rope(self) -> dict[str, Any]:
        given = (self.rope_parameters or {}).get(FULL) or {}
        return self.completed_rope(given | (self.rope_scaling or {}), self.rope_theta)

    def sliding_rope(self) -> dict[str, Any]:
        return self.completed_rope((self.rope_parameters or {}).get(SLIDING), self.rope_local_base_freq)

    def rotary_spec(self, index: int) -> Rotary:
        rope = self.sliding_rope() if self.slides(index) else self.rope()
        return Rotary.from_parameters(rope, self.attention_spec().head_dim, self.max_position_embeddings)

    def rope_spellings(self) -> dict[str, Any]:
        return super().rope_spellings() | {
            "rope_local_base_freq": self.sliding_rope()["rope_theta"],
            "rope_parameters": {FULL: self.rope(), SLIDING: self.sliding_rope()},
        }


Gemma3TextModel, Gemma3ForCausalLM, Gemma3TextForSequenceClassification = register_decoder(
    Gemma3TextConfig, causal_lm="Gemma3ForCausalLM"
)
