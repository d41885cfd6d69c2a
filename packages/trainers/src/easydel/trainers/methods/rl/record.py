"""What is told of samples: their figures, warnings, and the lines of completions.jsonl."""

import json
import logging
import math
import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from easydel.core.hypergraph import Figures
from easydel.infra.factory.hub import Json
from easydel.trainers.methods.rl.advantages import deviation
from easydel.trainers.methods.rl.samples import Group

logger = logging.getLogger(__name__)

OWN_FIGURES = re.compile(
    "step|loss|objective|balance|grad_norm|learning_rate|loss_scale|tokens_per_second|reward|reward_std|entropy|kl"
    "|completion_length|clip_ratio|frac_reward_zero_std|completions/clipped_ratio|tools/(call|failure)_frequency"
    "|rewards/.+/(mean|std)|eval_.*"
)


def figures_of(groups: Sequence[Group], with_tools: bool) -> Figures:
    """Under TRL's names, each with its weight in a mean over several batches."""
    samples = [one for group in groups for one in group]
    if not samples:
        return Figures()
    rewards = np.array([[one.reward for one in group] for group in groups if group])
    tokens, calls = sum(sum(one.own) for one in samples), sum(one.calls for one in samples)
    figures = Figures(reward_std=_spread(rewards))
    for name in samples[0].scores:
        scores = np.array([one.scores[name] for one in samples])
        figures |= {f"rewards/{name}/mean": (scores, ~np.isnan(scores)), f"rewards/{name}/std": _spread(scores)}
    figures["frac_reward_zero_std"] = np.mean(deviation(rewards) == 0), len(rewards)
    figures["completions/clipped_ratio"] = np.mean([one.truncated for one in samples]), len(samples)
    if not math.isnan(entropy := sum(one.entropy for one in samples)):
        figures["entropy"] = entropy / tokens, tokens
    if with_tools:
        figures["tools/call_frequency"] = calls / len(samples), len(samples)
        figures["tools/failure_frequency"] = sum(one.failures for one in samples) / max(calls, 1), calls
    for name in dict.fromkeys(name for one in samples for name in one.logged):
        values = [one.logged[name] for one in samples if name in one.logged]
        figures[name] = np.mean(values), len(values)
    return figures


def _spread(scores: np.ndarray) -> tuple[float, int]:
    return deviation(scores, None).item(), int((~np.isnan(scores)).sum())


class Warnings:
    """Each is given once in a run."""

    def __init__(self, limit: int) -> None:
        self._limit, self._given = limit, set[str]()

    def check(self, groups: Sequence[Group], step: int) -> None:
        samples = [one for group in groups for one in group]
        cut = sum(one.truncated for one in samples)
        if 2 * cut > len(samples):
            self._give(
                "length",
                f"At step {step}, {cut} of {len(samples)} samples hit the limit of {self._limit} tokens, so their "
                "rewards are for unfinished replies. Raise trainer.max_completion_length.",
            )
        if not deviation(np.array([[one.reward for one in group] for group in groups])).any():
            self._give(
                "signal",
                f"At step {step} no group has a signal: all samples of each prompt have one reward. If "
                "frac_reward_zero_std stays near 1, see completions.jsonl, and give partial rewards or raise "
                "trainer.num_return_sequences or trainer.temperature.",
            )
        if any(math.isnan(one.reward) for one in samples):
            self._give(
                "unscored", "No reward scored some samples. They get no advantage, and are left out of `reward`."
            )

    def _give(self, subject: str, message: str) -> None:
        if subject not in self._given:
            self._given.add(subject)
            logger.warning("%s", message)


class Completions:
    """The lines of a resumed run are those of one that never stopped."""

    def __init__(self) -> None:
        self._begun = False

    def write(self, path: Path, step: int, held_out: bool, rows: Sequence[Json], groups: Sequence[Group]) -> None:
        if not self._begun and path.exists():
            _cut_from(path, (step, held_out))
        self._begun = True
        with path.open("a", encoding="utf-8", errors="backslashreplace") as file:
            for row, one in ((row, one) for row, group in zip(rows, groups, strict=True) for one in group):
                line = {"step": step, "held_out": held_out, "prompt": row["prompt"], "completion": one.text}
                line |= {"messages": one.messages} if one.calls or "tool_calls" in one.messages[-1] else {}
                line |= {"reward": _or_null(one.reward), "advantage": one.advantage, "truncated": one.truncated}
                line["rewards"] = {name: _or_null(score) for name, score in one.scores.items()}
                extra = {name: value for name, value in one.extra.items() if name not in line}
                file.write(json.dumps(line | extra, ensure_ascii=False) + "\n")


def _cut_from(path: Path, first: tuple[int, bool]) -> None:
    """Drops the lines from that step on, and one that a kill cut short."""
    with path.open("r+b") as file:
        size = 0
        for text in file:
            try:
                if not text.endswith(b"\n") or ((line := json.loads(text))["step"], line["held_out"]) >= first:
                    break
            except (ValueError, KeyError, TypeError):
                pass  # It isn't ours to drop.
            size += len(text)
        file.truncate(size)


def _or_null(number: float) -> float | None:
    return None if math.isnan(number) else number
