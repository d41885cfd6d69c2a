"""Qwen3.5's text models with experts: beside the routed ones, a shared one behind a gate."""

from dataclasses import replace

from easydel.infra.base_module import WeightTable
from easydel.infra.base_module.hf.source import Source

from ..decoder import register_decoder
from ..layers import ExpertsSpec, MLPSpec, RouterSpec
from .qwen3_5_text import Qwen3_5TextConfig


class Qwen3_5MoeTextConfig(Qwen3_5TextConfig):
    model_type = "qwen3_5_moe_text"
    hidden_size = 2048
    num_hidden_layers = 40
    num_key_value_heads = 2
    num_experts = 256
    num_experts_per_tok = 8
    moe_intermediate_size = shared_expert_intermediate_size = 512
    router_aux_loss_coef = 0.001
    _packed = False  # All of a layer's experts are in two tensors.
    _unsaved = ("_packed",)

    @property
    def weight_table(self) -> WeightTable:  # type: ignore[override]
        packed = {r"experts.{}.(\w+).weight": r"experts.\1"} if self._packed else {}
        return replace(super().weight_table, rename={"shared_experts": "shared_expert"} | packed, joins_experts=True)

    def fit_checkpoint(self, source: Source | None) -> None:
        # transformers reads both layouts. An export has that of its source.
        if source and any(name.endswith("experts.gate_up_proj") and name[:4] != "mtp." for name in source.tensors()):
            self._packed = True

    def router_spec(self) -> RouterSpec:
        return RouterSpec(self.num_experts, self.num_experts_per_tok)

    def mlp_spec(self, index: int) -> MLPSpec | ExpertsSpec:
        expert = MLPSpec(self.moe_intermediate_size, self.hidden_act, fused="halves" if self._packed else None)
        shared = MLPSpec(self.shared_expert_intermediate_size, self.hidden_act)
        return ExpertsSpec(self.router_spec(), expert, shared_mlp=shared, shared_gate=True)


Qwen3_5MoeTextModel, Qwen3_5MoeForCausalLM, Qwen3_5MoeTextForSequenceClassification = register_decoder(
    Qwen3_5MoeTextConfig, causal_lm="Qwen3_5MoeForCausalLM"
)
