"""`reward`: a Bradley-Terry reward model, which scores the chosen side of a pair above the rejected one."""

import jax
import jax.numpy as jnp

from easydel.infra.elarge_model.methods.preferences import RewardModelSettings
from easydel.trainers.methods.base import Batch, Terms, over_rows, wins
from easydel.trainers.methods.pairs import PreferenceMethod
from easydel.trainers.methods.scoring import Classifier, shared_rows


class Reward(PreferenceMethod[RewardModelSettings, Classifier]):
    metrics = ("accuracy", "margin")
    side_metrics = ("chosen_reward", "rejected_reward")

    def terms(self, model: Classifier, batch: Batch, guidance: None) -> Terms:
        rows = shared_rows(model, batch)
        ids = rows.pop("input_ids")
        output = model(ids, **rows) if "source" in rows else model(ids, attention_mask=rows["segment_ids"] > 0)
        if output.logits.shape[-1] != 1:
            raise ValueError("A reward model has one output: set model.extra_kwargs.num_labels to 1.")
        chosen, rejected = output.logits.astype(jnp.float32).reshape(-1, 2).T
        centring = (self.settings.center_rewards_coefficient or 0.0) * (chosen + rejected) ** 2
        values = {
            "objective": jax.nn.softplus(rejected - chosen) + centring,
            "accuracy": wins(chosen - rejected),
            "margin": chosen - rejected,
            "chosen_reward": chosen,
            "rejected_reward": rejected,
        }
        terms = {name: over_rows(value, batch["valid"]) for name, value in values.items()}
        return Terms(terms, getattr(output, "aux_loss", None))
