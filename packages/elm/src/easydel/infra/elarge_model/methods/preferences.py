"""The methods that learn from which completions are preferred."""

from typing import Literal

from easydel.infra.factory import TaskType

from ..schema import Findings, MethodSettings, Settings, Traits, key
from ..schema.obstacles import check_rows_to_compare
from ..schema.settings import PROMPT_LIMITS, beta_key


class DPOSettings(MethodSettings):
    method_traits = Traits(
        "easydel.trainers.methods.dpo:DPO",
        "pairs",
        uses=("reference_model", *PROMPT_LIMITS),
        figures=("accuracy", "margin"),
        usual_rate=1e-6,
    )

    beta: float = beta_key(usual=0.1)
    loss_type: Literal["sigmoid", "ipo", "hinge"] = key("The loss on a pair.", "sigmoid")
    label_smoothing: float = key("The share of pairs taken as flipped.", 0.0, ge=0, lt=0.5)

    def check_rules(self, settings: Settings, found: Findings) -> None:
        if self.label_smoothing and self.loss_type != "sigmoid":
            found.error("trainer.label_smoothing", f"applies to the sigmoid loss, not to {self.loss_type}")
        if self.beta == 0:
            found.error("trainer.beta", "must be above 0 for dpo")


class ORPOSettings(MethodSettings):
    method_traits = Traits(
        "easydel.trainers.methods.orpo:ORPO",
        "pairs",
        uses=PROMPT_LIMITS,
        figures=("cross_entropy", "odds_ratio", "accuracy"),
        usual_rate=1e-6,
    )

    beta: float = beta_key(usual=0.1)


class KTOSettings(MethodSettings):
    method_traits = Traits(
        "easydel.trainers.methods.kto:KTO",
        "unpaired",
        uses=("reference_model", *PROMPT_LIMITS),
        figures=("accuracy", "kl"),
        usual_rate=1e-6,
    )

    beta: float = beta_key(usual=0.1)
    desirable_weight: float = key("The weight of good completions.", 1.0, ge=0)
    undesirable_weight: float = key("The weight of bad completions.", 1.0, ge=0)

    def check_rules(self, settings: Settings, found: Findings) -> None:
        if self.beta == 0:
            found.error("trainer.beta", "must be above 0 for kto")
        check_rows_to_compare(settings, "kto takes its baseline from the other rows of a micro-batch", found)


class RewardModelSettings(MethodSettings):
    method_traits = Traits(
        "easydel.trainers.methods.reward_modeling:Reward",
        "pairs",
        (TaskType.SEQUENCE_CLASSIFICATION,),
        scores=True,
        figures=("accuracy", "margin"),
    )

    center_rewards_coefficient: float | None = key("Pulls rewards to mean 0.", ge=0)
