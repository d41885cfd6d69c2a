"""Reward functions.

Each is called as TRL calls them, with `prompts`, `completions`, `completion_ids` and every other column of the data as
lists of equal length, and returns one number per completion. None or NaN means that it has no opinion on that row.
"""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from jax.experimental import multihost_utils

from easydel.infra.elarge_model import Settings, build_model
from easydel.infra.elarge_model.methods.grpo import PolicySettings
from easydel.infra.elarge_model.schema import RewardSettings
from easydel.trainers.data import Tokenizer, load_tokenizer
from easydel.trainers.data.kinds.markup import Markup
from easydel.trainers.importing import imported
from easydel.trainers.methods.scoring import Classifier

RewardFunction = Callable[..., Any]


class Reward(NamedTuple):
    function: RewardFunction
    weight: float = 1.0
    reads_messages: bool = False
    name: str = ""
    on_mesh: bool = False  # All processes call it together, on all the samples.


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


def model_reward(model: Classifier, tokenizer: Tokenizer, at_once: int = 32) -> RewardFunction:
    """The one output of a sequence classifier on each prompt with its completion, in the classifier's own template."""
    forward = nnx.jit(lambda model, ids, mask: model(ids, attention_mask=mask).logits)
    markup = Markup(tokenizer)

    def encode(prompt: Any, completion: str) -> list[int]:
        if tokenizer.rules > 1 and isinstance(prompt, str) and markup.is_rendered(prompt):
            return [*tokenizer.backend.encode(prompt + completion, add_special_tokens=False).ids, *tokenizer.eos]
        return tokenizer.encode_exchange(prompt, completion)

    def scores(rows: list[list[int]]) -> list[float]:
        count, rows = len(rows), rows + rows[:1] * (at_once - len(rows))
        width = 1 << max(5, (max(map(len, rows)) - 1).bit_length())
        ids = np.array([row + [tokenizer.pad_id] * (width - len(row)) for row in rows], np.int32)
        logits = forward(model, ids, np.arange(width) < [[len(row)] for row in rows])
        if not logits.is_fully_addressable:
            logits = multihost_utils.process_allgather(logits, tiled=True)
        if logits.shape[1] != 1:
            raise ValueError(f"reward_model must have one output, and this one has {logits.shape[1]}.")
        return np.asarray(logits, np.float32)[:count, 0].tolist()

    def reward(prompts: Sequence[Any], completions: Sequence[str], **_: Any) -> list[float]:
        rows = [encode(*pair) for pair in zip(prompts, completions, strict=True)]
        return [score for first in range(0, len(rows), at_once) for score in scores(rows[first : first + at_once])]

    return reward


def from_setting(setting: RewardFunction | str | RewardSettings, reward_format: str = "text") -> Reward:
    """One entry of `trainer.reward_funcs`."""
    if isinstance(setting, RewardSettings):
        function = regex(setting.pattern or "") if setting.type == "regex" else exact_match(setting.pattern)
        return Reward(function, setting.weight, name=setting.type)
    if setting == "exact_match":
        return Reward(exact_match(), name="exact_match")
    function = _imported(setting) if isinstance(setting, str) else setting
    inner = getattr(function, "func", function)
    package = str(getattr(inner, "__module__", "")).partition(".")[0]
    name = getattr(inner, "__name__", type(inner).__name__)
    return Reward(function, reads_messages=reward_format == "messages" or package == "trl", name=name)


def named_rewards(trainer: PolicySettings) -> list[Reward]:
    """Those of `trainer.reward_funcs`, each with its weight and a name of its own."""
    rewards: dict[str, Reward] = {}
    for index, setting in enumerate(trainer.reward_funcs):
        reward = from_setting(setting, trainer.reward_format)
        name = reward.name
        while name in (*rewards, "reward_model"):
            name += f"_{index + 1}"
        weight = trainer.reward_weights[index] if trainer.reward_weights else 1
        rewards[name] = reward._replace(name=name, weight=reward.weight * weight)
    return list(rewards.values())


def with_reward_model(rewards: list[Reward], settings: Settings, trainer: PolicySettings) -> list[Reward]:
    if not (section := settings.reward_model):
        return rewards
    tokenizer = load_tokenizer(section, settings.loader, settings.mixture.rules)
    at_once = trainer.total_batch_size * trainer.num_return_sequences
    function = model_reward(build_model(settings, "reward_model"), tokenizer, at_once)
    return [*rewards, Reward(function, (trainer.reward_weights or [1])[-1], name="reward_model", on_mesh=True)]


def _imported(name: str) -> RewardFunction:
    if not callable(function := imported(name, "trainer.reward_funcs")):
        raise ValueError(f"trainer.reward_funcs: {name} is not a function.")
    return function
