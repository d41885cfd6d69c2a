"""The keys of a config as frozen pydantic models, and the rules that they must keep."""

from ..problems import Findings
from .keys import Section, key
from .sections import (
    EvalAction,
    EvalSettings,
    InformSettings,
    LoaderSettings,
    ModelSettings,
    RewardSettings,
    TrainerSettings,
)
from .settings import MODEL_SECTIONS, MethodSettings, Settings, Traits

__all__ = [
    "MODEL_SECTIONS",
    "EvalAction",
    "EvalSettings",
    "Findings",
    "InformSettings",
    "LoaderSettings",
    "MethodSettings",
    "ModelSettings",
    "RewardSettings",
    "Section",
    "Settings",
    "TrainerSettings",
    "Traits",
    "key",
]
