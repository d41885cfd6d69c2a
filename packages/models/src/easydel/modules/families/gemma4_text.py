"""Gemma 4's text models.

The full layers have wider heads. The small models give each layer an embedding of its own, and their last layers read
earlier layers' keys. The model with experts runs them beside a dense MLP.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from easydel.infra.base_module import Runtime, WeightTable
from easydel.infra.base_module.shapes import Hidden, Ids, Real

from ..decoder import Decoder, DecoderLayer, DecoderSpec, LayerSpec, register_decoder
from ..decoder.config import FULL, TwoRopesConfig
from ..decoder.layer import Result
from ..layers import (
    AttentionSpec,
    Embed,
    ExpertsSpec,
    Linear,
    MLPSpec,
    NormSpec,
    Rotary,
    RouterSpec,
    activation,
    buffer,
    param,
)
from ..layers.experts import Load, MixtureOfExperts, load_of
from .gemma2 import Gemma2Config

_NAMES = {
    **Gemma2Config.weight_table.rename,
    "mlp.shared_experts": "mlp",
    r"mlp.experts.{}.(\w+).weight": r"experts.\1",
    "mlp.gate": "router.proj",
    "mlp.router_norm.weight": "router.scale",
    "mlp.per_expert_scale": "router.per_expert_scale",
    "mlp.dense_input_norm": "pre_feedforward_layernorm",
    "mlp.dense_output_norm": "post_feedforward_layernorm_1",
    "mlp.routed_input_norm": "pre_feedforward_layernorm_2",
    "mlp.routed_output_norm": "post_feedforward_layernorm_2",
}


@dataclass(frozen=True, kw_only=True)
class DenseAndRoutedSpec(ExpertsSpec):
    norm: NormSpec

    def build(self, width: int, runtime: Runtime) -> "DenseAndRouted":
        return DenseAndRouted(self, width, runtime)


class DenseAndRouted(MixtureOfExperts):
    """The dense MLP, the router and the experts each normalize the input for themselves."""

    reads_distinct = True

    def __init__(self, spec: DenseAndRoutedSpec, width: int, runtime: Runtime) -> None:
        super().__init__(spec, width, runtime)
        self.dense_input_norm, self.dense_output_norm = (spec.norm.build(width, runtime) for _ in range(2))
        self.routed_input_norm, self.routed_output_norm = (spec.norm.build(width, runtime) for _ in range(2))
        self.router_norm = spec.norm.build(width, runtime)
        self.per_expert_scale = param((spec.router.experts,), runtime, kind="norm", init="ones")

    def __call__(self, x: Hidden, real: Real) -> tuple[Hidden, Load]:
        chosen, weights, probabilities = self.gate(self.router_norm(x) * x.shape[-1] ** -0.5)
        routed = self.dispatch(self.routed_input_norm(x), chosen, weights * self.per_expert_scale[...][chosen])
        dense = self.shared_experts(self.dense_input_norm(x))
        y = self.dense_output_norm(dense) + self.routed_output_norm(checkpoint_name(routed, "moe_output"))
        return y, load_of(chosen, probabilities, real)


@dataclass(frozen=True, kw_only=True)
class Gemma4LayerSpec(LayerSpec):
    own_width: int  # of the layer's own embedding; 0 is none
    activation: str

    def build(self, width: int, runtime: Runtime) -> "Gemma4Layer":
        return Gemma4Layer(self, width, runtime)


class Gemma4Layer(DecoderLayer):
    spec: Gemma4LayerSpec
    reads_distinct = True

    def __init__(self, spec: Gemma4LayerSpec, width: int, runtime: Runtime) -> None:
        super().__init__(spec, width, runtime)
        self.layer_scalar = buffer((1,), "ones")
        if isinstance(self.mlp, DenseAndRouted):
            self.post_attention_layernorm = None
        if spec.own_width:
            self.per_layer_input_gate = Linear(width, spec.own_width, runtime)
            self.per_layer_projection = Linear(spec.own_width, width, runtime, axes=(None, "embed"))
            self.post_per_layer_input_norm = spec.norm.build(width, runtime)

    def __call__(self, *args: Any, embedding: Float[Array, "batch length own"] | None = None, **own: Any) -> Result:
        x, kept = super().__call__(*args, **own)
        if embedding is not None:
            gate = activation(self.spec.activation)(self.per_layer_input_gate(x))
            x += self.post_per_layer_input_norm(self.per_layer_projection(gate * embedding))
        return (x * self.layer_scalar[...]).astype(x.dtype), kept


@dataclass(frozen=True, kw_only=True)
class PerLayerEmbeddingsSpec(DecoderSpec):
    own_width: int
    own_vocabulary: int

    def build(self, runtime: Runtime) -> "PerLayerEmbeddings":
        return PerLayerEmbeddings(self, runtime)


class PerLayerEmbeddings(Decoder):
    """A layer's own embedding of a token is the sum of a table's row and a projection of the common embedding."""

    spec: PerLayerEmbeddingsSpec
    reads_distinct = True

    def __init__(self, spec: PerLayerEmbeddingsSpec, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        total = len(spec.layers) * spec.own_width
        self.embed_tokens_per_layer = Embed(spec.own_vocabulary, total, runtime, padding_id=spec.padding_id)
        self.per_layer_model_projection = Linear(spec.width, total, runtime)
        self.per_layer_projection_norm = spec.norm.build(spec.own_width, runtime)

    def layer_inputs(self, x: Hidden, ids: Ids | None) -> Sequence[dict[str, Any]]:
        if ids is None:
            raise ValueError("This Gemma 4 has an embedding for each layer, so it needs input_ids, not inputs_embeds")
        spec, shape = self.spec, (*x.shape[:2], len(self.spec.layers), -1)
        ids = jnp.where((ids < 0) | (ids >= spec.own_vocabulary), spec.padding_id or 0, ids)
        found = self.embed_tokens_per_layer(ids).reshape(shape) * spec.own_width**0.5
        projected = self.per_layer_projection_norm(self.per_layer_model_projection(x).reshape(shape) * spec.width**-0.5)
        return [{"embedding": own} for own in jnp.unstack((found + projected) * 0.5**0.5, axis=2)]


class Gemma4TextConfig(TwoRopesConfig):
    model_type = "gemma4_text"
    supports_partial_rotary = True
    vocab_size = vocab_size_per_layer_input = 262144
    hidden_size = 2304
    hidden_size_per_layer_input = 256
    intermediate_size = 9216
    num_hidden_layers = 30
    num_attention_heads = 8
    num_key_value_heads = 4
    head_dim = 256
    hidden_activation = "gelu_pytorch_tanh"
    max_position_embeddings = 131072
    tie_word_embeddings = True
    pad_token_id = 0
    sliding_window = 512
    rope_theta = 1e6
    rope_local_base_freq = 1e4
    final_logit_softcapping: float | None = None
    use_bidirectional_attention: str | None = None
    global_head_dim = 512
    num_global_key_value_heads: int | None = None
    per_layer_config: dict[str, dict[str, int]] | None = None  # transformers' own spelling of those two
    num_kv_shared_layers = 0
    attention_k_eq_v = use_double_wide_mlp = enable_moe_block = False
    num_experts = top_k_experts = moe_intermediate_size = 0

    @property
    def weight_table(self) -> WeightTable:  # type: ignore[override]
        # Releases hold key and value weights even for the layers that borrow theirs.
        borrowers = (index for index in range(self.num_hidden_layers) if self.lender(index) is not None)
        unused = tuple(f"layers.{index}.self_attn.[kv]_(proj|norm)" for index in borrowers)
        return WeightTable(rename=_NAMES, carried=unused)

    def slides(self, index: int) -> bool:
        return self.listed_as_sliding(index, (index + 1) % 6 != 0) and index < self.num_hidden_layers - 1

    def lender(self, index: int) -> int | None:
        """The last layer of the same kind that has keys of its own, if this one has none."""
        if index < (first := self.num_hidden_layers - self.num_kv_shared_layers):
            return None
        if not (alike := [other for other in range(first) if self.slides(other) == self.slides(index)]):
            raise ValueError(f"num_kv_shared_layers in config.json leaves layer {index} no earlier one of its kind")
        return alike[-1]

    def attention_of(self, index: int) -> AttentionSpec:
        spec, full, norm = self.attention_spec(), not self.slides(index), self.norm_spec()
        sizes = {"head_dim": spec.head_dim, "num_key_value_heads": spec.kv_heads}
        if self.per_layer_config is not None:
            own = {int(key): value for key, value in self.per_layer_config.items()}.get(index, {})
            if unknown := own.keys() - sizes.keys():
                raise ValueError(f"per_layer_config in config.json can't set {', '.join(sorted(unknown))}")
            sizes |= own
        elif full:
            sizes["head_dim"] = self.global_head_dim
            if self.attention_k_eq_v and self.num_global_key_value_heads:
                sizes["num_key_value_heads"] = self.num_global_key_value_heads
        return replace(
            spec,
            head_dim=sizes["head_dim"],
            kv_heads=sizes["num_key_value_heads"],
            scale=1.0,
            qk_norm=norm,
            value_norm=replace(norm, weight=False),
            keys_as_values=full and self.attention_k_eq_v,
            looks_ahead=not full and self.use_bidirectional_attention == "vision",
            borrows=self.lender(index) is not None,
        )

    def mlp_spec(self, index: int) -> MLPSpec | ExpertsSpec:
        wide = self.use_double_wide_mlp and self.lender(index) is not None
        dense = MLPSpec(self.intermediate_size * (2 if wide else 1), self.hidden_activation)
        if not self.enable_moe_block:
            return dense
        if not (self.num_experts and self.top_k_experts and self.moe_intermediate_size):
            raise ValueError("enable_moe_block in config.json needs num_experts, top_k_experts, moe_intermediate_size")
        router = RouterSpec(self.num_experts, self.top_k_experts)
        expert = MLPSpec(self.moe_intermediate_size, self.hidden_activation, fused="halves")
        return DenseAndRoutedSpec(router, expert, shared_mlp=dense, norm=self.norm_spec())

    def layer_spec(self, index: int) -> LayerSpec:
        return Gemma4LayerSpec(
            self.attention_of(index),
            self.mlp_spec(index),
            self.norm_spec(),
            norm_outputs=True,
            lender=self.lender(index),
            own_width=self.hidden_size_per_layer_input or 0,
            activation=self.hidden_activation,
        )

    def decoder_spec(self) -> DecoderSpec:
        spec, width = super().decoder_spec(), self.hidden_size_per_layer_input
        spec = replace(spec, embedding_scale=self.hidden_size**0.5, scales_noise=False)
        spec = replace(spec, logit_softcap=self.final_logit_softcapping)
        if not width:
            return spec
        return PerLayerEmbeddingsSpec(**vars(spec), own_width=width, own_vocabulary=self.vocab_size_per_layer_input)

    def rotary_spec(self, index: int) -> Rotary:
        rope = self.sliding_rope() if self.slides(index) else self.rope()
        return Rotary.from_parameters(rope, self.attention_of(index).head_dim, self.max_position_embeddings)

    def rope(self) -> dict[str, Any]:
        given = (self.rope_parameters or {}).get(FULL) or {"rope_type": "proportional", "partial_rotary_factor": 0.25}
        return self.completed_rope(given | (self.rope_scaling or {}), self.rope_theta)

    def rope_spellings(self) -> dict[str, Any]:
        scaling = {key: value for key, value in self.rope().items() if key != "rope_theta"}
        return super().rope_spellings() | {"rope_scaling": scaling, "partial_rotary_factor": None}

    def exported(self) -> dict[str, Any]:
        # transformers 4 has no Gemma 4, and 5 would take its spelling for the settings of all layers.
        old = ("rope_theta", "rope_scaling", "rope_local_base_freq", "partial_rotary_factor")
        return {key: value for key, value in super().exported().items() if key not in old}


Gemma4TextModel, Gemma4ForCausalLM, Gemma4TextForSequenceClassification = register_decoder(
    Gemma4TextConfig, causal_lm="Gemma4ForCausalLM"
)
