"""ModernBERT: rotary positions, gated MLPs, no biases, and a window in two layers of three."""

from dataclasses import replace
from typing import Any, Self

import jax.numpy as jnp

from easydel.infra.base_module import EasyDeLBaseModule, Runtime, WeightTable, compiled
from easydel.infra.base_module.shapes import Hidden, Ids, Mask
from easydel.infra.factory import TaskType
from easydel.infra.factory.hub import Json

from ..decoder.config import FULL, SLIDING
from ..decoder.tasks import Logits
from ..encoder import Encoder, EncoderConfig, EncoderSpec, Pooled
from ..encoder.text import text_scope
from ..inputs import check_ids, real_tokens, segment_starts
from ..layers import Dropout, Embed, Linear, MLPSpec, NormSpec, Rotary, activation
from ..layers.attention import NO_WINDOW
from ..registration import register

_NAMES = {
    "tokens": "embeddings.tok_embeddings",
    "input_norm": "embeddings.norm",
    "output_norm": "final_norm",
    "attention_norm": "attn_norm",
    "attention": "attn",
    "qkv_proj": "Wqkv",
    "gate_up_proj": "Wi",
    "o_proj|down_proj": "Wo",
    "^(dense|norm)": r"head.\1",
}


class ModernBertConfig(EncoderConfig):
    model_type = "modernbert"
    vocab_size = 50368
    num_hidden_layers = 22
    intermediate_size = 1152
    max_position_embeddings = 8192
    pad_token_id = 50283
    hidden_activation = classifier_activation = "gelu"
    norm_eps = 1e-5
    norm_bias = attention_bias = mlp_bias = classifier_bias = False
    embedding_dropout = attention_dropout = mlp_dropout = classifier_dropout = 0.0
    classifier_pooling = "cls"
    local_attention = 128  # a token sees half as many on each side
    global_attn_every_n_layers = 3
    layer_types: list[str] | None = None
    global_rope_theta = 160000.0
    local_rope_theta: float | None = 10000.0
    rope_parameters: Any = None
    rope_scaling: Any = None

    @classmethod
    def with_overrides(cls, values: Json, overrides: Json) -> Self:
        # transformers 5 writes the two bases as rope_parameters, to which an override of one must not lose.
        for kind, key in (FULL, "global_rope_theta"), (SLIDING, "local_rope_theta"):
            if overrides.get(key) and (rope := values.get("rope_parameters") or {}).get(kind):
                values = values | {"rope_parameters": rope | {kind: rope[kind] | {"rope_theta": overrides[key]}}}
        return super().with_overrides(values, overrides)

    def encoder_spec(self, **options: Any) -> EncoderSpec:
        spec = super().encoder_spec(input_norm=True, first_attention_norm=False)
        bias, rate = self.attention_bias, self.attention_dropout
        return replace(
            spec.with_attention(fused="thirds", bias=bias, output_bias=bias, dropout=rate),
            mlp=MLPSpec(
                self.intermediate_size, self.hidden_activation, True, self.mlp_bias, "halves", self.mlp_dropout
            ),
            norm=NormSpec("layer", self.norm_eps, bias=self.norm_bias),
            attention_output_dropout=rate,
        )

    def kinds(self) -> list[str]:
        every, count = self.positive("global_attn_every_n_layers"), self.num_hidden_layers
        kinds = self.layer_types or [SLIDING if index % every else FULL for index in range(count)]
        if len(kinds) < count or {*kinds} - {FULL, SLIDING}:
            raise ValueError(f"layer_types in config.json needs {FULL!r} or {SLIDING!r} for each layer")
        return kinds[:count]

    def rotary_spec(self, kind: str) -> Rotary:
        theta = self.local_rope_theta if kind == SLIDING and self.local_rope_theta else self.global_rope_theta
        given = ((self.rope_parameters or {}).get(kind) or {}) | (self.rope_scaling or {})
        rope = {"rope_theta": theta, "rope_type": given.get("type", "default")} | given
        rotary = Rotary.from_parameters(
            rope, self.hidden_size // self.num_attention_heads, self.max_position_embeddings
        )
        if rotary.limit:
            raise ValueError(f"A modernbert model can't use the rotary scaling {rope['rope_type']!r} in config.json")
        return rotary


