"""A sample, as it goes from the engine through the rewards to a batch."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from easydel.infra.factory.hub import Json


@dataclass
class Sample:
    prompt: list[int]
    ids: list[int] = field(default_factory=list)  # all that follows the prompt
    own: list[bool] = field(default_factory=list)  # for each of `ids`, whether the model wrote it, and not a tool
    messages: list[Json] = field(default_factory=list)  # `ids` as turns
    truncated: bool = False
    entropy: float = 0.0  # summed over the model's own tokens; NaN if it wasn't measured
    calls: int = 0
    failures: int = 0  # of `calls`
    scores: dict[str, float] = field(default_factory=dict)  # by reward, before its weight; NaN is no opinion
    logged: dict[str, float] = field(default_factory=dict)  # figures that the reward functions report
    extra: Json = field(default_factory=dict)  # their columns for completions.jsonl
    reward: float = math.nan
    advantage: float = 0.0
    logprobs: dict[str, np.ndarray] = field(default_factory=dict)  # of `ids`, as `old` or `reference`

    @property
    def text(self) -> str:
        """The last reply."""
        return self.messages[-1]["content"]

    def state(self) -> dict[str, Any]:
        """Tokens go as arrays, which a checkpoint holds more compactly."""
        return vars(self) | {name: np.array(getattr(self, name), kind) for name, kind in _ARRAYS.items()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Sample":
        return cls(**state | {name: state[name].tolist() for name in _ARRAYS})


Group = list[Sample]  # of one prompt; empty for a row that only pads a batch

_ARRAYS = {"prompt": np.int32, "ids": np.int32, "own": np.bool_}
