"""Reading `adapter_config.json`: each option is honoured, has no bearing on a trained adapter, or is refused."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, Self

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."

# The tensors themselves tell which modules are adapted, and are laid out alike for every kind of layer.
_SHOWN_BY_TENSORS = "target_modules target_parameters exclude_modules layers_to_transform layers_pattern fan_in_fan_out"
_BOOKKEEPING = "auto_mapping base_model_name_or_path revision task_type inference_mode peft_version runtime_config"
_NEED_ANOTHER_OPTION = "megatron_core qalora_group_size eva_config ensure_weight_tying"
_IGNORED = {*_SHOWN_BY_TENSORS.split(), *_BOOKKEEPING.split(), *_NEED_ANOTHER_OPTION.split()}
_CHOICES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other ways to start also change the base weights, which the folder doesn't hold.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


@dataclass(frozen=True)
class PeftConfig:
    """The options that we honour, with PEFT's names and defaults."""

    r: int = 8
    lora_alpha: float = 8
    lora_dropout: float = 0.0
    use_rslora: bool = False
    rank_pattern: Mapping[str, int] = field(default_factory=dict)
    alpha_pattern: Mapping[str, float] = field(default_factory=dict)
    modules_to_save: list[str] = field(default_factory=list)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        values = {key: value for key, value in values.items() if value is not None and key not in _IGNORED}
        own = {option.name: values.pop(option.name) for option in fields(cls) if option.name in values}
        # Any other option that is switched on, today's or a later one, may change what the factors mean.
        if refused := [
            f"{key}={value!r}"
            for key, value in values.items()
            if (value not in _CHOICES[key] if key in _CHOICES else value)
        ]:
            raise ValueError(
                f"{CONFIG} has {', '.join(refused)}, which is not supported; "
                "merge the adapter with PEFT's merge_and_unload and load the result"
            )
        return cls(**own)

    def __post_init__(self) -> None:
        def positive(value: Any) -> bool:
            return isinstance(value, int | float) and 0 < value < math.inf

        def patterns(value: Any) -> bool:
            return isinstance(value, dict) and all(map(positive, value.values()))

        saved = self.modules_to_save
        checks = {
            "r": (positive(self.r), "a positive number"),
            "lora_alpha": (positive(self.lora_alpha), "a positive number"),
            "lora_dropout": (
                self.lora_dropout == 0 or (positive(self.lora_dropout) and self.lora_dropout < 1),
                "below 1",
            ),
            "use_rslora": (isinstance(self.use_rslora, bool), "true or false"),
            "rank_pattern": (patterns(self.rank_pattern), "an object of positive numbers"),
            "alpha_pattern": (patterns(self.alpha_pattern), "an object of positive numbers"),
            "modules_to_save": (isinstance(saved, list) and all(isinstance(m, str) for m in saved), "a list of names"),
        }
        for key, (sound, expected) in checks.items():
            if not sound:
                raise ValueError(f"{key} in {CONFIG} must be {expected}, not {getattr(self, key)!r}")

    def scale(self, module: str, rank: int) -> float:
        """The factor on the update of a module whose tensors have this rank."""
        if rank != (stated := _look_up(self.rank_pattern, module, self.r)):
            raise ValueError(f"{module} has rank {rank}, but {CONFIG} says {stated}")
        return _look_up(self.alpha_pattern, module, self.lora_alpha) / (rank**0.5 if self.use_rslora else rank)

    def saves(self, tensor: str) -> bool:
        return any(f".{module}." in f".{tensor}" for module in self.modules_to_save)


def _look_up(patterns: Mapping[str, float], module: str, default: float) -> float:
    try:
        return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)
    except re.error as error:
        raise ValueError(f"{CONFIG} has a pattern that is not a regular expression: {error}") from error