class RotaryTextEncoder(Encoder):
    def __init__(self, config: ModernBertConfig, runtime: Runtime) -> None:
        super().__init__(config.encoder_spec(), runtime)
        self.dropout = Dropout(config.embedding_dropout)
        self.tokens = Embed(config.vocab_size, config.hidden_size, runtime, padding_id=config.pad_token_id)
        self.rotaries = tuple(map(config.rotary_spec, config.kinds()))
        self.windows = tuple(config.local_attention // 2 + 1 if k == SLIDING else NO_WINDOW for k in config.kinds())

    def __call__(
        self, ids: Ids, mask: Mask | None, *, position_ids: Ids | None = None, segment_ids: Ids | None = None
    ) -> Hidden:
        scope = text_scope(check_ids(ids).shape, mask, segment_ids)
        if position_ids is None:
            position_ids = jnp.arange(ids.shape[1])[None] - (0 if segment_ids is None else segment_starts(segment_ids))
        angles = {rotary: rotary.angles(position_ids) for rotary in dict.fromkeys(self.rotaries)}
        own = [
            {"scope": scope._replace(window=window), "angles": angles[rotary]}
            for window, rotary in zip(self.windows, self.rotaries, strict=True)
        ]
        return self.run(self.tokens(ids), scope, per_layer=own).hidden


class ModernBertModule(EasyDeLBaseModule):
    config_class = ModernBertConfig
    weight_table = WeightTable(rename=_NAMES, droppable=("^(head|decoder|classifier)",), heads=("^(head|classifier)",))

    def __init__(self, config: ModernBertConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        self.model = RotaryTextEncoder(config, runtime)

    @property
    def max_positions(self) -> int:
        return self.config.max_position_embeddings


@register(TaskType.BASE_MODULE)
class ModernBertModel(ModernBertModule):
    weight_table = replace(ModernBertModule.weight_table, rename=_NAMES | {"^model": ""})

    @compiled
    def __call__(self, input_ids: Ids, attention_mask: Mask | None = None, **inputs: Any) -> Pooled:
        """`inputs` are `position_ids` and `segment_ids` (0 is padding)."""
        return Pooled(self.model(input_ids, attention_mask, **inputs))


@register(TaskType.SEQUENCE_CLASSIFICATION)
class ModernBertForSequenceClassification(ModernBertModule):
    def __init__(self, config: ModernBertConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        if config.classifier_pooling not in ("cls", "mean"):
            raise ValueError(f"classifier_pooling in config.json is 'cls' or 'mean', not {config.classifier_pooling!r}")
        activation(config.classifier_activation)
        self.dense = Linear(config.hidden_size, config.hidden_size, runtime, bias=config.classifier_bias)
        self.norm = self.model.spec.norm.build(config.hidden_size, runtime)
        self.dropout = Dropout(config.classifier_dropout)
        self.classifier = Linear(config.hidden_size, config.num_labels, runtime, bias=True)

    @compiled
    def __call__(self, input_ids: Ids, attention_mask: Mask | None = None, **inputs: Any) -> Logits:
        """Scores each row's first token, or the mean of its real ones. `inputs` are the base model's."""
        hidden = self.model(input_ids, attention_mask, **inputs)
        pooled = hidden[:, 0]
        if self.config.classifier_pooling == "mean":
            real = real_tokens(input_ids.shape, attention_mask, inputs.get("segment_ids"))[..., None]
            pooled = jnp.where(real, hidden, 0).sum(1, jnp.float32) / jnp.maximum(real.sum(1), 1)
        pooled = self.norm(activation(self.config.classifier_activation)(self.dense(pooled)))
        return Logits(self.classifier(self.dropout(pooled)).astype(jnp.float32))
