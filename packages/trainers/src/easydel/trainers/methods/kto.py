"""`kto`: Kahneman-Tversky optimisation (Ethayarajh et al., 2024) on replies that are each good or bad."""

import jax
import jax.numpy as jnp

from easydel.infra.base_module import GenerativeModule
from easydel.infra.elarge_model.methods.preferences import KTOSettings
from easydel.trainers.methods.base import Batch, Terms, over_rows, wins
from easydel.trainers.methods.pairs import PreferenceMethod
from easydel.trainers.methods.scoring import Scores, score


class KTO(PreferenceMethod[KTOSettings, GenerativeModule]):
    """Side 0 of a row is its own reply; side 1 joins its prompt to another row's, to estimate the KL baseline."""

    guide = "reference_model"
    metrics = ("accuracy", "kl")

    def consult(self, guide: GenerativeModule, batch: Batch) -> jax.Array:
        if "source" in batch:  # Each side is packed by itself.
            return jnp.stack([side.logprobs for side in _apart(guide, batch)], 1)
        return score(guide, batch).logprobs

    def terms(self, model: GenerativeModule, batch: Batch, guidance: jax.Array) -> Terms:
        # Two passes, so that the baseline's has no backward pass and keeps no activations.
        own, mismatched = _apart(model, batch)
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
        for side, among in (("chosen", valid * good), ("rejected", valid * ~good)):
            values[f"{side}_reward"] = over_rows(self.settings.beta * gain, among)
            values[f"{side}_logprob"] = over_rows(own.logprobs.sum(-1), among)
        return Terms(values, own.balance)


def _apart(model: GenerativeModule, batch: Batch) -> list[Scores]:
    keys = [key for key in ("input_ids", "segment_ids", "targets", "distinct", "source") if key in batch]
    return [score(model, {key: batch[key][:, side] for key in keys}) for side in (0, 1)]
