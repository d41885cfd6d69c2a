"""The host node that turns prompts into micro-batches of scored samples. Every process holds all the samples."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from easydel.core.hypergraph import Figures
from easydel.infra.base_module import GenerativeModule
from easydel.infra.elarge_model.methods.grpo import PolicySettings
from easydel.infra.factory.hub import Json
from easydel.modules import lora
from easydel.trainers.data.batching.generations import Place
from easydel.trainers.job import Job
from easydel.trainers.methods.base import Batch
from easydel.trainers.methods.rl.batches import Arrays, Layout, Rows, predicting
from easydel.trainers.methods.rl.episodes import Episodes
from easydel.trainers.methods.rl.judging import score_groups
from easydel.trainers.methods.rl.record import Completions, Warnings, figures_of
from easydel.trainers.methods.rl.rewards import Reward
from easydel.trainers.methods.rl.samples import Group, Sample
from easydel.trainers.methods.rl.tools import Tools
from easydel.trainers.methods.scoring import score
from easydel.trainers.methods.writing import SamplingNode
from easydel.trainers.together import by_shard, failing_together

Generation = list[list[Group]]  # by micro-batch, then by prompt


class Policy(ABC):
    """What differs from method to method."""

    @abstractmethod
    def scored_ahead(self, reused: bool) -> list[str]:
        """Whose log-probabilities are taken as the samples are drawn: the `old` model's, the `reference`'s."""

    @abstractmethod
    def advantages(self, groups: Sequence[Group]) -> np.ndarray:
        """Of a generation's samples, as [prompts, samples]."""

    @abstractmethod
    def sample_weights(self, lengths: np.ndarray, generation: np.ndarray) -> np.ndarray:
        """Of each sample's summed loss, from the targets of each in the micro-batch and in the generation."""


