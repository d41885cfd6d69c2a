"""Nemotron-H: each layer is one block, be it Mamba-2, attention without positions, an MLP or experts."""

from dataclasses import replace
from typing import Any

from easydel.infra.base_module import WeightTable

from ..decoder import LayerSpec, register_decoder
from ..decoder.config import FULL
from ..decoder.hybrid import LINEAR, HybridConfig
from ..layers import ExpertsSpec, Mamba2Spec, MLPSpec, RouterSpec
from .mamba2 import NAMES, Mamba2Config

_LETTERS = {"M": LINEAR, "*": FULL, "-": "mlp", "E": "moe"}
_KEYS = {"layer_types": "layers_block_type", "mamba_n_groups": "n_groups", "mamba_d_conv": "conv_kernel"}
_KEYS |= {"mamba_dt_limit": "time_step_limit", "mamba_conv_bias": "use_conv_bias"}
_KEYS |= {"num_heads": "mamba_num_heads", "state_size": "ssm_state_size", "hidden_act": "mamba_hidden_act"}


class NemotronHConfig(Mamba2Config, HybridConfig):
    model_type = "nemotron_h"
    weight_table = WeightTable(
        rename=NAMES | {"post_attention_layernorm": "norm", "mlp": "mixer"},
        aliases={"^model": "backbone"},
        modules={"^backbone": "model"},
        prefix="backbone",
        carried=("^mtp",),
        joins_experts=True,
    )
    own_names = _KEYS
    layer_kinds = tuple(_LETTERS.values())
    layers_block_type: list[str] | None = None
    mtp_layers_block_type: list[str] | None = None  # of layers that only pass through
    hybrid_override_pattern = "ME*-"
    vocab_size = 131072
    intermediate_size = 21504
    num_key_value_heads = n_routed_experts = 8
    head_dim = mamba_num_heads = ssm_state_size = 128
    mamba_head_dim = 64
    mamba_hidden_act, mlp_hidden_act = "silu", "relu2"
    max_position_embeddings = 4096
    initializer_range = 0.02
    pad_token_id = 0
    residual_in_fp32 = False
    moe_intermediate_size = moe_shared_expert_intermediate_size = 7688
    moe_latent_size: int | None = None
    num_experts_per_tok = 2
    n_group = topk_group = 1
    norm_topk_prob = True
    routed_scaling_factor = 1.0

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        self.num_hidden_layers = len(self.layer_types or self.default_layer_types())
        if values.get("num_hidden_layers") not in (None, self.num_hidden_layers):
            raise ValueError(f"config.json lists {self.num_hidden_layers} layers, which num_hidden_layers must equal")

    def default_layer_types(self) -> list[str]:
        return [_LETTERS.get(letter, letter) for letter in self.hybrid_override_pattern]

    def mixer_spec(self) -> Mamba2Spec:
        return replace(super().mixer_spec(), value_dim=self.mamba_head_dim)

    def mlp_spec(self, index: int) -> MLPSpec | ExpertsSpec:
        mlp = MLPSpec(self.intermediate_size, self.mlp_hidden_act, gated=False, bias=self.mlp_bias)
        if self.layer_type(index) == "mlp":
            return mlp
        router = RouterSpec(self.n_routed_experts, self.num_experts_per_tok, "sigmoid", self.norm_topk_prob)
        router = replace(router, scale=self.routed_scaling_factor, selection_bias=True)
        router = replace(router, groups=self.positive("n_group"), active_groups=self.topk_group)
        expert = replace(mlp, hidden=self.moe_intermediate_size, bias=False)
        shared = replace(mlp, hidden=self.moe_shared_expert_intermediate_size)
        return ExpertsSpec(router, expert, shared_mlp=shared, latent=self.moe_latent_size)

    def layer_spec(self, index: int) -> LayerSpec:
        spec, kind = super().layer_spec(index), self.layer_type(index)
        if kind == FULL:
            return replace(spec, attention=replace(self.attention_spec(), bias=False, output_bias=False))
        return spec if kind == LINEAR else replace(spec, attention=None, mlp=self.mlp_spec(index))


NemotronHModel, NemotronHForCausalLM, NemotronHForSequenceClassification = register_decoder(NemotronHConfig)
