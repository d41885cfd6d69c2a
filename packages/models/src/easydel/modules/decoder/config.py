"""From config.json to a decoder's spec."""

from typing import Any, ClassVar, Self

from easydel.infra.base_module import ModelConfig, WeightTable
from easydel.infra.base_module.config import check_sizes
from easydel.infra.factory.hub import Json

from ..layers import AttentionSpec, ExpertsSpec, MLPSpec, NormSpec, Rotary
from .layer import LayerSpec
from .network import DecoderSpec

FULL, SLIDING = "full_attention", "sliding_attention"


class DecoderConfig(ModelConfig):
    """Describes Llama. Another family overrides the defaults and the methods in which it differs."""

    weight_table: ClassVar[WeightTable] = WeightTable()
    supports_partial_rotary: ClassVar[bool] = False
    _rope_keys: ClassVar[tuple[str, ...]] = ("rope_theta", "rope_scaling", "partial_rotary_factor")  # transformers 4's

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    rms_norm_eps: float = 1e-6
    max_position_embeddings: int = 2048
    tie_word_embeddings: bool = False
    attention_bias: bool = False
    attention_dropout: float = 0.0
    mlp_bias: bool = False
    sliding_window: int | None = None
    layer_types: list[str] | None = None
    rope_theta: float = 10000.0
    rope_scaling: Any = None
    rope_parameters: Any = None
    partial_rotary_factor: float | None = None
    original_max_position_embeddings: int | None = None

    def decoder_spec(self) -> DecoderSpec:
        keys = "vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads"
        check_sizes({key: getattr(self, key) for key in keys})
        self.require_causal()
        for key in ("use_bidirectional_attention", "add_cross_attention"):
            if getattr(self, key, False) not in (None, False, "vision"):
                raise ValueError(f"{key} in config.json is not supported")
        indices = range(self.num_hidden_layers)
        return DecoderSpec(
            vocabulary=self.vocab_size,
            width=self.hidden_size,
            layers=tuple(map(self.layer_spec, indices)),
            windows=tuple(map(self.window, indices)),
            rotaries=tuple(map(self.rotary_spec, indices)),
            norm=self.norm_spec(),
            padding_id=self.pad_token_id,
        )

    def layer_spec(self, index: int) -> LayerSpec:
        return LayerSpec(self.attention_spec(), self.mlp_spec(index), self.norm_spec())

    def norm_spec(self) -> NormSpec:
        return NormSpec("rms", self.rms_norm_eps)

    def mlp_spec(self, index: int) -> MLPSpec | ExpertsSpec:
        return MLPSpec(self.intermediate_size, self.hidden_act, bias=self.mlp_bias)

    def attention_spec(self) -> AttentionSpec:
        return AttentionSpec(
            heads=self.num_attention_heads,
            kv_heads=self.num_key_value_heads or self.num_attention_heads,
            head_dim=self.head_dim or self.hidden_size // self.num_attention_heads,
            bias=self.attention_bias,
            output_bias=self.attention_bias,
            dropout=self.attention_dropout,
        )

    def later_layers(self, count: int | None) -> tuple[str, ...]:
        """Patterns for layers that follow the model's own in a checkpoint, as those for multi-token prediction do."""
        return tuple(f"layers.{self.num_hidden_layers + n}" for n in range(count or 0))

    def window(self, index: int) -> int | None:
        """The most tokens that a layer sees."""
        return self.sliding_window if self.slides(index) else None

    def slides(self, index: int) -> bool:
        """Whether a layer sees only the last `sliding_window` tokens."""
        return False

    def listed_as_sliding(self, index: int, default: bool, name: str = SLIDING) -> bool:
        """What `layer_types` says of a layer, for the families that read it."""
        if self.layer_types is None:
            return default
        if index >= len(self.layer_types) or self.layer_types[index] not in (FULL, name):
            raise ValueError(f"layer_types in config.json needs {FULL!r} or {name!r} for each layer")
        return self.layer_types[index] == name

    def listed_as_rotary(self, index: int) -> bool:
        """What `no_rope_layers` says of a layer, for the families that read it. Despite the name, 1 means rotary."""
        if not self.no_rope_layers:
            return (index + 1) % self.positive("no_rope_layer_interval") != 0
        if index >= len(self.no_rope_layers):
            raise ValueError("no_rope_layers in config.json needs 0 or 1 for each layer")
        return bool(self.no_rope_layers[index])

    def rotary_spec(self, index: int) -> Rotary | None:
        return Rotary.from_parameters(self.rope(), self.attention_spec().head_dim, self.max_position_embeddings)

    def rope(self) -> dict[str, Any]:
        """The rotary settings as transformers 5 spells them, from either its spelling or that of transformers 4."""
        return self.completed_rope(self.rope_scaling or self.rope_parameters, self.rope_theta)

    def completed_rope(self, given: dict[str, Any] | None, theta: float) -> dict[str, Any]:
        rope = {"rope_theta": theta, "rope_type": (given or {}).get("type", "default")} | (given or {})
        if self.partial_rotary_factor is not None:
            rope.setdefault("partial_rotary_factor", self.partial_rotary_factor)
        if rope.get("partial_rotary_factor", 1) != 1 and not self.supports_partial_rotary:
            raise ValueError(f"config.json has a partial_rotary_factor, which a {self.model_type} model can't use")
        if self.original_max_position_embeddings and rope["rope_type"] in ("llama3", "yarn", "longrope"):
            rope["original_max_position_embeddings"] = self.original_max_position_embeddings
        return rope

    def rope_spellings(self) -> dict[str, Any]:
        """The rotary settings for both major versions of transformers."""
        rope = self.rope()
        keys = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
        scaling = {key: value for key, value in rope.items() if key not in keys}
        return keys | {
            "rope_parameters": rope,
            "rope_scaling": None if scaling == {"rope_type": "default"} else scaling,
        }

    def exported(self) -> dict[str, Any]:
        return super().exported() | self.rope_spellings()

    @classmethod
    def with_overrides(cls, values: Json, overrides: Json) -> Self:
        # An exported config.json has both spellings, and an override of one must not lose to the other.
        if overrides.keys() & cls._rope_keys:
            # With no settings at all, some families have a scaling.
            values = {**values, **cls(**values).rope_spellings(), "rope_parameters": {"rope_type": "default"}}
        elif "rope_parameters" in overrides:
            values = {**values, **cls(**values).rope_spellings(), "rope_scaling": None}
        return super().with_overrides(values, overrides)


class TwoRopesConfig(DecoderConfig):
    """The sliding layers have rotary settings of their own, and `rope_scaling` is only for the others."""

    _rope_keys = (*DecoderConfig._rope_keys, "rope_local_base_freq")
    rope_local_base_freq: float | None = None  # None is rope_theta

    def rope(self) -> dict[str, Any]:
        given = (self.rope_parameters or {}).get(FULL) or {}
        return self.completed_rope(given | (self.rope_scaling or {}), self.rope_theta)

    def sliding_rope(self) -> dict[str, Any]:
        given = (self.rope_parameters or {}).get(SLIDING)
        return self.completed_rope(given, self.rope_local_base_freq or self.rope_theta)

    def rotary_spec(self, index: int) -> Rotary:
        rope = self.sliding_rope() if self.slides(index) else self.rope()
        return Rotary.from_parameters(rope, self.attention_spec().head_dim, self.max_position_embeddings)

    def rope_spellings(self) -> dict[str, Any]:
        return super().rope_spellings() | {
            "rope_local_base_freq": self.sliding_rope()["rope_theta"],
            "rope_parameters": {FULL: self.rope(), SLIDING: self.sliding_rope()},
        }
