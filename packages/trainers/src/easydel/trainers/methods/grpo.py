"""`grpo` (Shao et al., 2024) with its variants, and `rloo` (Ahmadian et al., 2024), in TRL's mathematics."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from easydel.core.hypergraph import HyperGraph, MetricNode
from easydel.infra.base_module import GenerativeModule
from easydel.infra.elarge_model.methods.grpo import GRPOSettings, PolicySettings, RLOOSettings
from easydel.trainers.data import Split
from easydel.trainers.data.batching.generations import Generations
from easydel.trainers.data.kinds.base import IGNORED
from easydel.trainers.job import Job
from easydel.trainers.methods.base import Batch, Method, Term, Terms, over_rows
from easydel.trainers.methods.rl import advantages
from easydel.trainers.methods.rl.rewards import named_rewards, with_reward_model
from easydel.trainers.methods.rl.rollouts import Policy, Rollouts
from easydel.trainers.methods.rl.samples import Group
from easydel.trainers.methods.rl.tools import Tools
from easydel.trainers.methods.scoring import score

Settings = TypeVar("Settings", bound=PolicySettings)


class PolicyGradient(Method[Settings, GenerativeModule], Policy):
    """Makes a prompt's better samples likelier. `beta` weighs the KL to the reference."""

    guide = "reference_model"
    dropout = False

    def __init__(self, settings: Settings, kind: str | None = None) -> None:
        super().__init__(settings, kind)
        self.metrics = ("reward", "completion_length", "clip_ratio", *["kl"] * self.needs_guide)

    @property
    def needs_guide(self) -> bool:
        return self.settings.beta > 0

    def arranged(self, split: Split) -> Split:
        return Generations(split, self.settings.generation_size(), self.settings.num_iterations)

    def before_loading(self, job: Job[Self]) -> None:
        self._rewards = named_rewards(self.settings)
        self._tools = Tools(self.settings.tools, job.tokenizer) if self.settings.tools else None

    def add_host_nodes(self, graph: HyperGraph, job: Job[Self]) -> str:
        rewards = with_reward_model(self._rewards, job.resolved, self.settings)
        graph.add("rollouts", rollouts := Rollouts(job, self, self.settings, rewards, self._tools))
        graph.add("sample_figures", MetricNode(lambda n, x: rollouts.figures))
        return "rollouts"

    def terms(self, model: GenerativeModule, batch: Batch, guidance: jax.Array | None) -> Terms:
        logprobs, balance = score(model, batch, self.settings.temperature)
        values = self.losses(logprobs, batch, guidance) | {
            "reward": over_rows(batch["rewards"], batch["valid"] * ~jnp.isnan(batch["rewards"])),
            "completion_length": over_rows(batch["lengths"], batch["valid"]),
        }
        return Terms(values, balance)

    @abstractmethod
    def losses(self, logprobs: jax.Array, batch: Batch, reference: jax.Array | None) -> dict[str, Term]:
        """`objective`, `clip_ratio` and `kl`."""

    def _log_ratios(self, logprobs: jax.Array, batch: Batch) -> jax.Array:
        """If these very weights drew the samples, each ratio is 1 and only its gradient matters.

        `old` would not give that: another program computed it, and bfloat16's rounding passes `gspo`'s epsilon.
        """
        if not (self.settings.reuses_samples() and "old" in batch):
            return logprobs - _fixed(logprobs)
        return logprobs - jnp.where(batch["fresh"][:, None] > 0, _fixed(logprobs), batch["old"])

    def _clipped(self, ratios: jax.Array, gains: jax.Array, most: float | None = None) -> tuple[jax.Array, jax.Array]:
        """PPO's loss, and where its clipping stops the gradient."""
        low, high = 1 - self.settings.epsilon, 1 + self._epsilon_high
        stopped = jnp.where(gains > 0, ratios > high, (ratios < low) & (gains < 0))
        return -jnp.minimum(gains * ratios.clip(max=most), gains * ratios.clip(low, high)), stopped

    @property
    def _epsilon_high(self) -> float:
        return self.settings.epsilon if self.settings.epsilon_high is None else self.settings.epsilon_high


