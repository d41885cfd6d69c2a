"""`grpo`: group relative policy optimisation (Shao et al., 2024), with one update per round of samples."""

import contextlib
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from easydel.core.hypergraph import HyperGraph, Node
from easydel.infra.base_module import GenerativeModule
from easydel.infra.elarge_model import build_model
from easydel.infra.elarge_model.methods.grpo import GRPOSettings
from easydel.infra.etils.notices import warn_once
from easydel.trainers.data import Tokenizer, load_tokenizer
from easydel.trainers.data.kinds.base import IGNORED
from easydel.trainers.job import Job
from easydel.trainers.methods.base import Batch, Method, Terms, over_rows
from easydel.trainers.methods.reward_functions import Reward, from_setting, model_reward, total_reward
from easydel.trainers.methods.scoring import score


class GRPO(Method[GRPOSettings, GenerativeModule]):
    """TRL's default objective: every sampled token counts alike, and `beta` weighs the KL to the reference."""

    guide = "reference_model"
    dropout = False
    metrics = ("reward", "completion_length")

    @property
    def needs_guide(self) -> bool:
        return self.settings.beta > 0

    def before_loading(self, job: Job[Self]) -> None:
        if jax.process_count() > 1 and job.resolved.reward_model:
            raise ValueError("reward_model scores in one process: use the devices of one host, or reward_funcs alone.")
        self._rewards = [from_setting(setting, self.settings.reward_format) for setting in self.settings.reward_funcs]

    def add_host_nodes(self, graph: HyperGraph, job: Job[Self]) -> str:
        rewards = list(self._rewards)
        if section := job.resolved.reward_model:
            tokenizer = load_tokenizer(section, job.resolved.loader, job.resolved.mixture.rules)
            rewards.append(Reward(model_reward(build_model(job.resolved, "reward_model"), tokenizer)))
        graph.add("rollouts", Rollouts(job.tokenizer, self.settings, rewards))
        return "rollouts"

    def consult(self, guide: GenerativeModule, batch: Batch) -> jax.Array:
        return score(guide, batch, self.settings.temperature).logprobs

    def terms(self, model: GenerativeModule, batch: Batch, guidance: jax.Array | None) -> Terms:
        logprobs, balance = score(model, batch, self.settings.temperature)
        losses = -batch["advantages"][:, None]
        if guidance is not None:
            drift = guidance - logprobs
            losses = losses + self.settings.beta * (jnp.expm1(drift) - drift)
        # The samples come from these very weights: the probability ratio is 1, and only its gradient matters.
        losses = losses * jnp.exp(logprobs - jax.lax.stop_gradient(logprobs))
        sampled = batch["targets"] != IGNORED
        values = {
            "objective": over_rows(losses, sampled),
            "reward": over_rows(batch["rewards"], batch["valid"] * ~jnp.isnan(batch["rewards"])),
            "completion_length": over_rows(sampled.sum(-1), batch["valid"]),
        }
        return Terms(values, balance)


def advantages(scores: np.ndarray) -> np.ndarray:
    """Each of the [prompts, samples] rewards, in standard deviations from the mean of its prompt's samples.

    A sample with no score, NaN, is left out of both and has no advantage.
    """
    count = (~np.isnan(scores)).sum(-1, keepdims=True).astype(scores.dtype)
    offsets = np.nan_to_num(scores - np.nansum(scores, -1, keepdims=True) / np.maximum(count, 1))
    return offsets / (np.sqrt(np.square(offsets).sum(-1, keepdims=True) / np.maximum(count - 1, 1)) + 1e-4)


