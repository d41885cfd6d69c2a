"""The one decoder behind every decoder-only family."""

from .config import DecoderConfig
from .layer import DecoderLayer, LayerSpec
from .network import Cache, Decoder, DecoderSpec, Extras
from .tasks import register_decoder

__all__ = [
    "Cache",
    "Decoder",
    "DecoderConfig",
    "DecoderLayer",
    "DecoderSpec",
    "Extras",
    "LayerSpec",
    "register_decoder",
]
