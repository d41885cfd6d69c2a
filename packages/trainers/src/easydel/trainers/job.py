"""A config with everything checked and prepared that needs no weights."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from os import PathLike
from typing import Any, Generic, TypeVar

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.elarge_model import Settings
from easydel.infra.factory.hub import Json
from easydel.trainers.data import Data, Tokenizer

ConfigSource = Settings | Mapping[str, Any] | str | PathLike[str]
MethodType = TypeVar("MethodType", covariant=True)


@dataclass
class Job(Generic[MethodType]):
    resolved: Settings
    """With the labels that the data gave in `model.extra_kwargs`."""
    hf_config: Json
    method: MethodType
    tokenizer: Tokenizer
    data: Data
    total_steps: int
    pins: Json = field(default_factory=dict)
    """The commits, date and data rules that `resolved` was given."""
    length_summary: str = ""
    loaded: EasyDeLBaseModule | None = None
    """The model that was passed from Python. It stands in for the files that `resolved.model` names."""
    weight_bytes: int = 0
    """Of the trained model, as it will be held."""

    @cached_property
    def config(self) -> Json:
        """A copy of `resolved` as plain dicts."""
        return self.resolved.to_dict()

    @property
    def settings(self) -> Json:
        return self.config["trainer"]
