"""The smallest language model: each token looks up the logits of the next."""

from pathlib import Path
from typing import Any, Self

import numpy as np

from easydel.infra.base_config import EasyDeLBaseConfig
from easydel.infra.elarge_model import coerce_dtype
from easydel.infra.factory import TaskType, register_config, register_module


@register_config("bigram")
class BigramConfig(EasyDeLBaseConfig):
    model_type = "bigram"


@register_module(TaskType.CAUSAL_LM, config=BigramConfig, model_type="bigram")
class BigramForCausalLM:
    def __init__(self, table: np.ndarray) -> None:
        self.config = BigramConfig(vocab_size=len(table))
        self.table = table

    @classmethod
    def from_pretrained(cls, name_or_path: str, *, param_dtype: str = "float32", **options: Any) -> Self:
        """`build_model` calls this with the config's settings."""
        return cls(np.load(Path(name_or_path) / "table.npy").astype(coerce_dtype(param_dtype)))

    def __call__(self, input_ids: Any) -> np.ndarray:
        return self.table[np.asarray(input_ids)]