class Rollouts(SamplingNode):
    repeatable = True  # A generation is replaced only where the next begins.

    def __init__(
        self, job: Job, policy: Policy, settings: PolicySettings, rewards: Sequence[Reward], tools: Tools | None
    ) -> None:
        super().__init__()
        self._policy, self._settings, self._rewards, self._pad_id = policy, settings, rewards, job.tokenizer.pad_id
        self._episodes = Episodes(job, settings, tools)
        # A run of the first release goes on to the samples that it would have had.
        self._as_released = job.resolved.mixture.rules == 1 and not (tools or settings.reuses_samples())
        self._warnings, self._completions = Warnings(settings.completion_limit()), Completions()
        self._generation: Generation = []  # the training data's
        self._step: list[Arrays] = []
        self.figures = Figures()  # of the step in hand

    def state_dict(self) -> dict[str, Any]:
        if not (self._settings.reuses_samples() and self._generation):
            return {}
        return {"generation": [[[one.state() for one in group] for group in batch] for batch in self._generation]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        saved = state["generation"]
        self._generation = [[list(map(Sample.from_state, group)) for group in batch] for batch in saved]

    def forward_impl(self, x: Any) -> Arrays:
        if self.micro_batch == 0:
            self._begin_step(x["data"]["place"] if self.training else Place([x["data"]], 0))
        return self._own(self._step[self.micro_batch])

    def added_size(self, output: Batch) -> int:
        """The data has counted each prompt once, and a sample is its prompt with its completion."""
        prompts = int(output["prompt_lengths"].sum())
        return int(output["lengths"].sum()) + prompts - prompts // self._settings.num_return_sequences

    def _begin_step(self, place: Place) -> None:
        generation = self._generation if place.turn else self._generate(place.generation)
        if self.training:
            self._generation = generation
        step = generation[place.position :][: self._settings.gradient_accumulation_steps]
        everyone = np.array([self._targets(one) for batch in generation for group in batch for one in group])
        # A sample with no advantage has no gradient, but for a KL or an expert model's balancing loss.
        all_count = self._settings.beta > 0 or "*/balance" in self.graph
        layout = self._layout(lambda one: bool(self._targets(one) and (one.advantage or all_count)))
        rows = [layout.rows(groups) for groups in step]
        pairs = zip(rows, layout.batches(rows), strict=True)
        self._step = [batch | self._columns(own, batch, everyone, fresh=not place.turn) for own, batch in pairs]
        self.figures = figures_of([group for groups in step for group in groups], bool(self._settings.tools))

    def _generate(self, batches: Sequence[Batch]) -> Generation:
        graph, settings = self.graph, self._settings
        shares = by_shard([_prompts(batch) for batch in batches], graph.data_shard)
        slots = [[one for share in parts for one in share] for parts in zip(*shares, strict=True)]
        rows, done = [one[1] for batch in slots for one in batch if one], graph.global_counters.steps["train"]
        groups = self._draw(graph["*/model"].module, slots)
        score_groups(self._rewards, rows, groups, done)

        remaining = iter(groups)
        generation = [[next(remaining) if one else [] for one in batch] for batch in slots]
        for name in self._policy.scored_ahead(self.training and settings.reuses_samples()):
            for batch in generation:
                self._take_logprobs(name, batch)
        for group, advantages in zip(groups, self._policy.advantages(groups).tolist(), strict=True):
            for one, advantage in zip(group, advantages, strict=True):
                one.advantage = advantage

        with failing_together("Writing completions.jsonl"):
            if jax.process_index() == 0 and self.training:
                self._warnings.check(groups, done + 1)
            if jax.process_index() == 0 and graph.out_dir and settings.log_completions:
                path = graph.out_dir / "completions.jsonl"
                self._completions.write(path, done + self.training, not self.training, rows, groups)
        return generation

    def _draw(self, model: GenerativeModule, slots: Sequence[Sequence[tuple[list[int], Json] | None]]) -> list[Group]:
        if not self._as_released:
            return self._episodes(model, [one for batch in slots for one in batch if one], self.key)
        prompts = enumerate([one[0] if one else None for one in batch] for batch in slots)
        return [group for at, batch in prompts for group in self._episodes.as_released(model, batch, self.key_of(at))]

    def _take_logprobs(self, name: str, groups: Sequence[Group]) -> None:
        graph, layout = self.graph, self._layout(lambda one: bool(self._targets(one)))
        rows, guided = layout.rows(groups), name == "reference" and "*/guide" in graph
        batch = graph.placement.batch(self._own(layout.batches([rows])[0]), whole=False)
        model = graph["*/guide" if guided else "*/model"].module
        logprobs = _logprobs(model, batch, self._settings.temperature, name == "reference" and not guided)
        whole = multihost_utils.process_allgather(logprobs, tiled=True) if jax.process_count() > 1 else logprobs
        for one, row in zip(rows, np.asarray(whole), strict=True):
            if one:
                one.logprobs[name] = row[predicting(one)].copy() if self._targets(one) else row[:0]

    def _targets(self, sample: Sample) -> int:
        return 0 if sample.truncated and self._settings.mask_truncated_completions else sum(sample.own)

    def _layout(self, is_computed: Callable[[Sample], bool]) -> Layout:
        size, shards = self._settings.num_return_sequences, self.graph.placement.batch_shards
        return Layout(size, self._episodes.longest, self._pad_id, shards, is_computed)

    def _columns(self, rows: Rows, batch: Arrays, everyone: np.ndarray, fresh: bool) -> Arrays:
        """All that the loss needs beside the tokens. `fresh` samples are those that the present weights drew."""
        real = [one for one in rows if one]
        values: dict[str, Any] = {
            "valid": [1] * len(real),
            "fresh": [fresh] * len(real),
            "advantages": [one.advantage for one in real],
            "rewards": [one.reward for one in real],
            "lengths": [sum(one.own) for one in real],
            "prompt_lengths": [len(one.prompt) for one in real],
            "target_counts": (counts := np.array([self._targets(one) for one in real])),
            "weights": self._policy.sample_weights(counts, everyone),
        }
        columns: Arrays = {name: np.zeros(len(rows), np.float32) for name in values}
        for name, column in columns.items():
            column[[one is not None for one in rows]] = values[name]
        for name in self._policy.scored_ahead(self.training and self._settings.reuses_samples()):
            columns[name] = np.zeros(batch["targets"].shape, np.float32)
            for row, one in enumerate(rows):
                if one and batch["segment_ids"][row, 0]:
                    columns[name][row, predicting(one)] = one.logprobs[name]
        return columns

    def _own(self, batch: Arrays) -> Arrays:
        share, shares = self.graph.data_shard
        return {name: np.split(array, shares)[share] for name, array in batch.items()}


def _prompts(batch: Batch) -> list[tuple[list[int], Json] | None]:
    """Each row's ids and columns, or None if it only pads the batch."""
    rows = zip(batch["input_ids"], batch["attention_mask"], batch["valid"], batch["rows"], strict=True)
    return [(ids[mask > 0].tolist(), row) if valid else None for ids, mask, valid, row in rows]


@functools.partial(jax.jit, static_argnames=("temperature", "bare"))
def _logprobs(model: GenerativeModule, batch: Batch, temperature: float, bare: bool) -> jax.Array:
    model.eval()
    return score(lora.without_adapter(model) if bare else model, batch, temperature).logprobs
