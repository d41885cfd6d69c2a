"""BERT, and the models that RoBERTa and DistilBERT share with it."""

from dataclasses import replace
from typing import Any, ClassVar

import jax.numpy as jnp

from easydel.infra.base_module import EasyDeLBaseModule, Runtime, WeightTable, compiled
from easydel.infra.base_module.shapes import Ids, Mask
from easydel.infra.factory import TaskType

from ..decoder.tasks import Logits
from ..encoder import EncoderConfig, Pooled, Projector, TextEncoder, TextSpec
from ..layers import Dropout, Linear
from ..registration import register

POST_NORM = {"norm_first": False, "input_norm": True, "output_norm": False}
EMBEDDINGS = {
    "tokens": "embeddings.word_embeddings",
    "positions": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "input_norm": "embeddings.LayerNorm",
}
LAYERS = {
    "layers": "encoder.layer",
    "q_proj": "self.query",
    "k_proj": "self.key",
    "v_proj": "self.value",
    "o_proj": "output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "mlp.up_proj": "intermediate.dense",
    "mlp.down_proj": "output.dense",
    "mlp_norm": "output.LayerNorm",
}
# The heads of pretraining and of every fine-tuning task, and index buffers that older checkpoints hold.
_DROPPABLE = (
    "^(cls|lm_head|vocab_transform|vocab_layer_norm|vocab_projector|pooler|pre_classifier|classifier|qa_outputs)",
    "embeddings.(position_ids|token_type_ids)",
)


class BertConfig(EncoderConfig):
    model_type = "bert"
    names: ClassVar[dict[str, str]] = (
        EMBEDDINGS | LAYERS | {"head.linear_1": "model.pooler.dense", "head.linear_2": "classifier"}
    )
    has_pooler: ClassVar[bool] = True
    head_activation: ClassVar[str] = "tanh"
    vocab_size = 30522
    max_position_embeddings = 512
    type_vocab_size = 2
    hidden_dropout_prob = attention_probs_dropout_prob = 0.1
    classifier_dropout: float | None = None
    position_embedding_type = "absolute"
    is_decoder = add_cross_attention = False
    pad_token_id = 0

    @property
    def base_name(self) -> str:
        """Of the encoder, in a checkpoint with a head."""
        return self.model_type

    def text_spec(self) -> TextSpec:
        if self.is_decoder or self.add_cross_attention or self.position_embedding_type not in (None, "absolute"):
            raise ValueError("is_decoder, add_cross_attention and relative positions in config.json are not supported")
        encoder = self.encoder_spec(**POST_NORM, dropout=self.hidden_dropout_prob)
        encoder = encoder.with_attention(dropout=self.attention_probs_dropout_prob)
        return TextSpec(encoder, self.vocab_size, self.max_position_embeddings, self.type_vocab_size, self.pad_token_id)

    def head_dropouts(self) -> tuple[float, float]:
        """The rates before each of the classifier's two projections."""
        return 0.0, self.hidden_dropout_prob if self.classifier_dropout is None else self.classifier_dropout


class TextModule(EasyDeLBaseModule):
    def __init__(self, config: BertConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        self.model = TextEncoder(config.text_spec(), runtime)

    @property
    def max_positions(self) -> int:
        return self.model.max_positions

    def _table(self, root: str) -> WeightTable:
        return WeightTable(
            prefix=self.config.base_name,
            rename={**self.config.names, "^model": root},
            aliases={"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"},
            droppable=_DROPPABLE,
            heads=("pooler|pre_classifier|classifier",),
        )


class BaseTextEncoder(TextModule):
    def __init__(self, config: BertConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        width = self.model.spec.width
        self.pooler = Linear(width, width, runtime, bias=True) if config.has_pooler else None

    @property
    def weight_table(self) -> WeightTable:
        table = self._table("")
        return replace(table, rename={**table.rename, "^pooler": "pooler.dense"})

    @compiled
    def __call__(
        self, input_ids: Ids, attention_mask: Mask | None = None, token_type_ids: Ids | None = None, **inputs: Any
    ) -> Pooled:
        """`inputs` are `position_ids` and `segment_ids` (0 is padding)."""
        hidden = self.model(input_ids, attention_mask, token_type_ids, **inputs)
        return Pooled(hidden, None if self.pooler is None else jnp.tanh(self.pooler(hidden[:, 0])))


class TextClassifier(TextModule):
    def __init__(self, config: BertConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        width, (before, between) = self.model.spec.width, config.head_dropouts()
        self.dropout = Dropout(before)
        self.head = Projector((width, width, config.num_labels), config.head_activation, runtime, dropout=between)

    @property
    def weight_table(self) -> WeightTable:
        return self._table(self.config.base_name)

    @compiled
    def __call__(
        self, input_ids: Ids, attention_mask: Mask | None = None, token_type_ids: Ids | None = None, **inputs: Any
    ) -> Logits:
        """Scores each row's first token. `inputs` are `position_ids` and `segment_ids` (0 is padding)."""
        hidden = self.model(input_ids, attention_mask, token_type_ids, **inputs)
        return Logits(self.head(self.dropout(hidden[:, 0])).astype(jnp.float32))


@register(TaskType.BASE_MODULE)
class BertModel(BaseTextEncoder):
    config_class = BertConfig


@register(TaskType.SEQUENCE_CLASSIFICATION)
class BertForSequenceClassification(TextClassifier):
    config_class = BertConfig
