"""`dpo`: direct preference optimisation (Rafailov et al., 2023), with its IPO and hinge variants."""

import jax

from easydel.infra.base_module import GenerativeModule
from easydel.infra.elarge_model.methods.preferences import DPOSettings
from easydel.trainers.methods.base import Batch, Method, Terms, over_rows, wins
from easydel.trainers.methods.scoring import lengths, score


class DPO(Method[DPOSettings, GenerativeModule]):
    guide = "reference_model"
    dropout = False
    metrics = ("accuracy", "margin")

    def consult(self, guide: GenerativeModule, batch: Batch) -> jax.Array:
        return score(guide, batch).logprobs

    def terms(self, model: GenerativeModule, batch: Batch, guidance: jax.Array) -> Terms:
        beta, smoothing = self.settings.beta, self.settings.label_smoothing
        logprobs, balance = score(model, batch)
        gains = (logprobs - guidance).sum(-1)
        margin = beta * (gains[:, 0] - gains[:, 1])
        match self.settings.loss_type:
            case "ipo":
                per_token = gains / lengths(batch)
                losses = (per_token[:, 0] - per_token[:, 1] - 1 / (2 * beta)) ** 2
            case "hinge":
                losses = jax.nn.relu(1 - margin)
            case _:
                losses = (1 - smoothing) * jax.nn.softplus(-margin) + smoothing * jax.nn.softplus(margin)
        values = {"objective": losses, "accuracy": wins(margin), "margin": margin}
        return Terms({name: over_rows(value, batch["valid"]) for name, value in values.items()}, balance)
