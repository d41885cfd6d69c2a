"""RoBERTa: BERT with positions that skip padding, and a classifier that doesn't use the pooler."""

from dataclasses import replace

from easydel.infra.factory import TaskType

from ..encoder import TextSpec
from ..registration import register
from .bert import BaseTextEncoder, BertConfig, TextClassifier


class RobertaConfig(BertConfig):
    model_type = "roberta"
    names = BertConfig.names | {"head.linear_1": "classifier.dense", "head.linear_2": "classifier.out_proj"}
    vocab_size = 50265
    bos_token_id, pad_token_id, eos_token_id = 0, 1, 2

    def text_spec(self) -> TextSpec:
        return replace(super().text_spec(), positions_skip_padding=True)

    def head_dropouts(self) -> tuple[float, float]:
        _, rate = super().head_dropouts()
        return rate, rate


@register(TaskType.BASE_MODULE)
class RobertaModel(BaseTextEncoder):
    config_class = RobertaConfig


@register(TaskType.SEQUENCE_CLASSIFICATION)
class RobertaForSequenceClassification(TextClassifier):
    config_class = RobertaConfig
