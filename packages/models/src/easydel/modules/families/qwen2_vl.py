"""Qwen2-VL: images at their own size, with rotary positions by row and column in the tower and in the decoder."""

from typing import Any, ClassVar

import jax.numpy as jnp

from easydel.infra.base_module import ModelConfig, Runtime, WeightTable
from easydel.infra.base_module.shapes import Positions, Real
from easydel.infra.factory import TaskType

from ..decoder import DecoderConfig
from ..encoder import Encoder, EncoderSpec, PatchEmbed, Projector
from ..encoder.grids import Grids, Patches, PerFeature, Places, axial_rotary, grouped, locate
from ..layers import Scope
from ..registration import register
from ..vision_language import Counts, ImageFeatures, VisionLanguageConfig, VisionLanguageModel, spread
from .qwen2 import Qwen2Config

BLOCK_NAMES = {
    "patches": "patch_embed.proj",
    "layers": "blocks",
    "attention_norm": "norm1",
    "attention.qkv_proj": "attn.qkv",
    "attention.o_proj": "attn.proj",
    "mlp_norm": "norm2",
}
MERGER_NAMES = {"output_norm": "merger.ln_q", "linear_1": "mlp.0", "linear_2": "mlp.2"}


class Qwen2VLTextConfig(Qwen2Config):
    model_type = "qwen2_vl_text"
    vocab_size = 152064
    hidden_size = 8192
    intermediate_size = 29568
    num_hidden_layers = max_window_layers = 80
    num_attention_heads = 64
    num_key_value_heads = 8
    rms_norm_eps = 1e-5
    rope_theta = 1e6
    bos_token_id, eos_token_id = 151643, 151645

    def completed_rope(self, given: dict[str, Any] | None, theta: float) -> dict[str, Any]:
        rope = {"mrope_section": [16, 24, 24]} | super().completed_rope(given, theta)
        sections, pairs = rope["mrope_section"], self.attention_spec().head_dim // 2
        if len(sections) != 3 or sum(sections) != pairs:
            raise ValueError(f"mrope_section in config.json must be three numbers that sum to {pairs}, not {sections}")
        return rope | {key: "default" for key in ("type", "rope_type") if rope.get(key) == "mrope"}


class GridTowerConfig(ModelConfig):
    """What the towers of all of Qwen's models share."""

    depth = 32
    hidden_size = 3584
    num_heads = 16
    in_channels = 3
    patch_size = 14
    spatial_merge_size = temporal_patch_size = 2
    rope_parameters: Any = None

    def encoder_spec(self) -> EncoderSpec:
        raise NotImplementedError


class Qwen2VLVisionConfig(GridTowerConfig):
    model_type = "qwen2_vl_vision"
    embed_dim = 1280
    hidden_act = "quick_gelu"
    mlp_ratio = 4

    def encoder_spec(self) -> EncoderSpec:
        sizes = self.embed_dim, self.depth, self.num_heads, int(self.embed_dim * self.mlp_ratio)
        return EncoderSpec.classic(*sizes, self.hidden_act, 1e-6).with_attention(fused="thirds")


class Qwen2VLConfig(VisionLanguageConfig):
    model_type = "qwen2_vl"
    text_class = Qwen2VLTextConfig
    vision_class: ClassVar[type[GridTowerConfig]] = Qwen2VLVisionConfig
    vision_config: GridTowerConfig
    image_token_id = 151655

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        self.tie_word_embeddings = self.tie_word_embeddings or self.text_config.tie_word_embeddings

    def read_text_config(self, values: dict[str, Any]) -> DecoderConfig:
        # The published checkpoints give the decoder's settings at the top level.
        flat = {key: value for key, value in vars(self).items() if hasattr(self.text_class, key)}
        return super().read_text_config(values or flat)


class GridTower(Encoder):
    """A subclass implements `features`."""

    def __init__(self, config: GridTowerConfig, runtime: Runtime, patch_bias: bool = False) -> None:
        super().__init__(config.encoder_spec(), runtime)
        self.merge = config.spatial_merge_size
        self.rotary = axial_rotary(config.rope_parameters, 1e4, self.spec.attention.head_dim)
        window = config.in_channels, config.temporal_patch_size, config.patch_size, config.patch_size
        self.patches = PatchEmbed(window, self.spec.width, runtime, patch_bias)

    def features(self, patches: Patches, places: Places) -> ImageFeatures:
        raise NotImplementedError

    def scope(self, segments: PerFeature) -> Scope:
        return Scope(segments.repeat(self.merge**2, 1))


class VisionTower(GridTower):
    def __init__(self, config: GridTowerConfig, outputs: int, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        merged = self.spec.width * self.merge**2
        self.merger = Projector((merged, merged, outputs), "gelu", runtime)

    def features(self, patches: Patches, places: Places) -> ImageFeatures:
        """A patch sees only those of its own frame."""
        angles = self.rotary.angles(places.of_patches(self.merge))
        hidden = self.run(self.patches(patches), self.scope(places.segment), angles=angles).hidden
        return self.merger(hidden.reshape(*places.row.shape, -1))


class GridModel(VisionLanguageModel):
    """`pixel_values` is [patches, values] and `image_grid_thw` [images, 3], or both are by row, zero-padded."""

    image_inputs = ("pixel_values", "image_grid_thw")
    visual: GridTower

    def count_features(self, pixel_values: Patches, image_grid_thw: Grids | None = None) -> Counts:
        if image_grid_thw is None:
            raise ValueError("pixel_values need image_grid_thw, which the model's processor returns with them")
        patches, grids = grouped(pixel_values), grouped(image_grid_thw)
        size, merged = self.visual.patches.size, self.visual.merge**2
        if patches.shape[2:] != (size,) or patches.shape[1] % merged or grids.shape[::2] != (len(patches), 3):
            raise ValueError(
                f"pixel_values must be [a multiple of {merged} patches, {size}] and image_grid_thw [images, 3], "
                f"not {pixel_values.shape} and {image_grid_thw.shape}"
            )
        return grids.prod(-1).sum(1).clip(max=patches.shape[1]) // merged

    def image_features(self, pixel_values: Patches, image_grid_thw: Grids) -> ImageFeatures:
        return self.visual.features(grouped(pixel_values), self._places(pixel_values, image_grid_thw))

    def image_positions(self, is_image: Real, real: Real, images: dict[str, Any]) -> Positions:
        """Text counts on all three axes; an image's tokens add their frame, row and column to where it starts."""
        placed = Places(*jnp.unstack(spread(jnp.stack(self._places(**images), -1), is_image), axis=-1))
        advance = jnp.where(is_image, placed.advance, real)
        return advance.cumsum(1) - advance + jnp.stack([placed.frame, placed.row, placed.column])

    def _places(self, pixel_values: Patches, image_grid_thw: Grids) -> Places:
        return locate(grouped(image_grid_thw), self.visual.merge, pixel_values.shape[-2] // self.visual.merge**2)


@register(TaskType.VISION_LM, TaskType.IMAGE_TEXT_TO_TEXT)
class Qwen2VLForConditionalGeneration(GridModel):
    config_class = Qwen2VLConfig
    vision_table = WeightTable(
        rename=BLOCK_NAMES | MERGER_NAMES | {"up_proj": "fc1", "down_proj": "fc2"},
        aliases={"language_model": ""},
        modules={"^model.(layers|embed_tokens|norm)": r"model.language_model.\1", "^visual": "model.visual"},
    )

    def __init__(self, config: Qwen2VLConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        self.visual = VisionTower(config.vision_config, config.vision_config.hidden_size, runtime)
