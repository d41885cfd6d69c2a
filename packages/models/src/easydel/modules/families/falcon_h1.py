"""Falcon-H1: attention and Mamba-2 side by side in every layer, with a constant factor on most paths."""

from dataclasses import dataclass, replace
from typing import Any

from easydel.infra.base_module import Runtime, WeightTable
from easydel.infra.base_module.shapes import Hidden

from ..decoder import DecoderSpec, LayerSpec, register_decoder
from ..decoder.hybrid import MambaHybridConfig
from ..layers import AttentionSpec, Mamba2Spec, Mixer, MLPSpec, Where
from ..layers.mlp import MLP, Inner


@dataclass(frozen=True)
class SideBySideSpec:
    attention: AttentionSpec
    mamba: Mamba2Spec
    input_gains: tuple[float, float]
    output_gains: tuple[float, float]

    def build(self, width: int, runtime: Runtime) -> "SideBySide":
        return SideBySide(self, width, runtime)


class SideBySide(Mixer):
    reads_distinct = True

    def __init__(self, spec: SideBySideSpec, width: int, runtime: Runtime) -> None:
        self.spec = spec
        self.self_attn = spec.attention.build(width, runtime)
        self.mamba = spec.mamba.build(width, runtime)
        self.state: Any = self.self_attn.state, self.mamba.state

    @property
    def paged_state(self) -> Any:
        return self.self_attn.paged_state, self.mamba.paged_state

    def extend(self, x: Hidden, state: Any, where: Where) -> tuple[Hidden, Any]:
        before, after = self.spec.input_gains, self.spec.output_gains
        attended, keys = self.self_attn.extend(x * before[0], state[0], where)
        scanned, memory = self.mamba.extend(x * before[1], state[1], where)
        return attended * after[0] + scanned * after[1], (keys, memory)


@dataclass(frozen=True, kw_only=True)
class ScaledMLPSpec(MLPSpec):
    gate_gain: float
    output_gain: float

    def activate(self, gate: Inner, up: Inner) -> Inner:
        return super().activate(gate * self.gate_gain, up)

    def build(self, width: int, runtime: Runtime, groups: int | None = None) -> "ScaledMLP":
        return ScaledMLP(self, width, runtime, groups)


class ScaledMLP(MLP):
    spec: ScaledMLPSpec
    reads_distinct = True

    def __call__(self, x: Hidden, *args: Any, **options: Any) -> Hidden:
        return super().__call__(x, *args, **options) * self.spec.output_gain


class FalconH1Config(MambaHybridConfig):
    model_type = "falcon_h1"
    weight_table = WeightTable(
        rename={
            "^model.norm": "model.final_layernorm",
            "mixers": "",
            "post_attention_layernorm": "pre_ff_layernorm",
            "mlp": "feed_forward",
        }
    )
    vocab_size = 128000
    intermediate_size = 14336
    num_key_value_heads = 8
    rms_norm_eps = 1e-5
    max_position_embeddings = 8192
    pad_token_id = 0
    mamba_d_ssm = 1024
    mamba_norm_before_gate = True
    mamba_rms_norm = projectors_bias = False
    embedding_multiplier = lm_head_multiplier = key_multiplier = 1.0
    attention_in_multiplier = attention_out_multiplier = ssm_in_multiplier = ssm_out_multiplier = 1.0
    mlp_multipliers: list[float] | None = None
    ssm_multipliers: list[float] | None = None

    def multipliers(self, key: str, count: int) -> tuple[float, ...]:
        given = getattr(self, key) or [1.0] * count
        if not isinstance(given, list) or len(given) != count:
            raise ValueError(f"{key} in config.json must be {count} numbers, not {given!r}")
        return tuple(given)

    def attention_spec(self) -> AttentionSpec:
        spec = super().attention_spec()
        return replace(spec, scale=self.key_multiplier * spec.head_dim**-0.5)

    def mixer_spec(self) -> Mamba2Spec:
        spec = replace(super().mixer_spec(), output_bias=self.projectors_bias)
        spec = replace(spec, norm="before_gate" if self.mamba_norm_before_gate else "after_gate")
        return replace(
            spec, norm=spec.norm if self.mamba_rms_norm else None, gains=self.multipliers("ssm_multipliers", 5)
        )

    def mlp_spec(self, index: int) -> MLPSpec:
        gate, output = self.multipliers("mlp_multipliers", 2)
        return ScaledMLPSpec(
            self.intermediate_size, self.hidden_act, bias=self.mlp_bias, gate_gain=gate, output_gain=output
        )

    def layer_spec(self, index: int) -> LayerSpec:
        before = self.attention_in_multiplier, self.ssm_in_multiplier
        after = self.attention_out_multiplier, self.ssm_out_multiplier
        mixers = SideBySideSpec(self.attention_spec(), self.mixer_spec(), before, after)
        return LayerSpec(mixers, self.mlp_spec(index), self.norm_spec(), mixer_name="mixers")

    def decoder_spec(self) -> DecoderSpec:
        spec = super().decoder_spec()
        return replace(spec, embedding_scale=self.embedding_multiplier, logit_scale=self.lm_head_multiplier)


FalconH1Model, FalconH1ForCausalLM, FalconH1ForSequenceClassification = register_decoder(FalconH1Config)
