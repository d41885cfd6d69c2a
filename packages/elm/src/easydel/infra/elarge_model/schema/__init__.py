"""The keys of a config as frozen pydantic models, and the rules that they must keep."""

from ..problems import Findings
from .keys import Key, Section, key
from .sections import (
    InformSettings,
    LoaderSettings,
    LoraSettings,
    MixtureSettings,
    ModelSettings,
    QuantizationSettings,
    RewardSettings,
    ShardingSettings,
    TrainerSettings,
)
from .settings import MODEL_SECTIONS, MethodSettings, Settings, Traits

__all__ = [
    "MODEL_SECTIONS",
    "Findings",
    "InformSettings",
    "Key",
    "LoaderSettings",
    "LoraSettings",
    "MethodSettings",
    "MixtureSettings",
    "ModelSettings",
    "QuantizationSettings",
    "RewardSettings",
    "Section",
    "Settings",
    "ShardingSettings",
    "TrainerSettings",
    "Traits",
    "key",
]
