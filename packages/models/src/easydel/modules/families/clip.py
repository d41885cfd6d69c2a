"""CLIP: a causal text tower that is read at its end token, and an image tower that is read at its class token."""

from typing import Any

import jax.numpy as jnp

from easydel.infra.base_module import Runtime, WeightTable, compiled
from easydel.infra.base_module.shapes import Ids, Mask, Pixels
from easydel.infra.factory import TaskType

from ..dual_encoder import TOWER_NAMES, Constant, DualEncoder
from ..encoder import CompositeConfig, EncoderConfig, ImageEncoder, ImageSpec, Pooled, TextEncoder, TextSpec
from ..layers import Linear, param
from ..registration import register


class CLIPTextConfig(EncoderConfig):
    model_type = "clip_text_model"
    vocab_size = 49408
    hidden_size = 512
    intermediate_size = 2048
    num_attention_heads = 8
    max_position_embeddings = 77
    hidden_act = "quick_gelu"
    layer_norm_eps = 1e-5
    attention_dropout = 0.0
    eos_token_id = 49407

    def text_spec(self) -> TextSpec:
        self.require_causal()
        encoder = self.encoder_spec().with_attention(causal=True, dropout=self.attention_dropout or 0.0)
        return TextSpec(encoder, self.vocab_size, self.max_position_embeddings)


class CLIPVisionConfig(EncoderConfig):
    model_type = "clip_vision_model"
    image_size = 224
    patch_size = 32
    num_channels = 3
    hidden_act = "quick_gelu"
    layer_norm_eps = 1e-5
    attention_dropout = 0.0

    def image_spec(self) -> ImageSpec:
        encoder = self.encoder_spec(input_norm=True).with_attention(dropout=self.attention_dropout or 0.0)
        return ImageSpec.of(self, encoder, patch_bias=False, class_token=True)


class CLIPConfig(CompositeConfig):
    model_type = "clip"
    projection_dim = 512
    logit_scale_init_value = 2.6592

    # Older configs give a tower's settings twice, and the `_dict` one wins.
    def read_text_config(self, values: dict[str, Any]) -> CLIPTextConfig:
        older = vars(self).pop("text_config_dict", None)
        return CLIPTextConfig(**(values if older is None else older))

    def read_vision_config(self, values: dict[str, Any]) -> CLIPVisionConfig:
        older = vars(self).pop("vision_config_dict", None)
        return CLIPVisionConfig(**(values if older is None else older))


@register(TaskType.ZERO_SHOT_IMAGE_CLASSIFICATION)
class CLIPModel(DualEncoder):
    config_class = CLIPConfig
    weight_table = WeightTable(prefix="clip", rename=TOWER_NAMES, droppable=("position_ids",))
    contrastive_loss = "softmax"

    def __init__(self, config: CLIPConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        self.text_model = TextEncoder(config.text_config.text_spec(), runtime)
        self.vision_model = ImageEncoder(config.vision_config.image_spec(), runtime)
        self.text_projection = Linear(config.text_config.hidden_size, config.projection_dim, runtime)
        self.visual_projection = Linear(config.vision_config.hidden_size, config.projection_dim, runtime)
        self.logit_scale = param((), runtime, init=Constant(config.logit_scale_init_value))

    @compiled
    def get_text_features(
        self, input_ids: Ids, attention_mask: Mask | None = None, position_ids: Ids | None = None
    ) -> Pooled:
        hidden = self.text_model(input_ids, attention_mask, position_ids=position_ids)
        # The first CLIP configs give 2 by mistake; their end token is the last of the vocabulary.
        end = self.config.text_config.eos_token_id
        ends = (input_ids if end == 2 else jnp.isin(input_ids, jnp.asarray(end))).argmax(1)
        return Pooled(hidden, self.text_projection(jnp.take_along_axis(hidden, ends[:, None, None], 1)[:, 0]))

    @compiled
    def get_image_features(self, pixel_values: Pixels) -> Pooled:
        encoded = self.vision_model(pixel_values)
        return Pooled(encoded.states[-1], self.visual_projection(encoded.hidden[:, 0]))
