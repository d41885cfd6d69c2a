"""The one decoder behind every decoder-only family."""

from .config import DecoderConfig
from .network import Cache, Decoder, DecoderSpec, LayerSpec
from .tasks import register_decoder

__all__ = ["Cache", "Decoder", "DecoderConfig", "DecoderSpec", "LayerSpec", "register_decoder"]
