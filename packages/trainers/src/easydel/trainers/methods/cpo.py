"""`cpo`: contrastive preference optimisation (Xu et al., 2024), SimPO and AlphaPO, which need no reference model."""

import jax
import jax.numpy as jnp

from easydel.infra.base_module import GenerativeModule
from easydel.infra.elarge_model.methods.preferences import CPOSettings
from easydel.trainers.methods.base import Batch, Term, Terms, over_rows, wins
from easydel.trainers.methods.pairs import PreferenceMethod, by_side, chosen_cross_entropy, difference, logistic
from easydel.trainers.methods.scoring import lengths, score


class CPO(PreferenceMethod[CPOSettings, GenerativeModule]):
    metrics = ("accuracy", "margin")

    @property
    def weights(self) -> dict[str, float]:
        settings = self.settings
        return {"objective": 1.0, "cross_entropy": 0.0 if settings.loss_type == "alphapo" else settings.cpo_alpha}

    def terms(self, model: GenerativeModule, batch: Batch, guidance: None) -> Terms:
        logprobs, balance = score(model, batch)
        return Terms(self.values(logprobs, batch), balance)

    def values(self, logprobs: jax.Array, batch: Batch) -> dict[str, Term]:
        """From each target's log-probability."""
        settings, beta, alpha = self.settings, self.settings.beta, self.settings.alpha
        replies = logprobs.sum(-1) / (1 if settings.loss_type in ("sigmoid", "hinge") else lengths(batch))
        rewards = beta * (-jnp.expm1(-alpha * replies) / alpha if alpha else replies)
        margin = difference(rewards)
        match settings.loss_type:
            case "sigmoid":
                losses = logistic(margin, settings.label_smoothing)
            case "hinge":
                losses = jax.nn.relu(1 - margin)
            case "ipo":
                losses = ((margin - 0.5) / beta) ** 2
            case _:
                losses = logistic(margin - settings.simpo_gamma, settings.label_smoothing)
        values = {"objective": losses, "accuracy": wins(margin), "margin": margin}
        return (
            {name: over_rows(value, batch["valid"]) for name, value in values.items()}
            | by_side(batch["valid"], reward=rewards, logprob=replies)
            | {"cross_entropy": chosen_cross_entropy(logprobs, batch)}
        )
