"""`reward`: a Bradley-Terry reward model, which scores the chosen side of a pair above the rejected one."""

import jax
import jax.numpy as jnp

from easydel.infra.elarge_model.methods.preferences import RewardModelSettings
from easydel.trainers.methods.base import Batch, Method, Terms, over_rows, wins
from easydel.trainers.methods.scoring import Classifier, flat_rows


class Reward(Method[RewardModelSettings, Classifier]):
    dropout = False
    metrics = ("accuracy", "margin")

    def terms(self, model: Classifier, batch: Batch, guidance: None) -> Terms:
        rows = flat_rows(batch)
        output = model(rows["input_ids"], attention_mask=rows["segment_ids"] > 0)
        if output.logits.shape[-1] != 1:
            raise ValueError("A reward model has one output: set model.extra_kwargs.num_labels to 1.")
        chosen, rejected = output.logits.astype(jnp.float32).reshape(-1, 2).T
        centring = (self.settings.center_rewards_coefficient or 0.0) * (chosen + rejected) ** 2
        values = {
            "objective": jax.nn.softplus(rejected - chosen) + centring,
            "accuracy": wins(chosen - rejected),
            "margin": chosen - rejected,
        }
        terms = {name: over_rows(value, batch["valid"]) for name, value in values.items()}
        return Terms(terms, getattr(output, "aux_loss", None))
