"""SigLIP: a text tower that is read at its last position, an image tower pooled by attention, and a sigmoid loss."""

import math
from typing import Any

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from easydel.infra.base_module import Runtime, WeightTable, compiled
from easydel.infra.base_module.shapes import Heads, Hidden, Ids, Mask, Pixels
from easydel.infra.factory import TaskType

from ..dual_encoder import TOWER_NAMES, Constant, DualEncoder, Scores
from ..encoder import (
    CompositeConfig,
    EncoderConfig,
    EncoderSpec,
    ImageEncoder,
    ImageSpec,
    Pooled,
    TextEncoder,
    TextSpec,
)
from ..layers import AttentionSpec, Linear, Scope, param
from ..layers.attention import BaseAttention, Source
from ..layers.rotary import Angles
from ..registration import register


class SiglipTowerConfig(EncoderConfig):
    hidden_act = "gelu_pytorch_tanh"
    layer_norm_eps = 1e-6
    attention_dropout = 0.0

    def encoder_spec(self, **options: Any) -> EncoderSpec:
        return super().encoder_spec(**options).with_attention(dropout=self.attention_dropout)


class SiglipTextConfig(SiglipTowerConfig):
    model_type = "siglip_text_model"
    vocab_size = 32000
    max_position_embeddings = 64
    projection_size: int | None = None


class SiglipVisionConfig(SiglipTowerConfig):
    model_type = "siglip_vision_model"
    image_size = 224
    patch_size = 16
    num_channels = 3
    vision_use_head = True

    def image_spec(self) -> ImageSpec:
        return ImageSpec.of(self, self.encoder_spec())


class SiglipConfig(CompositeConfig):
    model_type = "siglip"
    vision_class = SiglipVisionConfig

    def read_text_config(self, values: dict[str, Any]) -> SiglipTextConfig:
        return SiglipTextConfig(**values)


class PackedAttention(BaseAttention):
    """Cross-attention with its three input projections in one tensor, as PyTorch's own module stores them."""

    def __init__(self, spec: AttentionSpec, width: int, runtime: Runtime) -> None:
        super().__init__(spec, width, spec.head_dim, runtime)
        self.o_proj.adaptable = False
        self.in_proj_weight = param((3 * width, width), runtime, axes=(None, "embed"))
        self.in_proj_bias = param((3 * width,), runtime, kind="bias", init="zeros")

    def project(self, x: Hidden, memory: Source, angles: Angles | None) -> tuple[Heads, Heads, Heads]:
        heads, dim = self.spec.heads, self.spec.head_dim
        weights = self.in_proj_weight[...].astype(x.dtype).reshape(3, heads, dim, -1)
        biases = self.in_proj_bias[...].astype(x.dtype).reshape(3, heads, dim)
        q, k, v = (
            jnp.einsum("btw,hdw->bthd", source, weight, precision=self.runtime.precision) + bias
            for source, weight, bias in zip((x, memory, memory), weights, biases, strict=True)
        )
        return q, k, v


class AttentionPool(nnx.Module):
    """One learned query reads all patches."""

    def __init__(self, spec: EncoderSpec, runtime: Runtime) -> None:
        self.probe = param((1, 1, spec.width), runtime)
        self.attention = PackedAttention(spec.with_attention(dropout=0.0).attention, spec.width, runtime)
        self.layernorm = spec.norm.build(spec.width, runtime)
        self.mlp = spec.mlp.build(spec.width, runtime)

    def __call__(self, patches: Hidden) -> Float[Array, "batch embed"]:
        probe = jnp.broadcast_to(self.probe[...].astype(patches.dtype), patches[:, :1].shape)
        x, _ = self.attention(probe, Scope(), memory=patches)
        return (x + self.mlp(self.layernorm(x)))[:, 0]


@register(TaskType.ZERO_SHOT_IMAGE_CLASSIFICATION)
class SiglipModel(DualEncoder):
    config_class = SiglipConfig
    weight_table = WeightTable(
        prefix="siglip", rename=TOWER_NAMES | {"(text|vision)_head": r"\1_model.head"}, droppable=("position_ids",)
    )
    contrastive_loss = "sigmoid"

    def __init__(self, config: SiglipConfig, runtime: Runtime) -> None:
        super().__init__(config, runtime)
        text, vision = config.text_config, config.vision_config
        if not vision.vision_use_head:
            raise ValueError("vision_use_head in config.json is false, so the model has no embedding for an image")
        spec = TextSpec(text.encoder_spec(), text.vocab_size, text.max_position_embeddings)
        self.text_model = TextEncoder(spec, runtime)
        self.text_head = Linear(text.hidden_size, text.projection_size or text.hidden_size, runtime, bias=True)
        self.vision_model = ImageEncoder(vision.image_spec(), runtime)
        self.vision_head = AttentionPool(vision.encoder_spec(), runtime)
        # Most pairs don't match, so training starts from low scores.
        self.logit_scale = param((1,), runtime, init=Constant(math.log(10)))
        self.logit_bias = param((1,), runtime, kind="bias", init=Constant(-10))

    @compiled
    def get_text_features(
        self, input_ids: Ids, attention_mask: Mask | None = None, position_ids: Ids | None = None
    ) -> Pooled:
        hidden = self.text_model(input_ids, attention_mask, position_ids=position_ids)
        return Pooled(hidden, self.text_head(hidden[:, -1]))

    @compiled
    def get_image_features(self, pixel_values: Pixels) -> Pooled:
        hidden = self.vision_model(pixel_values).hidden
        return Pooled(hidden, self.vision_head(hidden))

    def score(self, cosines: Scores) -> Scores:
        return super().score(cosines) + self.logit_bias[...]
