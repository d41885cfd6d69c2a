"""Idefics3 and SmolVLM: tiles of an image through a SigLIP tower, with neighbouring patches folded into one token."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Shaped

from easydel.infra.base_module import Runtime, WeightTable
from easydel.infra.base_module.shapes import Pixels
from easydel.infra.factory import TaskType

from ..dual_encoder import TOWER_NAMES
from ..encoder import ImageEncoder
from ..encoder.images import split_patches
from ..layers import Linear
from ..registration import register
from ..vision_language import Counts, ImageFeatures, VisionLanguageConfig, VisionLanguageModel
from .siglip import SiglipVisionConfig

Shown = Shaped[Array, "batch tiles height width"]  # 0 is padding


class Idefics3VisionConfig(SiglipVisionConfig):
    model_type = "idefics3_vision"
    hidden_size = 1152
    num_attention_heads = 16
    patch_size = 32


class Idefics3Config(VisionLanguageConfig):
    model_type = "idefics3"
    vision_class = Idefics3VisionConfig
    image_token_id = 128257
    scale_factor = 2


def stretched_positions(patches: int, learned: int) -> np.ndarray:
    """`[n, i]` is the learned position of patch i along a side whose first n `patches` show the image."""
    # In float32, as transformers computes them: a patch often lies exactly on the edge between two positions.
    steps = 1 / np.arange(patches + 1, dtype=np.float32).clip(min=1)
    fractions = steps[:, None] * np.arange(patches, dtype=np.float32)
    return np.searchsorted((np.arange(1, learned) / learned).astype(np.float32), fractions, side="right")


@register(TaskType.VISION_LM, TaskType.IMAGE_TEXT_TO_TEXT)
class Idefics3ForConditionalGeneration(VisionLanguageModel):
    """`pixel_values` is [batch, tiles, channels, height, width]; a tile of zeros is padding."""

    config_class = Idefics3Config
    image_inputs = ("pixel_values", "pixel_attention_mask")
    language_names = {"^model": "model.text_model"}  # noqa: RUF012
    vision_table = WeightTable(
        rename=TOWER_NAMES
        | {"^vision_model": "model.vision_model", "^connector": "model.connector.modality_projection.proj"}
    )

    def __init__(self, config: Idefics3Config, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        self.vision_model = ImageEncoder(config.vision_config.image_spec(), runtime)
        self.connector = Linear(config.vision_config.hidden_size * config.scale_factor**2, config.hidden_size, runtime)

    def count_features(self, pixel_values: Pixels, pixel_attention_mask: Shown | None = None) -> Counts:
        patch, fold, shape = self.config.vision_config.patch_size, self.config.scale_factor, pixel_values.shape
        if len(shape) != 5 or shape[3] != shape[4] or shape[3] // patch % fold:
            raise ValueError(
                f"pixel_values must be [batch, tiles, channels, side, side], where a side has a multiple of {fold} "
                f"patches of {patch} pixels, not {shape}"
            )
        return pixel_values.any((2, 3, 4)).sum(1) * (shape[3] // patch // fold) ** 2

    def image_features(self, pixel_values: Pixels, pixel_attention_mask: Shown | None = None) -> ImageFeatures:
        spec, fold = self.vision_model.image, self.config.scale_factor
        tiles = jax.lax.collapse(pixel_values, 0, 2)
        side, learned = tiles.shape[-1] // spec.patch[0], spec.size[0] // spec.patch[0]
        shown, mask = jnp.ones((1, side, side), bool), None
        if pixel_attention_mask is not None:
            shown = split_patches(jax.lax.collapse(pixel_attention_mask, 0, 2)[:, None], spec.patch).any(-1)
            mask = shown.reshape(len(tiles), -1).astype(jnp.int32)
        table = jnp.asarray(stretched_positions(side, learned))
        rows, columns = table[shown[:, :, 0].sum(1)], table[shown[:, 0].sum(1)]
        positions = (rows[:, :, None] * learned + columns[:, None]) * shown
        hidden = self.vision_model(tiles, positions.reshape(-1, side * side), mask).hidden
        folded = hidden.reshape(len(tiles), side // fold, fold, side // fold, -1).swapaxes(2, 3)
        features = self.connector(folded.reshape(*pixel_values.shape[:2], (side // fold) ** 2, -1))
        real_first = jnp.argsort(~pixel_values.any((2, 3, 4)), axis=1, stable=True)
        return jax.lax.collapse(jnp.take_along_axis(features, real_first[..., None, None], axis=1), 1, 3)
