"""What every model shares, whatever its architecture: weights in and out, sharding, layer stacks, generation."""

from .config import ModelConfig
from .generation.loop import Features, GenerativeModule
from .hf.table import WeightTable
from .module import EasyDeLBaseModule
from .runtime import Runtime
from .tracing import compiled

__all__ = ["EasyDeLBaseModule", "Features", "GenerativeModule", "ModelConfig", "Runtime", "WeightTable", "compiled"]
