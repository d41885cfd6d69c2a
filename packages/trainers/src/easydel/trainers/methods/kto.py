"""`kto`: Kahneman-Tversky optimisation (Ethayarajh et al., 2024) on replies that are each good or bad."""

import jax
import jax.numpy as jnp

from easydel.infra.base_module import GenerativeModule
from easydel.infra.elarge_model.methods.preferences import KTOSettings
from easydel.trainers.methods.base import Batch, Method, Terms, over_rows, wins
from easydel.trainers.methods.scoring import score


class KTO(Method[KTOSettings, GenerativeModule]):
    """Side 0 of a row is its own reply; side 1 joins its prompt to another row's, to estimate the KL baseline."""

    guide = "reference_model"
    dropout = False
    metrics = ("accuracy", "kl")

    def consult(self, guide: GenerativeModule, batch: Batch) -> jax.Array:
        return score(guide, batch).logprobs

    def terms(self, model: GenerativeModule, batch: Batch, guidance: jax.Array) -> Terms:
        # Two passes, so that the baseline's has no backward pass and keeps no activations.
        own, mismatched = (
            score(model, {key: batch[key][:, side] for key in ("input_ids", "segment_ids", "targets")})
            for side in (0, 1)
        )
        valid, good = batch["valid"], batch["label"] > 0
        drift, rows = over_rows((jax.lax.stop_gradient(mismatched.logprobs) - guidance[:, 1]).sum(-1), valid)
        baseline = jax.nn.relu(drift / rows.clip(min=1))
        gain = (own.logprobs - guidance[:, 0]).sum(-1)
        sign = jnp.where(good, 1, -1)
        weight = jnp.where(good, self.settings.desirable_weight, self.settings.undesirable_weight)
        losses = weight * jax.nn.sigmoid(self.settings.beta * sign * (baseline - gain))
        values = {
            "objective": over_rows(losses, valid),
            "accuracy": over_rows(wins(sign * gain), valid),
            "kl": (baseline * rows, rows),
        }
        return Terms(values, own.balance)
