"""The methods that learn from which completions are preferred."""

from collections.abc import Collection
from functools import partial
from typing import Literal

from easydel.infra.factory import TaskType

from ..schema import Findings, MethodSettings, Settings, Traits, key
from ..schema.obstacles import check_rows_to_compare
from ..schema.settings import PROMPT_LIMITS, beta_key
from .distillation import TEACHERS_SHARE

# These are functions of the difference of a pair's scores alone, so any f-divergence can give those.
_OF_A_DIFFERENCE = ("sigmoid", "ipo", "hinge", "sigmoid_norm", "exo_pair", "robust", "udpo", "discopop", "sft")
_OF_EACH_SIDE = ("nca_pair", "bco_pair", "sppo_hard", "apo_zero", "apo_down")
_SORTING = ("aot", "aot_unpaired")
DPO_LOSSES = {name: name for name in (*_OF_A_DIFFERENCE, *_OF_EACH_SIDE, *_SORTING)} | {"aot_pair": "aot_unpaired"}
CPO_LOSSES = ("sigmoid", "ipo", "hinge", "simpo", "alphapo")
_REWARDS = ("chosen_reward", "rejected_reward")
_SIDES = (*_REWARDS, "chosen_logprob", "rejected_logprob")

_smoothing_key = partial(key, "The share of pairs taken as flipped.", 0.0, ge=0, lt=0.5)


def _check_smoothing(smoothing: float, losses: Collection[str], smoothed: tuple[str, ...], found: Findings) -> None:
    if smoothing and not set(losses) & set(smoothed):
        why = f"applies to the sigmoid loss and to {', '.join(smoothed[1:])}, not to {', '.join(losses)}"
        found.error("trainer.label_smoothing", why)


def _check_beta(trainer: "DPOSettings | CPOSettings | KTOSettings", found: Findings) -> None:
    if trainer.beta == 0:
        found.error("trainer.beta", f"must be above 0 for {trainer.trainer_type}")


def _note_if_idle(trainer: MethodSettings, name: str, used: bool, found: Findings) -> None:
    if not used and name in trainer.model_fields_set:
        found.no_effect.append(("trainer", name))


class DPOSettings(MethodSettings):
    method_traits = Traits(
        "easydel.trainers.methods.dpo:DPO",
        "pairs",
        uses=("reference_model", *PROMPT_LIMITS),
        figures=("accuracy", "margin", *_SIDES),
        usual_rate=1e-6,
        packs=True,
    )

    beta: float = beta_key(usual=0.1)
    loss_type: str | list[str] = key("The loss on a pair, or several to sum.", "sigmoid", choices=DPO_LOSSES)
    loss_weights: list[float] | None = key("A weight for each of `loss_type`. Unset: 1 each.", ge=0)
    label_smoothing: float = _smoothing_key()
    discopop_tau: float = key("The temperature of `discopop`'s blend.", usual=0.05, gt=0)
    ld_alpha: float | None = key("The weight of the tokens by which a reply is the longer. Unset: 1.", ge=0, le=1)
    use_weighting: bool | None = key("Weigh each pair by how likely the model is to write it (WPO).")
    f_divergence_type: Literal["reverse_kl", "forward_kl", "js_divergence", "alpha_divergence"] | None = key(
        "What holds the model near its reference. Unset: reverse_kl."
    )
    f_alpha_divergence_coef: float = key("The alpha of `alpha_divergence`.", usual=0.5)

    def own_figures(self) -> tuple[str, ...] | None:
        figures, has_parts = super().own_figures(), "sft" in self.loss_names()
        return (*figures, "objective", "cross_entropy") if figures and has_parts else figures

    def loss_names(self) -> list[str]:
        return [self.loss_type] if isinstance(self.loss_type, str) else self.loss_type

    def check_rules(self, settings: Settings, found: Findings) -> None:
        _check_beta(self, found)
        if found.sound("trainer.loss_type"):
            self._check_losses(self.loss_names(), found)
        _note_if_idle(self, "f_alpha_divergence_coef", self.f_divergence_type == "alpha_divergence", found)

    def _check_losses(self, names: list[str], found: Findings) -> None:
        if not names or len(set(names)) < len(names):
            found.error("trainer.loss_type", "must name at least one loss, and none twice")
        elif self.loss_weights is not None and len(self.loss_weights) != len(names):
            found.error("trainer.loss_weights", f"needs a weight for each of {', '.join(names)}")
        elif not any(self.loss_weights or [1]):
            found.error("trainer.loss_weights", "are all 0, so nothing would be learned")
        _check_smoothing(self.label_smoothing, names, ("sigmoid", "robust", "exo_pair", "udpo", *_SORTING), found)
        if "exo_pair" in names and not self.label_smoothing and found.sound("trainer.label_smoothing"):
            found.error("trainer.label_smoothing", "must be above 0 for exo_pair; 0.001 is usual")
        others = [name for name in names if name not in _OF_A_DIFFERENCE]
        if others and self.f_divergence_type not in (None, "reverse_kl"):
            found.error("trainer.f_divergence_type", f"must be reverse_kl for {others[0]}")
        if self.use_weighting and set(names) & set(_SORTING):
            found.error("trainer.use_weighting", "weighs pairs, which aot and aot_unpaired take apart")
        _note_if_idle(self, "discopop_tau", "discopop" in names, found)


