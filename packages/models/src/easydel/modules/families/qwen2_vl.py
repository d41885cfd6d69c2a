"""Qwen2-VL: images at their own size, with rotary positions by row and column in the tower and in the decoder."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from easydel.infra.base_module import ModelConfig, Runtime, WeightTable
from easydel.infra.base_module.shapes import Positions, Real
from easydel.infra.factory import TaskType

from ..encoder import Encoder, EncoderSpec, PatchEmbed, Projector
from ..layers import Rotary, Scope
from ..registration import register
from ..vision_language import Counts, ImageFeatures, VisionLanguageConfig, VisionLanguageModel, spread
from .qwen2 import Qwen2Config

Patches = Float[Array, "*groups patches values"]
Grids = Int[Array, "*groups images 3"]  # frames, rows and columns of patches
PerFeature = Int[Array, "groups features"]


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


class Qwen2VLVisionConfig(ModelConfig):
    model_type = "qwen2_vl_vision"
    depth = 32
    embed_dim = 1280
    hidden_size = 3584  # of the features
    hidden_act = "quick_gelu"
    mlp_ratio = 4
    num_heads = 16
    in_channels = 3
    patch_size = 14
    spatial_merge_size = temporal_patch_size = 2
    rope_parameters: Any = None

    def encoder_spec(self) -> EncoderSpec:
        sizes = self.embed_dim, self.depth, self.num_heads, int(self.embed_dim * self.mlp_ratio)
        return EncoderSpec.classic(*sizes, self.hidden_act, 1e-6).with_attention(fused="thirds")

    def rotary(self) -> Rotary:
        """Half of a head's pairs turn with the row, and half with the column."""
        rope = {"rope_type": "axial", "rope_theta": 10000.0} | (self.rope_parameters or {})
        if rope["rope_type"] not in ("axial", "default"):
            raise ValueError(f"The vision tower's rotary type {rope['rope_type']!r} in config.json is not 'axial'")
        half = Rotary.from_parameters(rope | {"rope_type": "default"}, self.embed_dim // self.num_heads // 2, 1)
        return replace(half, frequencies=half.frequencies * 2, sections=(len(half.frequencies),) * 2)


class Qwen2VLConfig(VisionLanguageConfig):
    model_type = "qwen2_vl"
    vision_config: Qwen2VLVisionConfig
    image_token_id = 151655

    def __init__(self, **values: Any) -> None:
        super().__init__(**values)
        self.tie_word_embeddings = self.tie_word_embeddings or self.text_config.tie_word_embeddings

    def read_text_config(self, values: dict[str, Any]) -> Qwen2VLTextConfig:
        # The published checkpoints give the decoder's settings at the top level.
        flat = {key: value for key, value in vars(self).items() if hasattr(Qwen2VLTextConfig, key)}
        return Qwen2VLTextConfig(**(values or flat) | {"model_type": Qwen2VLTextConfig.model_type})

    def read_vision_config(self, values: dict[str, Any]) -> Qwen2VLVisionConfig:
        return Qwen2VLVisionConfig(**values)


class Places(NamedTuple):
    """Where each feature lies."""

    frame: PerFeature
    row: PerFeature
    column: PerFeature
    segment: PerFeature  # one number for each frame of each image, and 0 for padding
    advance: PerFeature  # at an image's last feature, how many positions the image takes up; elsewhere 0


def locate(grids: Grids, merge: int, count: int) -> Places:
    """A feature is a square of `merge` patches to a side."""
    grids = grids // jnp.array([1, merge, merge])
    sizes, index = grids.prod(-1), jnp.arange(count)
    ends = sizes.cumsum(1)
    image = (index[:, None] >= ends[:, None, :-1]).sum(-1)

    def own(per_image: Int[Array, "groups images"]) -> PerFeature:
        return jnp.take_along_axis(per_image, image, axis=1)

    frames, rows, columns = grids[..., 0], own(grids[..., 1]).clip(min=1), own(grids[..., 2]).clip(min=1)
    frame, within = divmod(index - own(ends - sizes), rows * columns)
    segment = jnp.where(index < ends[:, -1:], own(frames.cumsum(1) - frames) + frame + 1, 0)
    return Places(frame, *divmod(within, columns), segment, jnp.where(index + 1 == own(ends), own(grids.max(-1)), 0))


class VisionTower(Encoder):
    def __init__(self, config: Qwen2VLVisionConfig, runtime: Runtime) -> None:
        super().__init__(config.encoder_spec(), runtime)
        self.merge, self.rotary = config.spatial_merge_size, config.rotary()
        window = config.in_channels, config.temporal_patch_size, config.patch_size, config.patch_size
        merged = config.embed_dim * self.merge**2
        self.patches = PatchEmbed(window, config.embed_dim, runtime, bias=False)
        self.merger = Projector((merged, merged, config.hidden_size), "gelu", runtime)

    def __call__(self, patches: Patches, grids: Grids) -> ImageFeatures:
        """The patches of one feature are consecutive. A patch sees only those of its own frame."""
        (groups, count, _), merge = patches.shape, self.merge
        places = locate(grids, merge, count // merge**2)
        inside = jnp.stack(divmod(jnp.arange(merge**2), merge))[:, None, None]
        positions = jnp.stack([places.row, places.column])[..., None] * merge + inside
        angles = self.rotary.angles(positions.reshape(2, groups, count))
        hidden = self.run(self.patches(patches), Scope(places.segment.repeat(merge**2, 1)), angles=angles).hidden
        return self.merger(hidden.reshape(groups, count // merge**2, -1))


@register(TaskType.VISION_LM, TaskType.IMAGE_TEXT_TO_TEXT)
class Qwen2VLForConditionalGeneration(VisionLanguageModel):
    """`pixel_values` is [patches, values] and `image_grid_thw` [images, 3], or both are by row, zero-padded."""

    config_class = Qwen2VLConfig
    image_inputs = ("pixel_values", "image_grid_thw")
    vision_table = WeightTable(
        rename={
            "patches": "patch_embed.proj",
            "layers": "blocks",
            "attention_norm": "norm1",
            "attention.qkv_proj": "attn.qkv",
            "attention.o_proj": "attn.proj",
            "mlp_norm": "norm2",
            "up_proj": "fc1",
            "down_proj": "fc2",
            "output_norm": "merger.ln_q",
            "linear_1": "mlp.0",
            "linear_2": "mlp.2",
        },
        aliases={"language_model": ""},
        modules={"^model.(layers|embed_tokens|norm)": r"model.language_model.\1", "^visual": "model.visual"},
    )

    def __init__(self, config: Qwen2VLConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        self.visual = VisionTower(config.vision_config, runtime)

    def count_features(self, pixel_values: Patches, image_grid_thw: Grids | None = None) -> Counts:
        if image_grid_thw is None:
            raise ValueError("pixel_values need image_grid_thw, which the model's processor returns with them")
        patches, grids = _grouped(pixel_values), _grouped(image_grid_thw)
        size, merged = self.visual.patches.size, self.visual.merge**2
        if patches.shape[2:] != (size,) or patches.shape[1] % merged or grids.shape[::2] != (len(patches), 3):
            raise ValueError(
                f"pixel_values must be [a multiple of {merged} patches, {size}] and image_grid_thw [images, 3], "
                f"not {pixel_values.shape} and {image_grid_thw.shape}"
            )
        return grids.prod(-1).sum(1).clip(max=patches.shape[1]) // merged

    def image_features(self, pixel_values: Patches, image_grid_thw: Grids) -> ImageFeatures:
        return self.visual(_grouped(pixel_values), _grouped(image_grid_thw))

    def image_positions(self, is_image: Real, real: Real, images: dict[str, Any]) -> Positions:
        """Text counts on all three axes; an image's tokens add their frame, row and column to where it starts."""
        merge = self.visual.merge
        places = locate(_grouped(images["image_grid_thw"]), merge, images["pixel_values"].shape[-2] // merge**2)
        placed = Places(*jnp.unstack(spread(jnp.stack(places, -1), is_image), axis=-1))
        advance = jnp.where(is_image, placed.advance, real)
        return advance.cumsum(1) - advance + jnp.stack([placed.frame, placed.row, placed.column])


def _grouped(array: Shaped[Array, "*groups rows columns"]) -> Shaped[Array, "groups rows columns"]:
    return array[None] if array.ndim == 2 else array
