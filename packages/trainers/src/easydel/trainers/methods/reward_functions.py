"""Reward functions for GRPO.

Each is called as TRL calls them, with `prompts`, `completions`, `completion_ids` and every other column of the data as
lists of equal length, and returns one number per completion. None or NaN means that it has no opinion on that row.
"""

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from flax import nnx

from easydel.infra.elarge_model.schema import RewardSettings
from easydel.trainers.data import Tokenizer
from easydel.trainers.data.kinds.markup import Markup
from easydel.trainers.importing import imported
from easydel.trainers.methods.scoring import Classifier

RewardFunction = Callable[..., Sequence[float | None]]


class Reward(NamedTuple):
    function: RewardFunction
    weight: float = 1.0
    reads_messages: bool = False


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
    markup = Markup(tokenizer)

    def encode(prompt: Any, completion: str) -> list[int]:
        if tokenizer.rules > 1 and isinstance(prompt, str) and markup.is_rendered(prompt):
            return [*tokenizer.backend.encode(prompt + completion, add_special_tokens=False).ids, *tokenizer.eos]
        return tokenizer.encode_exchange(prompt, completion)

    def reward(prompts: Sequence[Any], completions: Sequence[str], **_: Any) -> list[float]:
        rows = [encode(*pair) for pair in zip(prompts, completions, strict=True)]
        width = 1 << max(5, (max(map(len, rows)) - 1).bit_length())
        ids = np.array([row + [tokenizer.pad_id] * (width - len(row)) for row in rows], np.int32)
        logits = np.asarray(forward(model, ids, np.arange(width) < [[len(row)] for row in rows]), np.float32)
        if logits.shape[1] != 1:
            raise ValueError(f"reward_model must have one output, and this one has {logits.shape[1]}.")
        return logits[:, 0].tolist()

    return reward


def from_setting(setting: RewardFunction | str | RewardSettings, reward_format: str = "text") -> Reward:
    """One entry of `trainer.reward_funcs`."""
    if isinstance(setting, RewardSettings):
        function = regex(setting.pattern or "") if setting.type == "regex" else exact_match(setting.pattern)
        return Reward(function, setting.weight)
    if setting == "exact_match":
        return Reward(exact_match())
    function = _imported(setting) if isinstance(setting, str) else setting
    package = str(getattr(getattr(function, "func", function), "__module__", "")).partition(".")[0]
    return Reward(function, reads_messages=reward_format == "messages" or package == "trl")


def total_reward(rewards: Sequence[Reward], state: object = None, /, **columns: list[Any]) -> np.ndarray:
    """The weighted sum for each completion, which is NaN where no function has an opinion."""
    values = np.array([reward.weight * _call(reward, state, columns) for reward in rewards])
    return np.where(np.isnan(values).all(0), np.nan, np.nansum(values, 0))


def _call(reward: Reward, state: object, columns: dict[str, Any]) -> np.ndarray:
    count, name = len(columns["completions"]), getattr(reward.function, "__name__", type(reward.function).__name__)
    if reward.reads_messages:
        prompts = [[{"role": "user", "content": one}] if isinstance(one, str) else one for one in columns["prompts"]]
        completions = [[{"role": "assistant", "content": text}] for text in columns["completions"]]
        columns = columns | {"prompts": prompts, "completions": completions}
    parameters = (signature := _signature(reward.function)).parameters
    if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        columns = {key: value for key, value in columns.items() if key in parameters}
    columns = columns | ({"trainer_state": state} if "trainer_state" in parameters else {})
    try:
        signature.bind(**columns)
    except TypeError as error:
        raise ValueError(f"The reward function {name} can't be called: {error}. Does the data have it?") from None
    values = np.array(reward.function(**columns), float)
    if values.shape != (count,) or np.isinf(values).any():
        raise ValueError(f"The reward function {name} must return {count} finite numbers, but gave {values}.")
    return values


def _signature(function: RewardFunction) -> inspect.Signature:
    """A decorator's own, if it names an argument: it may take other ones than the function that it wraps."""
    own = inspect.signature(function, follow_wrapped=False)
    names_one = any(one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in own.parameters.values())
    return own if names_one else inspect.signature(function)


def _imported(name: str) -> RewardFunction:
    if not callable(function := imported(name, "trainer.reward_funcs")):
        raise ValueError(f"trainer.reward_funcs: {name} is not a function.")
    return function
