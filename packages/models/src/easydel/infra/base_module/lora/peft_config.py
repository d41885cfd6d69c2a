"""Reading `adapter_config.json`: each option is honoured, has no bearing on a trained adapter, or is refused."""

import re
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat, ValidationError

from easydel.infra.factory.hub import Json

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PREFIX = "base_model.model."

# The tensors themselves tell which modules are adapted, and are laid out alike for every kind of layer.
_SHOWN_BY_TENSORS = "target_modules exclude_modules layers_to_transform layers_pattern fan_in_fan_out"
_BOOKKEEPING = "auto_mapping base_model_name_or_path revision task_type inference_mode peft_version runtime_config"
_NEED_ANOTHER_OPTION = "megatron_core qalora_group_size eva_config"
_IGNORED = {*_SHOWN_BY_TENSORS.split(), *_BOOKKEEPING.split(), *_NEED_ANOTHER_OPTION.split()}
_CHOICES: dict[str, tuple[Any, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other ways to start also change the base weights, which the folder doesn't hold.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
}


class PeftConfig(BaseModel, frozen=True, strict=True, allow_inf_nan=False):
    """The options that we honour, with PEFT's names and defaults."""

    r: PositiveFloat = Field(8, description="a positive number")
    lora_alpha: PositiveFloat = Field(8, description="a positive number")
    lora_dropout: float = Field(0.0, ge=0, lt=1, description="below 1")
    use_rslora: bool = Field(False, description="true or false")
    rank_pattern: dict[str, PositiveFloat] = Field({}, description="an object of positive numbers")
    alpha_pattern: dict[str, PositiveFloat] = Field({}, description="an object of positive numbers")
    target_parameters: list[str] = Field([], description="a list of names")
    modules_to_save: list[str] = Field([], description="a list of names")
    ensure_weight_tying: bool = Field(False, description="true or false")
    trainable_token_indices: list[NonNegativeInt] | dict[str, list[NonNegativeInt]] = Field(
        [], description="a list of ids, or an object of such lists"
    )

    @classmethod
    def parse(cls, values: Json) -> Self:
        values = {key: value for key, value in values.items() if value is not None and key not in _IGNORED}
        own = {key: values.pop(key) for key in cls.model_fields if key in values}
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
        try:
            return cls(**own)
        except ValidationError as error:
            key = str(error.errors()[0]["loc"][0])
            expected = cls.model_fields[key].description
            raise ValueError(f"{key} in {CONFIG} must be {expected}, not {own[key]!r}") from None

    def scale(self, module: str, rank: int) -> float:
        """The factor on the update of a module whose tensors have this rank."""
        if rank != (stated := _look_up(self.rank_pattern, module, self.r)):
            raise ValueError(f"{module} has rank {rank}, but {CONFIG} says {stated:g}")
        return _look_up(self.alpha_pattern, module, self.lora_alpha) / (rank**0.5 if self.use_rslora else rank)

    def saves(self, tensor: str) -> bool:
        return any(f".{module}." in f".{tensor}" for module in self.modules_to_save)

    def tokens_of(self, module: str) -> list[int]:
        """The ids of the rows that are stored for a module."""
        if isinstance(indices := self.trainable_token_indices, list):
            return indices
        return next((ids for name, ids in indices.items() if f".{module}".endswith(f".{name}")), [])


def _look_up(patterns: Mapping[str, float], module: str, default: float) -> float:
    try:
        return next((value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module)), default)
    except re.error as error:
        raise ValueError(f"{CONFIG} has a pattern that is not a regular expression: {error}") from error
