"""`dpo`: direct preference optimisation (Rafailov et al., 2023), with a weighted sum of its many losses."""

import jax
import jax.numpy as jnp

from easydel.infra.base_module import GenerativeModule
from easydel.infra.elarge_model.methods.preferences import DPOSettings
from easydel.trainers.data.kinds.base import IGNORED
from easydel.trainers.methods.base import Batch, Term, Terms, over_rows, wins
from easydel.trainers.methods.dpo_losses import pair_losses
from easydel.trainers.methods.pairs import PreferenceMethod, by_side, chosen_cross_entropy, difference
from easydel.trainers.methods.scoring import lengths, logprobs_of, score, shared_rows


class DPO(PreferenceMethod[DPOSettings, GenerativeModule]):
    guide = "reference_model"
    metrics = ("accuracy", "margin")

    @property
    def losses(self) -> dict[str, float]:
        """Each loss with its weight."""
        names = self.settings.loss_names()
        return dict(zip(names, self.settings.loss_weights or [1.0] * len(names), strict=True))

    @property
    def weights(self) -> dict[str, float]:
        """The `sft` loss is a term of its own, since it is a mean over tokens."""
        return {"objective": 1.0} | ({"cross_entropy": self.losses["sft"]} if "sft" in self.losses else {})

    def consult(self, guide: GenerativeModule, batch: Batch) -> jax.Array:
        return score(guide, batch).logprobs

    def terms(self, model: GenerativeModule, batch: Batch, guidance: jax.Array) -> Terms:
        features, weights = model.features(**shared_rows(model, batch)), None
        logprobs = logprobs_of(model, features, batch["targets"])
        if self.settings.use_weighting:
            # log p - log sum(p²), which WPO asks for, is the log-probability at temperature 1/2 less log p.
            aligned = logprobs_of(model, jax.lax.stop_gradient(features), batch["targets"], 0.5) - logprobs
            weights = jax.lax.stop_gradient(jnp.exp((aligned.sum(-1) / lengths(batch)).sum(-1)))
        return Terms(self.values(logprobs, guidance, batch, weights), features.aux_loss)

    def values(
        self, logprobs: jax.Array, reference: jax.Array, batch: Batch, weights: jax.Array | None = None
    ) -> dict[str, Term]:
        """From each target's log-probability under the model and its reference, and perhaps a weight for each pair."""
        settings, valid, sizes, shares = self.settings, batch["valid"], lengths(batch), jnp.ones(())
        if settings.ld_alpha is not None:
            beyond = (batch["targets"] != IGNORED).cumsum(-1) > sizes.min(-1)[:, None, None]
            shares = jnp.where(beyond, settings.ld_alpha, 1.0)
        gains, theirs = ((logprobs - reference) * shares).sum(-1), (reference * shares).sum(-1)
        losses = jnp.zeros(len(valid))
        for name, weight in self.losses.items():
            if name != "sft":
                losses += weight * pair_losses(name, settings, gains, theirs, sizes, valid)
        surprise, tokens = chosen_cross_entropy(logprobs, batch)
        if weights is not None:
            total, pairs = over_rows(weights, valid)
            losses, surprise = losses * weights, surprise * total / pairs.clip(min=1)
        margin = settings.beta * difference(gains)
        values = {"objective": losses, "accuracy": wins(margin), "margin": margin}
        return (
            {name: over_rows(value, valid) for name, value in values.items()}
            | by_side(valid, reward=settings.beta * gains, logprob=gains + theirs)
            | ({"cross_entropy": (surprise, tokens)} if "sft" in self.losses else {})
        )
