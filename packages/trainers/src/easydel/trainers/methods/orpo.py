"""`orpo`: odds-ratio preference optimisation (Hong et al., 2024), which needs no reference model."""

import jax
import jax.numpy as jnp

from easydel.infra.base_module import GenerativeModule
from easydel.infra.elarge_model.methods.preferences import ORPOSettings
from easydel.trainers.data.kinds.base import IGNORED
from easydel.trainers.methods.base import Batch, Terms, over_rows, wins
from easydel.trainers.methods.pairs import PreferenceMethod, by_side, difference
from easydel.trainers.methods.scoring import lengths, score


class ORPO(PreferenceMethod[ORPOSettings, GenerativeModule]):
    metrics = ("accuracy",)

    @property
    def weights(self) -> dict[str, float]:
        return {"cross_entropy": 1.0, "odds_ratio": self.settings.beta}

    def terms(self, model: GenerativeModule, batch: Batch, guidance: None) -> Terms:
        # As in TRL, the cross-entropy term covers the chosen side's prompt as well as its reply.
        has_next = jnp.pad(batch["segment_ids"][:, 0, 1:] > 0, ((0, 0), (0, 1)))
        following = jnp.where(has_next, jnp.roll(batch["input_ids"][:, 0], -1, axis=-1), IGNORED)
        targets = jnp.stack([following, batch["targets"][:, 1]], axis=1)
        logprobs, balance = score(model, {**batch, "targets": targets})
        mean = jnp.where(batch["targets"] != IGNORED, logprobs, 0).sum(-1) / lengths(batch)
        # A certain reply, or a padding row, has infinite odds.
        mean = jnp.minimum(mean, -1e-7)
        margin = difference(mean - jnp.log(-jnp.expm1(mean)))
        values = {
            "cross_entropy": (-logprobs[:, 0].sum(), has_next.sum()),
            "odds_ratio": over_rows(jax.nn.softplus(-margin), batch["valid"]),
            "accuracy": over_rows(wins(margin), batch["valid"]),
        }
        return Terms(values | by_side(batch["valid"], reward=self.settings.beta * mean, logprob=mean), balance)
