"""Reward functions.

Each is called as TRL calls them, with `prompts`, `completions`, `completion_ids` and every other column of the data as
lists of equal length, and returns one number per completion. None or NaN means that it has no opinion on that row.
"""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from flax import nnx
from jax.experimental import multihost_utils

from easydel.infra.elarge_model import Settings, build_model
from easydel.infra.elarge_model.methods.grpo import PolicySettings
from easydel.infra.elarge_model.schema import RewardSettings
from easydel.infra.factory.hub import Json
from easydel.trainers.data import Tokenizer, load_tokenizer
from easydel.trainers.data.kinds.markup import Markup
from easydel.trainers.importing import imported
from easydel.trainers.methods.rl.awaiting import settled
from easydel.trainers.methods.rl.samples import Group
from easydel.trainers.methods.scoring import Classifier
from easydel.trainers.methods.together import divided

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
        name = f"{reward.name}_{index + 1}" if reward.name in (*rewards, "reward_model") else reward.name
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


def score_groups(rewards: Sequence[Reward], rows: Sequence[Json], groups: Sequence[Group], step: int) -> None:
    """Gives each sample its scores, and their weighted sum, which is NaN if no reward has an opinion."""
    asked, samples = list(zip(rows, groups, strict=True)), [one for group in groups for one in group]
    keys = sorted({key for row in rows for key in row})
    shared, apart = ([reward for reward in rewards if reward.on_mesh is wanted] for wanted in (True, False))
    verdicts = divided(lambda part: _verdicts(apart, keys, part, step), asked, "A reward function")
    for one, verdict, other in zip(samples, verdicts, _verdicts(shared, keys, asked, step), strict=True):
        one.scores, one.logged, one.extra = verdict["scores"] | other["scores"], verdict["logged"], verdict["extra"]
        values = np.array([reward.weight * one.scores[reward.name] for reward in rewards])
        one.reward = np.nan if np.isnan(values).all() else float(np.nansum(values))


def _verdicts(rewards: Sequence[Reward], keys: list[str], asked: Sequence[tuple[Json, Group]], step: int) -> list[Json]:
    """For each sample. Async functions run at the same time."""
    samples = [one for _, group in asked for one in group]
    logged: dict[str, float] = {}
    extras: list[Json] = [{} for _ in samples]

    def log_extra(column: str, values: Sequence[Any]) -> None:
        if len(values) != len(samples):
            raise ValueError(f"log_extra needs {len(samples)} values for {column}, one a sample, not {len(values)}.")
        for extra, value in zip(extras, json.loads(json.dumps(list(values), default=str)), strict=True):
            extra[str(column)] = value

    offered = {
        "trainer_state": SimpleNamespace(global_step=step),
        "log_metric": lambda name, value: logged.update({str(name): float(value)}),
        "log_extra": log_extra,
    }

    def columns(reward: Reward) -> dict[str, Any]:
        given = {key: [row.get(key) for row, group in asked for _ in group] for key in keys}
        prompts, completions = given.pop("prompt"), list[Any](one.text for one in samples)
        if reward.reads_messages:
            prompts = [[{"role": "user", "content": one}] if isinstance(one, str) else one for one in prompts]
            completions = [one.messages for one in samples]
        ids = [list(one.ids) for one in samples]
        return {"completion_ids": ids, **given, "prompts": prompts, "completions": completions}

    results = settled([_call(reward, columns(reward), offered) for reward in rewards])
    scores = {one.name: _checked(one, result, len(samples)) for one, result in zip(rewards, results, strict=True)}
    return [
        {"scores": {name: values[index] for name, values in scores.items()}, "logged": logged, "extra": extra}
        for index, extra in enumerate(extras)
    ]


def _call(reward: Reward, columns: dict[str, Any], offered: dict[str, Any]) -> Any:
    """What is `offered` goes only to a function that names it."""
    parameters = (signature := _signature(reward.function)).parameters
    if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        columns = {key: value for key, value in columns.items() if key in parameters}
    columns = columns | {key: value for key, value in offered.items() if key in parameters}
    try:
        signature.bind(**columns)
    except TypeError as error:
        message = f"The reward function {reward.name} can't be called: {error}. Does the data have it?"
        raise ValueError(message) from None
    return reward.function(**columns)


def _checked(reward: Reward, result: Any, count: int) -> list[float]:
    try:
        values = np.array(result, float)
    except (TypeError, ValueError):
        values = np.array(np.inf)
    if values.shape != (count,) or np.isinf(values).any():
        raise ValueError(f"The reward function {reward.name} must return {count} finite numbers, not {result!r:.200}.")
    return values.tolist()


def _signature(function: RewardFunction) -> inspect.Signature:
    """A decorator's own, if it names an argument: it may take other ones than the function that it wraps."""
    own = inspect.signature(function, follow_wrapped=False)
    names_one = any(one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in own.parameters.values())
    return own if names_one else inspect.signature(function)


def _imported(name: str) -> RewardFunction:
    if not callable(function := imported(name, "trainer.reward_funcs")):
        raise ValueError(f"trainer.reward_funcs: {name} is not a function.")
    return function
