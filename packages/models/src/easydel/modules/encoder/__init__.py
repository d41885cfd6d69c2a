"""The one encoder behind every family that is not decoder-only, and the ways in and out of it."""

from .config import CompositeConfig, EncoderConfig
from .heads import Pooled, Projector
from .images import ImageEncoder, ImageSpec, PatchEmbed
from .network import Encoded, Encoder, EncoderSpec, Memory, key_mask
from .text import TextEncoder, TextSpec

__all__ = [
    "CompositeConfig",
    "Encoded",
    "Encoder",
    "EncoderConfig",
    "EncoderSpec",
    "ImageEncoder",
    "ImageSpec",
    "Memory",
    "PatchEmbed",
    "Pooled",
    "Projector",
    "TextEncoder",
    "TextSpec",
    "key_mask",
]
