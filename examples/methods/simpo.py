"""SimPO (Meng et al., 2024), as a method that another package adds: docs/extending.md."""

import jax

from easydel.infra.base_module import GenerativeModule
from easydel.infra.elarge_model.schema import MethodSettings, Traits, key
from easydel.trainers.methods import Method, Terms
from easydel.trainers.methods.base import Batch, over_rows, wins
from easydel.trainers.methods.scoring import lengths, score


class SimPOSettings(MethodSettings):
    method_traits = Traits("simpo:SimPO", kind="pairs")

    beta: float = key("Scales the mean log-probability of a reply.", 2.0, gt=0)
    gamma: float = key("The margin by which the chosen reply should lead.", 0.5, ge=0)


class SimPO(Method[SimPOSettings, GenerativeModule]):
    dropout = False
    metrics = ("accuracy",)

    def terms(self, model: GenerativeModule, batch: Batch, guidance: None) -> Terms:
        logprobs, balance = score(model, batch)
        chosen, rejected = (self.settings.beta * logprobs.sum(-1) / lengths(batch)).T
        losses, valid = jax.nn.softplus(self.settings.gamma + rejected - chosen), batch["valid"]
        values = {"objective": over_rows(losses, valid), "accuracy": over_rows(wins(chosen - rejected), valid)}
        return Terms(values, balance)
