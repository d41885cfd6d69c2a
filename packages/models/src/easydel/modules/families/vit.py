"""The Vision Transformer."""

from dataclasses import replace

import jax.numpy as jnp

from easydel.infra.base_module import EasyDeLBaseModule, Runtime, WeightTable, compiled
from easydel.infra.base_module.shapes import Pixels
from easydel.infra.factory import TaskType

from ..decoder.tasks import Logits
from ..encoder import EncoderConfig, ImageEncoder, ImageSpec, Pooled
from ..layers import Linear, activation
from ..registration import register

_TABLE = WeightTable(
    prefix="vit",
    rename={
        "patches": "embeddings.patch_embeddings.projection",
        "class_token": "embeddings.cls_token",
        "positions": "embeddings.position_embeddings",
        "layers": "encoder.layer",
        "attention_norm": "layernorm_before",
        "q_proj": "attention.query",
        "k_proj": "attention.key",
        "v_proj": "attention.value",
        "o_proj": "output.dense",
        "mlp_norm": "layernorm_after",
        "mlp.up_proj": "intermediate.dense",
        "mlp.down_proj": "output.dense",
        "output_norm": "layernorm",
        "pooler": "pooler.dense",
    },
    modules={
        "encoder.layer": "layers",
        "attention.query": "q_proj",
        "attention.key": "k_proj",
        "attention.value": "v_proj",
        "attention.output.dense": "attention.o_proj",
        "intermediate.dense": "mlp.fc1",
        "output.dense": "mlp.fc2",
    },
    droppable=("^(pooler|classifier|decoder)", "mask_token"),
    heads=("^(pooler|classifier)",),
)


class ViTConfig(EncoderConfig):
    model_type = "vit"
    image_size = 224
    patch_size = 16
    num_channels = 3
    qkv_bias = True
    head_dim: int | None = None
    hidden_dropout_prob = attention_probs_dropout_prob = 0.0
    pooler_output_size: int | None = None
    pooler_act = "tanh"

    def image_spec(self) -> ImageSpec:
        encoder = self.encoder_spec(dropout=self.hidden_dropout_prob)
        encoder = encoder.with_attention(
            bias=self.qkv_bias,
            dropout=self.attention_probs_dropout_prob,
            head_dim=self.head_dim or encoder.attention.head_dim,
        )
        return ImageSpec.of(self, encoder, class_token=True, batch_axis=True)


@register(TaskType.BASE_VISION)
class ViTModel(EasyDeLBaseModule):
    config_class = ViTConfig
    weight_table = replace(_TABLE, rename={**_TABLE.rename, "^vit": ""})

    def __init__(self, config: ViTConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        self.vit = ImageEncoder(config.image_spec(), runtime)
        self.pooler = Linear(config.hidden_size, config.pooler_output_size or config.hidden_size, runtime, bias=True)

    @compiled
    def __call__(self, pixel_values: Pixels) -> Pooled:
        hidden = self.vit(pixel_values).hidden
        return Pooled(hidden, activation(self.config.pooler_act)(self.pooler(hidden[:, 0])))


@register(TaskType.IMAGE_CLASSIFICATION)
class ViTForImageClassification(EasyDeLBaseModule):
    config_class = ViTConfig
    weight_table = _TABLE

    def __init__(self, config: ViTConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        self.vit = ImageEncoder(config.image_spec(), runtime)
        self.classifier = Linear(config.hidden_size, config.num_labels, runtime, bias=True)

    @compiled
    def __call__(self, pixel_values: Pixels) -> Logits:
        return Logits(self.classifier(self.vit(pixel_values).hidden[:, 0]).astype(jnp.float32))
