"""DistilBERT: BERT without token types or a pooler, under other names."""

from typing import ClassVar

from easydel.infra.factory import TaskType

from ..encoder import EncoderSpec, TextSpec
from ..registration import register
from .bert import EMBEDDINGS, POST_NORM, BaseTextEncoder, BertConfig, TextClassifier


class DistilBertConfig(BertConfig):
    model_type = "distilbert"
    own_names: ClassVar = {"hidden_size": "dim", "num_attention_heads": "n_heads", "num_hidden_layers": "n_layers"}
    names = EMBEDDINGS | {
        "layers": "transformer.layer",
        "([qkv])_proj": r"\1_lin",
        "o_proj": "out_lin",
        "attention_norm": "sa_layer_norm",
        "mlp.up_proj": "ffn.lin1",
        "mlp.down_proj": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
        "head.linear_1": "pre_classifier",
        "head.linear_2": "classifier",
    }
    has_pooler = False
    head_activation = "relu"
    dim = 768
    n_layers = 6
    n_heads = 12
    hidden_dim = 3072
    activation = "gelu"
    dropout = attention_dropout = 0.1
    seq_classif_dropout = 0.2

    def text_spec(self) -> TextSpec:
        sizes = self.dim, self.n_layers, self.n_heads, self.hidden_dim
        encoder = EncoderSpec.classic(
            *sizes, self.activation, 1e-12, **POST_NORM, dropout=self.dropout, drop_attention_output=False
        ).with_attention(dropout=self.attention_dropout)
        return TextSpec(encoder, self.vocab_size, self.max_position_embeddings, padding_id=self.pad_token_id)

    def head_dropouts(self) -> tuple[float, float]:
        return 0.0, self.seq_classif_dropout


@register(TaskType.BASE_MODULE)
class DistilBertModel(BaseTextEncoder):
    config_class = DistilBertConfig


@register(TaskType.SEQUENCE_CLASSIFICATION)
class DistilBertForSequenceClassification(TextClassifier):
    config_class = DistilBertConfig
