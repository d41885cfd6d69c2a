"""What every model shares, whatever its architecture: weights in and out, sharding, layer stacks, generation."""

from .config import ModelConfig
from .generation import Features, GenerativeModule
from .module import EasyDeLBaseModule
from .runtime import Runtime
from .table import WeightTable
from .tracing import compiled

__all__ = ["EasyDeLBaseModule", "Features", "GenerativeModule", "ModelConfig", "Runtime", "WeightTable", "compiled"]
