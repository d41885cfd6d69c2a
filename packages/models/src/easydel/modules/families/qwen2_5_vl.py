"""Qwen2.5-VL: Qwen2-VL with a gated tower, in most of whose layers a patch sees only its own square window."""

from dataclasses import replace

import jax
import jax.numpy as jnp

from easydel.infra.base_module import Runtime
from easydel.infra.factory import TaskType

from ..encoder import EncoderSpec
from ..encoder.grids import Patches, Places
from ..layers import NormSpec
from ..registration import register
from ..vision_language import ImageFeatures
from .qwen2_vl import (
    BLOCK_NAMES,
    MERGER_NAMES,
    GridModel,
    GridTowerConfig,
    Qwen2VLConfig,
    Qwen2VLForConditionalGeneration,
    Qwen2VLTextConfig,
    VisionTower,
)


class Qwen2_5_VLTextConfig(Qwen2VLTextConfig):
    model_type = "qwen2_5_vl_text"


class Qwen2_5_VLVisionConfig(GridTowerConfig):
    model_type = "qwen2_5_vl_vision"
    intermediate_size = 3420
    out_hidden_size = 3584
    hidden_act = "silu"
    window_size = 112  # pixels
    fullatt_block_indexes = (7, 15, 23, 31)

    def encoder_spec(self) -> EncoderSpec:
        sizes = self.hidden_size, self.depth, self.num_heads, self.intermediate_size
        spec = EncoderSpec.classic(*sizes, self.hidden_act, 1e-6).with_attention(fused="thirds")
        return replace(spec, mlp=replace(spec.mlp, gated=True), norm=NormSpec("rms", 1e-6))


class Qwen2_5_VLConfig(Qwen2VLConfig):
    model_type = "qwen2_5_vl"
    text_class, vision_class = Qwen2_5_VLTextConfig, Qwen2_5_VLVisionConfig


class WindowedTower(VisionTower):
    def __init__(self, config: GridTowerConfig, runtime: Runtime) -> None:
        super().__init__(config, config.out_hidden_size, runtime)
        self.window = config.window_size // config.patch_size // self.merge  # features to a side
        self.full_layers = tuple(config.fullatt_block_indexes)
        if self.window < 1:
            raise ValueError(f"window_size in config.json must be at least {config.patch_size * self.merge} pixels")

    def features(self, patches: Patches, places: Places) -> ImageFeatures:
        """It runs with each window's patches together, so that attention skips whole blocks."""
        groups, count = places.row.shape
        corner = jnp.arange(count) - places.row % self.window * places.columns - places.column % self.window
        windows = jnp.where(places.segment > 0, corner + 1, 0)
        order = jnp.argsort(jnp.where(windows > 0, windows, count + 1), stable=True)
        sort = jax.vmap(lambda values, order: values[order])
        places, windows, squares = jax.tree.map(
            lambda values: sort(values, order), (places, windows, patches.reshape(groups, count, -1))
        )
        scopes = [self.scope(places.segment if i in self.full_layers else windows) for i in range(self.spec.depth)]
        x, angles = self.patches(squares.reshape(patches.shape)), self.rotary.angles(places.of_patches(self.merge))
        hidden = self.run(x, scopes[0], angles=angles, per_layer=[{"scope": scope} for scope in scopes]).hidden
        return sort(self.merger(hidden.reshape(groups, count, -1)), order.argsort())


@register(TaskType.VISION_LM, TaskType.IMAGE_TEXT_TO_TEXT)
class Qwen2_5_VLForConditionalGeneration(GridModel):
    config_class = Qwen2_5_VLConfig
    vision_table = replace(Qwen2VLForConditionalGeneration.vision_table, rename=BLOCK_NAMES | MERGER_NAMES)

    def __init__(self, config: Qwen2_5_VLConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        self.visual = WindowedTower(config.vision_config, runtime)
