"""Granite 4: Mamba-2 or attention, then a shared expert and any routed ones, with Granite's constant factors."""

from dataclasses import replace

from easydel.infra.base_module import WeightTable

from ..decoder import register_decoder
from ..decoder.hybrid import MambaHybridConfig
from ..layers import ExpertsSpec, Mamba2Spec, MLPSpec, Rotary, RouterSpec
from .granite import GraniteConfig


class GraniteMoeHybridConfig(GraniteConfig, MambaHybridConfig):
    model_type = "granitemoehybrid"
    weight_table = WeightTable(
        rename={
            "mlp.gate": "block_sparse_moe.router.layer",
            "mlp.experts.{}": "block_sparse_moe",
            r"mlp(\.shared_experts)?": "shared_mlp",
            "gate_up_proj": "input_linear",
            "down_proj": "output_linear",
        },
        modules={
            "block_sparse_moe.input_linear": "block_sparse_moe.experts.gate_up_proj",
            "block_sparse_moe.output_linear": "block_sparse_moe.experts.down_proj",
            "router.layer": "router",
        },
    )
    own_names = {"layers_block_type": "layer_types"}  # noqa: RUF012
    position_embedding_type: str | None = None
    shared_intermediate_size = 1024
    num_local_experts = 8
    num_experts_per_tok = 2
    router_aux_loss_coef = 0.001

    def mixer_spec(self) -> Mamba2Spec:
        return replace(super().mixer_spec(), adapts_output=True)

    def rotary_spec(self, index: int) -> Rotary | None:
        return super().rotary_spec(index) if self.position_embedding_type == "rope" else None

    def mlp_spec(self, index: int) -> MLPSpec | ExpertsSpec:
        shared = MLPSpec(self.shared_intermediate_size, self.hidden_act, fused="halves")
        if not self.num_local_experts:
            return shared
        router = RouterSpec(self.num_local_experts, self.num_experts_per_tok)
        return ExpertsSpec(router, replace(shared, hidden=self.intermediate_size), shared_mlp=shared)


GraniteMoeHybridModel, GraniteMoeHybridForCausalLM, GraniteMoeHybridForSequenceClassification = register_decoder(
    GraniteMoeHybridConfig
)
