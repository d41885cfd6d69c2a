"""Mistral Small 3 and Ministral 3 with images: Pixtral's tower, which takes each image at its own size."""

from dataclasses import replace
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from easydel.infra.base_module import Runtime
from easydel.infra.base_module.hf.source import Source
from easydel.infra.factory import TaskType

from ..decoder import DecoderConfig
from ..encoder import Encoder, EncoderConfig, EncoderSpec, PatchEmbed, Projector
from ..encoder.grids import Grids, Patches, axial_rotary, grouped, locate
from ..encoder.images import split_patches
from ..layers import Linear, NormSpec, Scope
from ..registration import register
from ..vision_language import Counts, ImageFeatures
from .llava import LlavaStyleConfig, LlavaStyleModel

Sizes = Int[Array, "*groups images 2"]  # heights and widths in pixels

_DEFAULT_TEXT = {
    "vocab_size": 131072,
    "hidden_size": 5120,
    "intermediate_size": 32768,
    "num_hidden_layers": 40,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1e9,
    "sliding_window": None,
}
_NAMES = {
    "patches": "patch_conv",
    "input_norm": "ln_pre",
    "layers": "transformer.layers",
    "mlp": "feed_forward",
    "mlp_norm": "ffn_norm",
    "merging_layer": "patch_merger.merging_layer",
}


class PixtralVisionConfig(EncoderConfig):
    model_type = "pixtral"
    hidden_size = 1024
    intermediate_size = 4096
    num_hidden_layers = 24
    num_attention_heads = 16
    num_channels = 3
    patch_size = 16
    attention_dropout = 0.0
    rope_theta = 1e4
    rope_parameters: Any = None

    def encoder_spec(self, **options: Any) -> EncoderSpec:
        spec = super().encoder_spec(input_norm=True, output_norm=False)
        spec = spec.with_attention(bias=False, output_bias=False, dropout=self.attention_dropout)
        return replace(spec, mlp=replace(spec.mlp, gated=True, bias=False), norm=NormSpec("rms", 1e-5))


class Mistral3Config(LlavaStyleConfig):
    model_type = "mistral3"
    vision_config: PixtralVisionConfig
    image_token_index = 10
    projector_hidden_act = "gelu"
    multimodal_projector_bias = False
    vision_feature_layer = -1
    spatial_merge_size = 2
    tie_word_embeddings = True

    def read_text_config(self, values: dict[str, Any]) -> DecoderConfig:
        return super().read_text_config({"model_type": "mistral"} | (values or _DEFAULT_TEXT))

    def read_vision_config(self, values: dict[str, Any]) -> PixtralVisionConfig:
        return PixtralVisionConfig(**values or {"patch_size": 14})

    def fit_checkpoint(self, source: Source | None) -> None:
        self.text_config.fit_checkpoint(source)
        # Releases with a head of their own leave the key out, though transformers' default is to tie it.
        if "tie_word_embeddings" in vars(self):
            return
        if source:
            self.tie_word_embeddings = not any(name.endswith("lm_head.weight") for name in source.tensors())
        else:
            self.tie_word_embeddings = self.text_config.tie_word_embeddings


class PixtralTower(Encoder):
    def __init__(self, config: PixtralVisionConfig, runtime: Runtime) -> None:
        super().__init__(config.encoder_spec(), runtime)
        self.patches = PatchEmbed((config.num_channels, *[config.patch_size] * 2), config.hidden_size, runtime, False)
        head_dim = self.spec.attention.head_dim
        self.rotary = axial_rotary(config.rope_parameters, config.rope_theta, head_dim, alternate=True)


class MergingProjector(Projector):
    def __init__(self, config: Mistral3Config, runtime: Runtime) -> None:
        width = config.vision_config.hidden_size
        sizes = width, config.hidden_size, config.hidden_size
        super().__init__(sizes, config.projector_hidden_act, runtime, bias=config.multimodal_projector_bias)
        self.norm = NormSpec("rms", config.text_config.rms_norm_eps).build(width, runtime)
        self.merging_layer = Linear(width * config.spatial_merge_size**2, width, runtime)

    def __call__(self, x: Float[Array, "groups features patches embed"]) -> ImageFeatures:
        return super().__call__(self.merging_layer(self.norm(x).mT.reshape(*x.shape[:2], -1)))


@register(TaskType.VISION_LM, TaskType.IMAGE_TEXT_TO_TEXT)
class Mistral3ForConditionalGeneration(LlavaStyleModel):
    """`pixel_values` is [images, channels, height, width], or [batch, patches, values] as Qwen2-VL's are by row."""

    config_class = Mistral3Config
    image_inputs = ("pixel_values", "image_sizes")
    tower_names = _NAMES

    def __init__(self, config: Mistral3Config, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        count = config.vision_config.num_hidden_layers + 1
        if config.vision_feature_layer not in range(-count, count):
            raise ValueError(f"vision_feature_layer in config.json must be one number from {-count} to {count - 1}")
        self.vision_tower = PixtralTower(config.vision_config, runtime)
        self.multi_modal_projector = MergingProjector(config, runtime)

    def count_features(self, pixel_values: Patches, image_sizes: Sizes | None = None) -> Counts:
        if image_sizes is None:
            raise ValueError("pixel_values need image_sizes, which the model's processor returns with them")
        vision, merge, sizes = self.config.vision_config, self.config.spatial_merge_size, grouped(image_sizes)
        if pixel_values.ndim == 4:
            fits = sizes.shape == (1, len(pixel_values), 2) and pixel_values.shape[1] == vision.num_channels
        else:
            groups, count, size = grouped(pixel_values).shape if pixel_values.ndim in (2, 3) else (0, 0, 0)
            fits = sizes.shape[::2] == (groups, 2) and size == self.vision_tower.patches.size and not count % merge**2
        if not fits:
            raise ValueError(
                f"pixel_values must be [images, {vision.num_channels}, height, width] and image_sizes [images, 2], "
                f"not {pixel_values.shape} and {image_sizes.shape}"
            )
        return (sizes // (vision.patch_size * merge)).prod(-1).sum(1)

    def image_features(self, pixel_values: Patches, image_sizes: Sizes) -> ImageFeatures:
        tower, patch, merge = self.vision_tower, self.config.vision_config.patch_size, self.config.spatial_merge_size
        grids: Grids = jnp.pad(grouped(image_sizes) // patch, ((0, 0), (0, 0), (1, 0)), constant_values=1)
        places = locate(grids, merge, pixel_values.size // len(grids) // tower.patches.size // merge**2)
        positions, segments = places.of_patches(merge), places.segment.repeat(merge**2, 1)
        if pixel_values.ndim == 4:
            pixel_values = split_patches(pixel_values, (patch, patch))[segments - 1, *positions]
        x = tower.patches(grouped(pixel_values))
        encoded = tower.run(x, Scope(segments), angles=tower.rotary.angles(positions))
        hidden = encoded.hidden if (layer := self.config.vision_feature_layer) == -1 else encoded.states[layer]
        return self.multi_modal_projector(hidden.reshape(*places.row.shape, merge**2, -1))
