"""Gemma 3 with images: a SigLIP tower averaged down to a few tokens, which the decoder reads in both directions."""

import math

import jax.numpy as jnp
from flax import nnx

from easydel.infra.base_module import Runtime
from easydel.infra.base_module.shapes import Hidden, Pixels
from easydel.infra.factory import TaskType

from ..encoder import ImageEncoder
from ..layers import NormSpec, param
from ..registration import register
from ..vision_language import Counts, ImageFeatures
from .gemma3_text import Gemma3TextConfig
from .llava import LlavaStyleConfig, LlavaStyleModel, count_images
from .siglip import AttentionPool, SiglipVisionConfig


class Gemma3Config(LlavaStyleConfig):
    model_type = "gemma3"
    text_class, vision_class = Gemma3TextConfig, SiglipVisionConfig
    image_token_index = 262144
    mm_tokens_per_image = 256
    tie_word_embeddings = True


class PoolingProjector(nnx.Module):
    def __init__(self, config: Gemma3Config, runtime: Runtime) -> None:
        vision, tokens = config.vision_config, config.mm_tokens_per_image
        self.runtime, self.side = runtime, math.isqrt(max(tokens, 1))
        if self.side**2 != tokens or vision.image_size // vision.patch_size % self.side:
            raise ValueError(f"mm_tokens_per_image in config.json, {tokens}, must be a square that tiles the patches")
        self.mm_soft_emb_norm = NormSpec("rms", vision.layer_norm_eps, offset=1.0).build(vision.hidden_size, runtime)
        self.mm_input_projection_weight = param((vision.hidden_size, config.hidden_size), runtime, axes=("embed", None))

    def __call__(self, patches: Hidden) -> Hidden:
        (images, count, width), side = patches.shape, self.side
        pooled = patches.reshape(images, side, math.isqrt(count) // side, side, -1, width).mean((2, 4))
        x = self.mm_soft_emb_norm(pooled.reshape(images, side**2, width))
        return jnp.matmul(x, self.mm_input_projection_weight[...].astype(x.dtype), precision=self.runtime.precision)


@register(TaskType.VISION_LM, TaskType.IMAGE_TEXT_TO_TEXT)
class Gemma3ForConditionalGeneration(LlavaStyleModel):
    config_class = Gemma3Config
    reads_images_both_ways = True

    def __init__(self, config: Gemma3Config, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        self.vision_tower = ImageEncoder(config.vision_config.image_spec(), runtime)
        if config.vision_config.vision_use_head:  # unused, but transformers expects its weights
            self.vision_head = AttentionPool(self.vision_tower.spec, runtime)
        self.multi_modal_projector = PoolingProjector(config, runtime)

    def count_features(self, pixel_values: Pixels) -> Counts:
        return count_images(pixel_values) * self.config.mm_tokens_per_image

    def image_features(self, pixel_values: Pixels) -> ImageFeatures:
        hidden = self.vision_tower(pixel_values.reshape(-1, *pixel_values.shape[-3:])).hidden
        groups = 1 if pixel_values.ndim == 4 else len(pixel_values)
        return self.multi_modal_projector(hidden).reshape(groups, -1, self.config.hidden_size)