class CPOSettings(MethodSettings):
    method_traits = Traits(
        "easydel.trainers.methods.cpo:CPO",
        "pairs",
        uses=PROMPT_LIMITS,
        figures=("objective", "cross_entropy", "accuracy", "margin", *_SIDES),
        usual_rate=1e-6,
        packs=True,
    )

    beta: float = beta_key(usual=0.1)
    loss_type: str = key("The loss on a pair.", "sigmoid", choices=CPO_LOSSES)
    label_smoothing: float = _smoothing_key()
    cpo_alpha: float = key("The weight of the chosen reply's cross-entropy.", usual=1.0, ge=0)
    simpo_gamma: float = key("The margin that `simpo` and `alphapo` ask for.", usual=0.5, ge=0)
    alpha: float = key("Bends the rewards, as in AlphaPO; 0 is off.", 0.0)

    def check_rules(self, settings: Settings, found: Findings) -> None:
        _check_beta(self, found)
        if not found.sound("trainer.loss_type"):
            return
        _check_smoothing(self.label_smoothing, [self.loss_type], ("sigmoid", "simpo", "alphapo"), found)
        if self.loss_type == "alphapo" and "cpo_alpha" in self.model_fields_set and self.cpo_alpha:
            found.error("trainer.cpo_alpha", "is 0 for alphapo; to add the cross-entropy, use simpo with alpha")
        if self.alpha > 0 and self.loss_type in ("sigmoid", "hinge"):
            why = f"{self.loss_type} takes a whole reply's probability, whose power overflows unless replies are short"
            found.caution("trainer.alpha", f"{why}; set it to 0, or use alphapo")
        elif self.alpha == TEACHERS_SHARE and self.loss_type != "alphapo":
            why = f"{self.alpha} is distillation's default, as in a config.json that another method's run wrote"
            found.caution(
                "trainer.alpha", f"{why}, and here gives AlphaPO's rewards; for {self.loss_type}'s own, set 0"
            )
        _note_if_idle(self, "simpo_gamma", self.loss_type in ("simpo", "alphapo"), found)


class ORPOSettings(MethodSettings):
    method_traits = Traits(
        "easydel.trainers.methods.orpo:ORPO",
        "pairs",
        uses=PROMPT_LIMITS,
        figures=("cross_entropy", "odds_ratio", "accuracy", *_SIDES),
        usual_rate=1e-6,
        packs=True,
    )

    beta: float = beta_key(usual=0.1)


class KTOSettings(MethodSettings):
    method_traits = Traits(
        "easydel.trainers.methods.kto:KTO",
        "unpaired",
        uses=("reference_model", *PROMPT_LIMITS),
        figures=("accuracy", "kl", *_SIDES),
        usual_rate=1e-6,
        packs=True,
    )

    beta: float = beta_key(usual=0.1)
    desirable_weight: float = key("The weight of good completions.", 1.0, ge=0)
    undesirable_weight: float = key("The weight of bad completions.", 1.0, ge=0)

    def check_rules(self, settings: Settings, found: Findings) -> None:
        _check_beta(self, found)
        check_rows_to_compare(settings, "kto takes its baseline from the other rows of a micro-batch", found)


class RewardModelSettings(MethodSettings):
    method_traits = Traits(
        "easydel.trainers.methods.reward_modeling:Reward",
        "pairs",
        (TaskType.SEQUENCE_CLASSIFICATION,),
        scores=True,
        figures=("accuracy", "margin", *_REWARDS),
        packs=True,
    )

    center_rewards_coefficient: float | None = key("Pulls rewards to mean 0.", ge=0)
