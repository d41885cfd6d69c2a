"""Gemma 4 with images: a tower built like its decoder, over patches that say where they lie, averaged in squares.

Its audio tower is not run. The export holds it unchanged.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from easydel.infra.base_module import ModelConfig, Runtime, WeightTable
from easydel.infra.base_module.linear import Inputs, Outputs, einsum_float32
from easydel.infra.base_module.shapes import Heads, Hidden
from easydel.infra.factory import TaskType

from ..decoder import DecoderSpec
from ..dual_encoder import Constant
from ..encoder.grids import axial_rotary
from ..layers import AttentionSpec, Linear, MLPSpec, NormSpec, Scope, Stack, buffer, param
from ..layers.attention import Attention, Source
from ..layers.rotary import Angles, rotate
from ..registration import register
from ..vision_language import Counts, ImageFeatures, VisionLanguageConfig, VisionLanguageModel
from .gemma4_text import Gemma4TextConfig

Patches = Float[Array, "*groups images patches values"]
Coordinates = Int[Array, "*groups images patches 2"]  # column and row; -1 is padding, and so is an image of zeros

_NAMES = {
    "(input_proj|position_embedding_table)": r"patch_embedder.\1",
    "layers": "encoder.layers",
    "^vision_tower": "model.vision_tower",
    "^embedding_projection": "model.embed_vision.embedding_projection",
}
_AUDIO = "audio_tower", "embed_audio"


class Gemma4VisionConfig(ModelConfig):
    model_type = "gemma4_vision"
    hidden_size = 768
    intermediate_size = 3072
    num_hidden_layers = 16
    num_attention_heads = num_key_value_heads = 12
    head_dim = 64
    hidden_activation = "gelu_pytorch_tanh"
    rms_norm_eps = 1e-6
    attention_dropout = 0.0
    rope_parameters: Any = None
    patch_size = 16
    pooling_kernel_size = 3
    position_embedding_size = 10240
    use_clipped_linears = standardize = False


class Gemma4Config(VisionLanguageConfig):
    model_type = "gemma4"
    text_class, vision_class = Gemma4TextConfig, Gemma4VisionConfig
    vision_config: Gemma4VisionConfig
    audio_config: Any = None
    image_token_id = 258880
    tie_word_embeddings = True

    def decoder_spec(self) -> DecoderSpec:
        return self.text_config.decoder_spec()  # This head does cap its logits.


class Clipped(nnx.Module):
    """A projection, with bounds on its inputs and outputs if the checkpoint has them."""

    def __init__(self, linear: Linear, bounded: bool) -> None:
        self.linear, self.bounded = linear, bounded
        if bounded:
            self.input_min, self.output_min = (buffer((), Constant(-math.inf)) for _ in range(2))
            self.input_max, self.output_max = (buffer((), Constant(math.inf)) for _ in range(2))

    def __call__(self, x: Inputs, group_sizes: None = None) -> Outputs:
        if not self.bounded:
            return self.linear(x)
        y = self.linear(x.clip(self.input_min[...], self.input_max[...]))
        return y.clip(self.output_min[...], self.output_max[...]).astype(y.dtype)


class AxialAttention(Attention):
    """The first half of a head turns with the column and the second with the row, each as a head of its own would."""

    def project(self, x: Hidden, memory: Source, angles: Angles | None) -> tuple[Heads, Heads, Heads]:
        assert angles is not None
        q, k, v = super().project(x, memory, None)
        q, k = (a.reshape(*a.shape[:3], 2, 2, -1).swapaxes(3, 4).reshape(a.shape) for a in (q, k))
        return rotate(q, angles), rotate(k, angles), v


class TowerLayer(nnx.Module):
    def __init__(self, config: Gemma4VisionConfig, runtime: Runtime) -> None:
        width, norm = config.hidden_size, NormSpec("rms", config.rms_norm_eps)
        sizes = config.num_attention_heads, config.num_key_value_heads, config.head_dim
        spec = AttentionSpec(*sizes, causal=False, scale=1.0, dropout=config.attention_dropout, qk_norm=norm)
        self.self_attn = AxialAttention(replace(spec, value_norm=replace(norm, weight=False)), width, runtime)
        self.mlp = MLPSpec(config.intermediate_size, config.hidden_activation).build(width, runtime)
        for block in self.self_attn, self.mlp:
            for name, child in list(vars(block).items()):
                if isinstance(child, Linear):
                    setattr(block, name, Clipped(child, config.use_clipped_linears))
        self.input_layernorm, self.post_attention_layernorm = (norm.build(width, runtime) for _ in range(2))
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = (norm.build(width, runtime) for _ in range(2))

    def __call__(self, x: Hidden, scope: Scope, angles: Angles) -> tuple[Hidden, None]:
        x += self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), scope, angles=angles)[0])
        return x + self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x))), None


class PoolingTower(nnx.Module):
    def __init__(self, config: Gemma4VisionConfig, runtime: Runtime) -> None:
        width = config.hidden_size
        self.runtime, self.pool = runtime, config.pooling_kernel_size
        self.rotary = axial_rotary(config.rope_parameters, 100.0, config.head_dim)
        self.input_proj = Linear(3 * config.patch_size**2, width, runtime)
        self.position_embedding_table = param((2, config.position_embedding_size, width), runtime, kind="embedding")
        self.layers = Stack([config] * config.num_hidden_layers, lambda config: TowerLayer(config, runtime), runtime)
        self.std_bias: Any = buffer((width,)) if config.standardize else None
        self.std_scale: Any = buffer((width,), "ones") if config.standardize else None

    def __call__(self, patches: Patches, coordinates: Coordinates) -> Float[Array, "images features embed"]:
        """Each image's real features come first, row by row."""
        real, (columns, rows) = _shown(coordinates), jnp.unstack(coordinates.clip(min=0), axis=-1)
        table, pool = self.position_embedding_table[...].astype(self.runtime.dtype), self.pool
        x = self.runtime.constrain(self.input_proj(2 * patches - 1) + table[0, columns] + table[1, rows], "batch")
        x, _ = self.layers(x, Scope(real.astype(jnp.int32)), self.rotary.angles(jnp.stack([columns, rows])))
        square = rows // pool * ((columns.max(1, keepdims=True) + 1) // pool) + columns // pool
        members = jax.nn.one_hot(jnp.where(real, square, -1), x.shape[1] // pool**2, dtype=x.dtype)
        pooled = einsum_float32("ipf,ipe->ife", members, x, self.runtime.precision) * (x.shape[2] ** 0.5 / pool**2)
        if self.std_bias is not None:
            pooled = (pooled - self.std_bias[...]) * self.std_scale[...]
        return pooled.astype(x.dtype)


def _shown(coordinates: Coordinates) -> Bool[Array, "*groups images patches"]:
    return (coordinates[..., 0] >= 0) & coordinates.any((-2, -1))[..., None]


@register(TaskType.VISION_LM, TaskType.IMAGE_TEXT_TO_TEXT)
class Gemma4ForConditionalGeneration(VisionLanguageModel):
    """`pixel_values` is [images, patches, values] and `image_position_ids` [images, patches, 2], or both are by row."""

    config_class = Gemma4Config
    image_inputs = ("pixel_values", "image_position_ids")
    language_names = {"^model": "model.language_model"}  # noqa: RUF012

    def __init__(self, config: Gemma4Config, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        vision = config.vision_config
        self.vision_tower = PoolingTower(vision, runtime)
        self.embedding_norm = NormSpec("rms", vision.rms_norm_eps, weight=False).build(vision.hidden_size, runtime)
        self.embedding_projection = Linear(vision.hidden_size, config.hidden_size, runtime)

    @property
    def vision_table(self) -> WeightTable:
        return WeightTable(rename=_NAMES, carried=_AUDIO, unadapted=() if self.config.audio_config is None else _AUDIO)

    @property
    def reads_images_both_ways(self) -> bool:
        return self.config.text_config.use_bidirectional_attention == "vision"

    def count_features(self, pixel_values: Patches, image_position_ids: Coordinates | None = None) -> Counts:
        if image_position_ids is None:
            raise ValueError("pixel_values need image_position_ids, which the model's processor returns with them")
        shape, size, pooled = pixel_values.shape, 3 * self.config.vision_config.patch_size**2, self.vision_tower.pool**2
        aligned = len(shape) in (3, 4) and image_position_ids.shape == (*shape[:-1], 2)
        if not aligned or shape[-1] != size or shape[-2] % pooled:
            raise ValueError(
                f"pixel_values must be [images, a multiple of {pooled} patches, {size}] and image_position_ids "
                f"[images, patches, 2], not {shape} and {image_position_ids.shape}"
            )
        return self._per_image(image_position_ids).sum(1)

    def image_features(self, pixel_values: Patches, image_position_ids: Coordinates) -> ImageFeatures:
        counts = self._per_image(image_position_ids)
        pooled = self.vision_tower(*(jax.lax.collapse(a, 0, a.ndim - 2) for a in (pixel_values, image_position_ids)))
        is_padding = (jnp.arange(pooled.shape[1]) >= counts[..., None]).reshape(len(counts), -1)
        features = self.embedding_projection(self.embedding_norm(pooled)).reshape(*is_padding.shape, -1)
        return jnp.take_along_axis(features, jnp.argsort(is_padding, stable=True)[..., None], axis=1)

    def _per_image(self, coordinates: Coordinates) -> Int[Array, "groups images"]:
        """The number of features."""
        return _shown(coordinates).sum(-1).reshape(-1, coordinates.shape[-3]) // self.vision_tower.pool**2
