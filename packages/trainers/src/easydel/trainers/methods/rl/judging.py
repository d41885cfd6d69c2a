"""Calls the reward functions on groups of samples, each process on its share."""

import inspect
import json
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from easydel.infra.factory.hub import Json
from easydel.trainers.methods.rl.awaiting import settled
from easydel.trainers.methods.rl.record import OWN_FIGURES
from easydel.trainers.methods.rl.rewards import Reward, RewardFunction
from easydel.trainers.methods.rl.samples import Group
from easydel.trainers.together import divided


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
    logged: dict[str, list[float]] = {}
    extras: list[Json] = [{} for _ in samples]

    def log_metric(name: str, value: float) -> None:
        if OWN_FIGURES.fullmatch(str(name)):
            raise ValueError(f"log_metric can't log {name}, which the run itself reports. Give it another name.")
        logged.setdefault(str(name), []).append(float(value))

    def log_extra(column: str, values: Sequence[Any]) -> None:
        if len(values) != len(samples):
            raise ValueError(f"log_extra needs {len(samples)} values for {column}, one a sample, not {len(values)}.")
        for extra, value in zip(extras, json.loads(json.dumps(list(values), default=str)), strict=True):
            extra[str(column)] = value

    offered = {"trainer_state": SimpleNamespace(global_step=step), "log_metric": log_metric, "log_extra": log_extra}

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
    means = {name: sum(values) / len(values) for name, values in logged.items()}
    return [
        {"scores": {name: values[index] for name, values in scores.items()}, "logged": means, "extra": extra}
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
