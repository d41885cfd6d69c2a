"""Low-rank adapters for any model, in PEFT's folder format."""

from easydel.infra.base_module.lora.factors import (
    add_lora,
    has_adapter,
    is_quantized,
    set_adapter_dropout,
    trainable_filter,
    without_adapter,
)
from easydel.infra.base_module.lora.reading import adapter_vocabulary, load_adapter
from easydel.infra.base_module.lora.writing import save_adapter

__all__ = [
    "adapter_vocabulary",
    "add_lora",
    "has_adapter",
    "is_quantized",
    "load_adapter",
    "save_adapter",
    "set_adapter_dropout",
    "trainable_filter",
    "without_adapter",
]