class Rollouts(Node):
    """Turns a batch of prompts into a batch of scored samples from the current weights."""

    def __init__(self, tokenizer: Tokenizer, settings: GRPOSettings, rewards: Sequence[Reward]) -> None:
        super().__init__()
        self.tokenizer, self.settings, self.rewards = tokenizer, settings, rewards

    def forward_impl(self, x: Any) -> dict[str, np.ndarray]:
        batch, group = x["data"], self.settings.num_return_sequences
        prompts, mask, valid = (
            np.repeat(batch[key], group, axis=0) for key in ("input_ids", "attention_mask", "valid")
        )
        completions, kept = self._sample(prompts, mask)
        kept &= valid[:, None] > 0

        real = np.flatnonzero(valid)
        rows, scores = [batch["rows"][index // group] for index in real], np.zeros(len(valid), np.float32)
        with _failing_together():
            if rows:
                scores[real] = self._score(rows, [completions[index, kept[index]].tolist() for index in real])

        targets = np.full((len(valid), prompts.shape[1] + completions.shape[1]), IGNORED, np.int32)
        targets[:, prompts.shape[1] - 1 : -1] = np.where(kept, completions, IGNORED)
        return {
            "input_ids": np.concatenate([prompts, completions], axis=1, dtype=np.int32),
            "segment_ids": np.concatenate([mask, kept], axis=1, dtype=np.int32),
            "targets": targets,
            "advantages": advantages(scores.reshape(-1, group)).ravel(),
            "rewards": scores,
            "valid": valid,
        }

    def added_size(self, output: Batch) -> int:
        """The data has counted each prompt once, and the step trains on it with every completion."""
        tokens, sampled = int(output["segment_ids"][output["valid"] > 0].sum()), (output["targets"] != IGNORED).sum()
        return tokens - int(tokens - sampled) // self.settings.num_return_sequences

    def _score(self, rows: list[Batch], ids: list[list[int]]) -> np.ndarray:
        columns = {key: [row.get(key) for row in rows] for key in sorted({key for row in rows for key in row})}
        texts = [self.tokenizer.decode([token for token in one if token not in self.tokenizer.stop_ids]) for one in ids]
        given: dict[str, Any] = {"prompts": columns.pop("prompt"), "completions": texts}
        state = SimpleNamespace(global_step=self.graph.global_counters.steps["train"])
        if np.isnan(scores := total_reward(self.rewards, state, **{"completion_ids": ids, **columns, **given})).any():
            warn_once("No reward function scored some samples. They get no advantage, and are left out of `reward`.")
        return scores

    def _sample(self, prompts: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Completions of one fixed width, and which of their tokens come no later than the first stop id."""
        settings, tokenizer = self.settings, self.tokenizer
        width = settings.max_completion_length or settings.max_length - (
            settings.max_prompt_length or settings.max_length // 2
        )
        (share, shares), rows = self.graph.data_shard, len(prompts)
        if shares > 1:  # The processes sample the whole batch together, and each scores its own rows.
            held, *parts = multihost_utils.process_allgather((np.int32(share), prompts, mask))
            prompts, mask = (np.concatenate(part[np.unique(held, return_index=True)[1]]) for part in parts)
        ids = self.graph["*/model"].module.generate(
            prompts,
            attention_mask=mask,
            max_new_tokens=width,
            do_sample=True,
            temperature=settings.temperature,
            top_k=settings.top_k or 0,
            top_p=settings.top_p or 1.0,
            use_model_defaults=False,
            eos_token_id=list(tokenizer.stop_ids),
            pad_token_id=tokenizer.pad_id,
            seed=int(jax.random.bits(self.key)) >> 1,
        )
        new = np.asarray(ids)[share * rows : (share + 1) * rows, prompts.shape[1] :]
        completions = np.pad(new, ((0, 0), (0, width - new.shape[1])), constant_values=tokenizer.pad_id)
        stops = np.isin(completions, list(tokenizer.stop_ids))
        return completions, stops.cumsum(-1) - stops == 0


@contextlib.contextmanager
def _failing_together() -> Iterator[None]:
    """If one process fails in here all do, since a checkpoint of the finished steps takes them all."""
    failed = True
    try:
        yield
        failed = False
    finally:
        if jax.process_count() > 1 and multihost_utils.process_allgather(np.int32(failed)).any() and not failed:
            raise ValueError("A reward function has failed in another process.")
