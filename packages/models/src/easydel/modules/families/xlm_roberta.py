"""XLM-RoBERTa, and the multilingual embedders and rerankers that are built on it: RoBERTa by another name."""

from easydel.infra.factory import TaskType

from ..registration import register
from .bert import BaseTextEncoder, TextClassifier
from .roberta import RobertaConfig


class XLMRobertaConfig(RobertaConfig):
    model_type = "xlm-roberta"
    base_name = "roberta"
    vocab_size = 30522


@register(TaskType.BASE_MODULE)
class XLMRobertaModel(BaseTextEncoder):
    config_class = XLMRobertaConfig


@register(TaskType.SEQUENCE_CLASSIFICATION)
class XLMRobertaForSequenceClassification(TextClassifier):
    config_class = XLMRobertaConfig
