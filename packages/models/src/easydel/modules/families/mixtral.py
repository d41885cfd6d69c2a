"""Mixtral: Mistral with experts."""

from easydel.infra.base_module import WeightTable

from ..decoder import register_decoder
from ..layers import ExpertsSpec, MLPSpec, RouterSpec
from .mistral import MistralConfig


class MixtralConfig(MistralConfig):
    model_type = "mixtral"
    weight_table = WeightTable(
        rename={"mlp": "block_sparse_moe", "gate_proj": "w1", "down_proj": "w2", "up_proj": "w3"},
        aliases={"mlp": "block_sparse_moe"},
        # PEFT renames single experts itself, but not a router.
        modules={"block_sparse_moe.(gate|e_score_correction_bias|experts.(gate_up|down)_proj)": r"mlp.\1"},
    )
    rms_norm_eps = 1e-5
    rope_theta = 1e6
    sliding_window = None
    num_local_experts = 8
    num_experts_per_tok = 2
    router_aux_loss_coef = 0.001
    router_jitter_noise = 0.0

    def mlp_spec(self, index: int) -> ExpertsSpec:
        router = RouterSpec(self.num_local_experts, self.num_experts_per_tok)
        return ExpertsSpec(router, MLPSpec(self.intermediate_size, self.hidden_act), jitter=self.router_jitter_noise)


MixtralModel, MixtralForCausalLM, MixtralForSequenceClassification = register_decoder(MixtralConfig)
