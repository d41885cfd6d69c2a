"""The encoder over the patches of an image."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Shaped

from easydel.infra.base_module import ModelConfig, Runtime
from easydel.infra.base_module.shapes import Ids, Mask, Pixels

from ..layers import Scope, param
from .network import Encoded, Encoder, EncoderSpec


@dataclass(frozen=True)
class ImageSpec:
    encoder: EncoderSpec
    channels: int
    size: tuple[int, int]
    patch: tuple[int, int]
    patch_bias: bool = True
    class_token: bool = False
    batch_axis: bool = False  # the class token and the positions are stored as [1, tokens, width]

    @classmethod
    def of(cls, config: ModelConfig, encoder: EncoderSpec, **options: Any) -> "ImageSpec":
        return cls(encoder, config.num_channels, _pair(config.image_size), _pair(config.patch_size), **options)

    @property
    def tokens(self) -> int:
        return (self.size[0] // self.patch[0]) * (self.size[1] // self.patch[1]) + self.class_token


def _pair(size: int | Sequence[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


class PatchEmbed(nnx.Module):
    """A convolution whose stride is its window, which is one matrix product over flattened patches."""

    def __init__(self, window: Sequence[int], width: int, runtime: Runtime, bias: bool) -> None:
        self.runtime = runtime
        self.size = math.prod(window)
        self.weight = param((width, *window), runtime)
        self.bias: Any = param((width,), runtime, kind="bias", init="zeros") if bias else None

    def __call__(self, patches: Float[Array, "*patches values"]) -> Float[Array, "*patches embed"]:
        dtype = self.runtime.dtype
        weight = self.weight[...].astype(dtype).reshape(-1, self.size)
        x = jnp.einsum("...p,wp->...w", patches.astype(dtype), weight, precision=self.runtime.precision)
        return x if self.bias is None else x + self.bias[...].astype(dtype)


def split_patches(images: Pixels, patch: tuple[int, int]) -> Shaped[Array, "images rows columns values"]:
    """A partial patch is left out."""
    batch, channels, height, width = images.shape
    rows, columns = height // patch[0], width // patch[1]
    images = images[:, :, : rows * patch[0], : columns * patch[1]]
    images = images.reshape(batch, channels, rows, patch[0], columns, patch[1])
    return images.transpose(0, 2, 4, 1, 3, 5).reshape(batch, rows, columns, -1)


class ImageEncoder(Encoder):
    def __init__(self, spec: ImageSpec, runtime: Runtime) -> None:
        super().__init__(spec.encoder, runtime)
        width, leading = spec.encoder.width, (1,) if spec.batch_axis else ()
        self.image = spec
        self.patches = PatchEmbed((spec.channels, *spec.patch), width, runtime, spec.patch_bias)
        self.class_token: Any = param((*leading, *leading, width), runtime) if spec.class_token else None
        self.positions = param((*leading, spec.tokens, width), runtime, kind="embedding")

    def __call__(self, pixel_values: Pixels, position_ids: Ids | None = None, mask: Mask | None = None) -> Encoded:
        """`position_ids` and `mask` have an item for each patch. With the first, an image may have any size."""
        spec = self.image
        size = spec.size if position_ids is None else pixel_values.shape[-2:]
        if pixel_values.shape[1:] != (spec.channels, *size) or not jnp.issubdtype(pixel_values.dtype, jnp.floating):
            raise ValueError(
                f"pixel_values must be floats of shape [images, {spec.channels}, {size[0]}, {size[1]}], as the model's "
                f"image processor makes them, not {pixel_values.dtype} of shape {pixel_values.shape}"
            )
        x = jax.lax.collapse(self.patches(split_patches(pixel_values, spec.patch)), 1, 3)
        if self.class_token is not None:
            x = jnp.concatenate([jnp.broadcast_to(self.class_token[...].astype(x.dtype), x[:, :1].shape), x], 1)
        positions = self.positions[...] if position_ids is None else self.positions[...][position_ids]
        return self.run(x + positions, Scope(kv_segment_ids=mask))
