"""Qwen3-VL: learned positions stretched over each image, and inner layers of the tower added to the decoder's first."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from easydel.infra.base_module import Runtime, WeightTable
from easydel.infra.base_module.shapes import Hidden
from easydel.infra.factory import TaskType

from ..decoder import DecoderConfig
from ..encoder import EncoderSpec, Projector
from ..encoder.grids import Patches, Places
from ..layers import param
from ..registration import register
from ..vision_language import ImageFeatures, VisionLanguageConfig
from .qwen2_vl import BLOCK_NAMES, GridModel, GridTower, GridTowerConfig
from .qwen3 import Qwen3Config


class InterleavedAxes(DecoderConfig):
    """The rotary pairs follow an image's frame, row and column in turn."""

    def completed_rope(self, given: dict[str, Any] | None, theta: float) -> dict[str, Any]:
        rope = {"mrope_section": [24, 20, 20]} | super().completed_rope(given, theta)
        if len(rope["mrope_section"]) != 3:
            raise ValueError(f"mrope_section in config.json must be three numbers, not {rope['mrope_section']}")
        return rope | {"mrope_interleaved": True}


class Qwen3VLTextConfig(InterleavedAxes, Qwen3Config):
    model_type = "qwen3_vl_text"
    max_position_embeddings = 128000
    rope_theta = 5e5


class Qwen3VLVisionConfig(GridTowerConfig):
    model_type = "qwen3_vl_vision"
    depth = 27
    hidden_size = 1152
    intermediate_size = 4304
    out_hidden_size = 3584
    hidden_act = "gelu_pytorch_tanh"
    patch_size = 16
    num_position_embeddings = 2304
    deepstack_visual_indexes: Sequence[int] = (8, 16, 24)

    def encoder_spec(self) -> EncoderSpec:
        sizes = self.hidden_size, self.depth, self.num_heads, self.intermediate_size
        return EncoderSpec.classic(*sizes, self.hidden_act, 1e-6, output_norm=False).with_attention(fused="thirds")

    def tapped_layers(self) -> tuple[int, ...]:
        """Those whose outputs are features too."""
        return tuple(self.deepstack_visual_indexes)


class Qwen3VLConfig(VisionLanguageConfig):
    model_type = "qwen3_vl"
    text_class: ClassVar[type[DecoderConfig]] = Qwen3VLTextConfig
    vision_class: ClassVar[type[Qwen3VLVisionConfig]] = Qwen3VLVisionConfig
    vision_config: Qwen3VLVisionConfig
    image_token_id = 151655


class Merger(Projector):
    """Its norm takes each patch, or all of a feature's together."""

    def __init__(self, config: Qwen3VLVisionConfig, runtime: Runtime, together: bool) -> None:
        self.merged = config.hidden_size * config.spatial_merge_size**2
        super().__init__((self.merged, self.merged, config.out_hidden_size), "gelu", runtime)
        self.normed = self.merged if together else config.hidden_size
        self.norm = config.encoder_spec().norm.build(self.normed, runtime)

    def __call__(self, x: Hidden) -> ImageFeatures:
        return super().__call__(self.norm(x.reshape(len(x), -1, self.normed)).reshape(len(x), -1, self.merged))


class DeepStackTower(GridTower):
    def __init__(self, config: Qwen3VLVisionConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime, patch_bias=True)
        self.tapped = config.tapped_layers()
        self.positions = param((config.num_position_embeddings, config.hidden_size), runtime, kind="embedding")
        self.merger = Merger(config, runtime, together=False)
        self.deepstack_merger_list = nnx.List([Merger(config, runtime, together=True) for _ in self.tapped])

    def features(self, patches: Patches, places: Places) -> ImageFeatures:
        positions = places.of_patches(self.merge)
        sides = jnp.stack([places.rows, places.columns]).repeat(self.merge**2, -1) * self.merge
        x = self.patches(patches) + self._stretched(positions, sides)
        encoded = self.run(x, self.scope(places.segment), angles=self.rotary.angles(positions))
        inner = [
            self.deepstack_merger_list[self.tapped.index(layer)](state)
            for layer, state in enumerate(encoded.states[1:])
            if layer in self.tapped
        ]
        return jnp.concatenate([self.merger(encoded.hidden), *inner], -1)

    def _stretched(self, positions: Array, sides: Array) -> Float[Array, "groups patches embed"]:
        """The square of learned positions, interpolated so that its corners meet the image's."""
        table = self.positions[...]
        side = math.isqrt(len(table))
        exact = positions * (side - 1) / (sides - 1).clip(min=1)
        before, past = exact.astype(jnp.int32), exact - jnp.floor(exact)
        index, share = jnp.stack([before, before + 1]).clip(max=side - 1), jnp.stack([1 - past, past])[..., None]
        corners = table[index[:, None, 0] * side + index[None, :, 1]]
        return (corners * share[:, None, 0] * share[None, :, 1]).sum((0, 1))


@register(TaskType.VISION_LM, TaskType.IMAGE_TEXT_TO_TEXT)
class Qwen3VLForConditionalGeneration(GridModel):
    config_class = Qwen3VLConfig
    language_names = {"^model": "model.language_model"}  # noqa: RUF012
    vision_table = WeightTable(
        rename=BLOCK_NAMES
        | {"positions": "pos_embed.weight", "up_proj|linear_1": "linear_fc1", "down_proj|linear_2": "linear_fc2"}
        | {"^visual": "model.visual"}
    )
    visual: DeepStackTower

    def __init__(self, config: Qwen3VLConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        self.visual = DeepStackTower(config.vision_config, runtime)

    @property
    def added_layers(self) -> int:
        return len(set(self.visual.tapped) & set(range(self.visual.spec.depth)))