class GRPO(PolicyGradient[GRPOSettings]):
    def consult(self, guide: GenerativeModule, batch: Batch) -> jax.Array:
        return batch["reference"] if "reference" in batch else score(guide, batch, self.settings.temperature).logprobs

    def scored_ahead(self, reused: bool) -> list[str]:
        return ["old"] * reused + ["reference"] * (reused and self.needs_guide)

    def advantages(self, groups: Sequence[Group]) -> np.ndarray:
        return advantages.relative(_rewards(groups), self.settings.scale_rewards)

    def sample_weights(self, lengths: np.ndarray, generation: np.ndarray) -> np.ndarray:
        """One over a number of tokens. The step then takes the mean over samples."""
        divisors = {
            "grpo": lengths,
            "sapo": lengths,
            "bnpo": lengths.sum() / max(len(lengths), 1),
            "dr_grpo": self.settings.completion_limit(),
        }
        divisor = np.broadcast_to(divisors.get(self.settings.loss_type, generation.mean()), lengths.shape)
        return 1 / np.where(divisor, divisor, 1)

    def losses(self, logprobs: jax.Array, batch: Batch, reference: jax.Array | None) -> dict[str, Term]:
        settings, sampled, gains = self.settings, batch["targets"] != IGNORED, batch["advantages"][:, None]
        log_ratios, tokens = self._log_ratios(logprobs, batch), batch["target_counts"].sum()
        by_sample = settings.importance_sampling_level == "sequence"
        means = log_ratios.sum(-1, keepdims=True) / sampled.sum(-1, keepdims=True).clip(min=1)
        ratios = jnp.exp(means if by_sample else log_ratios)
        match settings.loss_type:
            case "cispo":
                losses = -gains * _fixed(ratios.clip(max=self._epsilon_high)) * logprobs
                clipped = (ratios > self._epsilon_high) & (gains > 0)
            case "sapo":
                sharpness = jnp.where(gains > 0, settings.sapo_temperature_pos, settings.sapo_temperature_neg)
                losses = -gains * jax.nn.sigmoid(sharpness * (ratios - 1)) * 4 / sharpness
                clipped = jnp.zeros(ratios.shape, bool)
            case _:
                losses, clipped = self._clipped(ratios, gains, settings.delta)
        values = {"clip_ratio": over_rows(clipped[:, 0], batch["valid"])}
        if not by_sample:
            values["clip_ratio"] = over_rows(clipped, sampled)[0], tokens
        if reference is not None:
            drift = reference - logprobs
            kl = (jnp.expm1(drift) - drift) * jnp.exp(log_ratios)
            losses, values["kl"] = losses + settings.beta * kl, (over_rows(kl, sampled)[0], tokens)
        summed = jnp.where(sampled, losses, 0).sum(-1)
        return values | {"objective": over_rows(summed * batch["weights"], batch["valid"])}


class RLOO(PolicyGradient[RLOOSettings]):
    """A whole sample is one action, and its KL is taken off its reward."""

    def scored_ahead(self, reused: bool) -> list[str]:
        return ["old"] * (reused or self.needs_guide) + ["reference"] * self.needs_guide

    def advantages(self, groups: Sequence[Group]) -> np.ndarray:
        rewards = _rewards(groups).clip(*self.settings.reward_clip_range or (-np.inf, np.inf))
        if self.needs_guide:
            kl = [[(one.logprobs["old"] - one.logprobs["reference"]).sum() for one in group] for group in groups]
            rewards -= self.settings.beta * np.array(kl)
        return advantages.leave_one_out(rewards, self.settings.normalize_advantages)

    def sample_weights(self, lengths: np.ndarray, generation: np.ndarray) -> np.ndarray:
        return np.ones(len(lengths))

    def losses(self, logprobs: jax.Array, batch: Batch, reference: Any) -> dict[str, Term]:
        losses, clipped = self._clipped(jnp.exp(self._log_ratios(logprobs, batch).sum(-1)), batch["advantages"])
        values = {"objective": over_rows(losses, batch["valid"]), "clip_ratio": over_rows(clipped, batch["valid"])}
        if self.needs_guide:
            kl = batch["old"] - batch["reference"] if "reference" in batch else jnp.zeros(())  # A plan has neither.
            values["kl"] = kl.sum(), batch["target_counts"].sum()
        return values


def _rewards(groups: Sequence[Group]) -> np.ndarray:
    return np.array([[one.reward for one in group] for group in groups])


_fixed = jax.lax.stop_gradient
