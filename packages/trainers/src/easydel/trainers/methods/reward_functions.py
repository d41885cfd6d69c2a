"""Reward functions for GRPO.

Each is called as TRL calls them, with `prompts`, `completions` and every other column of the data as lists of equal
length, and returns one number per completion. None or NaN means that it has no opinion on that row.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from flax import nnx

from easydel.infra.elarge_model.schema import RewardSettings
from easydel.trainers.data import Tokenizer
from easydel.trainers.methods.scoring import Classifier

RewardFunction = Callable[..., Sequence[float | None]]
Weighted = tuple[RewardFunction, float]


def exact_match(pattern: str | None = None) -> RewardFunction:
    """1 where the completion equals the row's answer. With a pattern, what it last captures in each is compared."""

    def essence(text: Any) -> str | None:
        found = list(re.finditer(pattern, str(text))) if pattern else []
        return found[-1][found[-1].lastindex or 0].strip() if found else None

    def reward(completions: Sequence[str], answer: Sequence[Any] = (), **_: Any) -> list[float]:
        if not answer or None in answer:
            raise ValueError("The exact_match reward needs an `answer` column in every row.")
        given = [essence(text) if pattern else text.strip() for text in completions]
        wanted = [essence(text) or str(text).strip() for text in answer]
        return [float(one == other) for one, other in zip(given, wanted, strict=True)]

    return reward


def regex(pattern: str) -> RewardFunction:
    """1 where the pattern is found in the completion."""
    return lambda completions, **_: [float(re.search(pattern, text) is not None) for text in completions]


def model_reward(model: Classifier, tokenizer: Tokenizer) -> RewardFunction:
    """The one output of a sequence classifier on each prompt with its completion, in the classifier's own template."""
    forward = nnx.jit(lambda model, ids, mask: model(ids, attention_mask=mask).logits)

    def reward(prompts: Sequence[Any], completions: Sequence[str], **_: Any) -> list[float]:
        rows = [tokenizer.encode_exchange(*pair) for pair in zip(prompts, completions, strict=True)]
        width = 1 << max(5, (max(map(len, rows)) - 1).bit_length())
        ids = np.array([row + [tokenizer.pad_id] * (width - len(row)) for row in rows], np.int32)
        logits = np.asarray(forward(model, ids, np.arange(width) < [[len(row)] for row in rows]), np.float32)
        if logits.shape[1] != 1:
            raise ValueError(f"reward_model must have one output, and this one has {logits.shape[1]}.")
        return logits[:, 0].tolist()

    return reward


def from_setting(setting: RewardFunction | str | RewardSettings) -> Weighted:
    """One entry of `trainer.reward_funcs` as a function and its weight."""
    if not isinstance(setting, RewardSettings):
        return setting if callable(setting) else exact_match(), 1.0
    return regex(setting.pattern or "") if setting.type == "regex" else exact_match(setting.pattern), setting.weight


def total_reward(functions: Sequence[Weighted], **columns: list[Any]) -> np.ndarray:
    total = np.zeros(len(columns["completions"]))
    for function, weight in functions:
        values = np.array(function(**columns), float)
        if values.shape != total.shape or np.isinf(values).any():
            name = getattr(function, "__name__", repr(function))
            raise ValueError(f"The reward function {name} must return {len(total)} finite numbers, but gave {values}.")
        total += weight * np.nan_to_num(values)
    return total
