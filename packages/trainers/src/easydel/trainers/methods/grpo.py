"""`grpo`: group relative policy optimisation (Shao et al., 2024), with one update per round of samples."""

from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from easydel.core.hypergraph import HyperGraph, Node
from easydel.infra.base_module import GenerativeModule
from easydel.infra.elarge_model import build_model
from easydel.infra.elarge_model.methods.grpo import GRPOSettings
from easydel.trainers.data import Tokenizer, load_tokenizer
from easydel.trainers.data.kinds.base import IGNORED
from easydel.trainers.job import Job
from easydel.trainers.methods.base import Batch, Method, Terms, over_rows
from easydel.trainers.methods.reward_functions import Weighted, from_setting, model_reward, total_reward
from easydel.trainers.methods.scoring import score


class GRPO(Method[GRPOSettings, GenerativeModule]):
    """TRL's default objective: every sampled token counts alike, and `beta` weighs the KL to the reference."""

    guide = "reference_model"
    dropout = False
    metrics = ("reward", "completion_length")

    @property
    def needs_guide(self) -> bool:
        return self.settings.beta > 0

    def add_host_nodes(self, graph: HyperGraph, job: Job[Self]) -> str:
        if jax.process_count() > 1 and job.resolved.reward_model:
            raise ValueError("reward_model scores in one process: use the devices of one host, or reward_funcs alone.")
        functions = [from_setting(setting) for setting in self.settings.reward_funcs]
        if section := job.resolved.reward_model:
            tokenizer = load_tokenizer(section, job.resolved.loader)
            functions.append((model_reward(build_model(job.resolved, "reward_model"), tokenizer), 1.0))
        graph.add("rollouts", Rollouts(job.tokenizer, self.settings, functions))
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
            "reward": over_rows(batch["rewards"], batch["valid"]),
            "completion_length": over_rows(sampled.sum(-1), batch["valid"]),
        }
        return Terms(values, balance)


def advantages(scores: np.ndarray) -> np.ndarray:
    """Each of the [prompts, samples] rewards, in standard deviations from the mean of its prompt's samples."""
    return (scores - scores.mean(-1, keepdims=True)) / (scores.std(-1, ddof=1, keepdims=True) + 1e-4)


class Rollouts(Node):
    """Turns a batch of prompts into a batch of scored samples from the current weights."""

    def __init__(self, tokenizer: Tokenizer, settings: GRPOSettings, functions: Sequence[Weighted]) -> None:
        super().__init__()
        self.tokenizer, self.settings, self.functions = tokenizer, settings, functions

    def forward_impl(self, x: Any) -> dict[str, np.ndarray]:
        batch, group = x["data"], self.settings.num_return_sequences
        prompts, mask, valid = (
            np.repeat(batch[key], group, axis=0) for key in ("input_ids", "attention_mask", "valid")
        )
        completions, kept = self._sample(prompts, mask)
        kept &= valid[:, None] > 0

        real = np.flatnonzero(valid)
        rows = [batch["rows"][index // group] for index in real]
        columns = {key: [row.get(key) for row in rows] for key in sorted({key for row in rows for key in row})}
        stop_ids = self.tokenizer.stop_ids
        texts = [
            self.tokenizer.decode([t for t in completions[i, kept[i]].tolist() if t not in stop_ids]) for i in real
        ]
        scores = np.zeros(len(valid), np.float32)
        if rows:
            columns |= {"prompts": columns.pop("prompt"), "completions": texts}
            scores[real] = total_reward(self.functions, **columns)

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
            repetition_penalty=1.0,
            eos_token_id=list(tokenizer.stop_ids),
            pad_token_id=tokenizer.pad_id,
            seed=int(jax.random.bits(self.key)) >> 1,
        )
        new = np.asarray(ids)[share * rows : (share + 1) * rows, prompts.shape[1] :]
        completions = np.pad(new, ((0, 0), (0, width - new.shape[1])), constant_values=tokenizer.pad_id)
        stops = np.isin(completions, list(tokenizer.stop_ids))
        return completions, stops.cumsum(-1) - stops == 0
