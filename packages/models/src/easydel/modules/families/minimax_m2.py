"""MiniMax-M2: Mixtral with a sigmoid router, and norms that span all heads of the queries and keys."""

from dataclasses import replace
from typing import Any

from easydel.infra.base_module import WeightTable

from ..decoder import register_decoder
from ..layers import AttentionSpec, ExpertsSpec
from .mixtral import MixtralConfig

_NAMES = {**MixtralConfig.weight_table.rename, "gate.(e_score_correction_bias)": r"\1"}


class MiniMaxM2Config(MixtralConfig):
    model_type = "minimax_m2"
    supports_partial_rotary = True
    vocab_size = 200064
    hidden_size = 3072
    intermediate_size = 1536
    num_hidden_layers = 62
    num_attention_heads = 48
    head_dim = 128
    max_position_embeddings = 196608
    rms_norm_eps = 1e-6
    rope_theta = 5e6
    rotary_dim: int | None = None
    num_local_experts = 256
    num_experts_per_tok = 8
    num_mtp_modules = 0

    @property
    def weight_table(self) -> WeightTable:  # type: ignore[override]
        return replace(MixtralConfig.weight_table, rename=_NAMES, carried=self.later_layers(self.num_mtp_modules))

    def attention_spec(self) -> AttentionSpec:
        return replace(super().attention_spec(), qk_norm=self.norm_spec(), qk_norm_per_head=False)

    def mlp_spec(self, index: int) -> ExpertsSpec:
        spec = super().mlp_spec(index)
        return replace(spec, router=replace(spec.router, scoring="sigmoid", selection_bias=True))

    def slides(self, index: int) -> bool:
        return False

    def rope(self) -> dict[str, Any]:
        share = {"partial_rotary_factor": self.rotary_dim / self.attention_spec().head_dim} if self.rotary_dim else {}
        return share | super().rope()


MiniMaxM2Model, MiniMaxM2ForCausalLM, MiniMaxM2ForSequenceClassification = register_decoder(MiniMaxM2Config)
