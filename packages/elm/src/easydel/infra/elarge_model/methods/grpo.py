"""`grpo`, `gspo` and `rloo`: rewards on the model's own samples."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from pydantic import field_validator, model_validator

from easydel.infra.etils.choices import fold

from ..functions import IMPORT_PATH, PLACEHOLDER
from ..problems import did_you_mean, regex_fault, shown
from ..schema import Findings, RewardSettings, Settings, Traits, key
from ..schema.keys import declared
from ..schema.settings import PROMPT_LIMITS, beta_key, temperature_key
from .sampling import SamplingSettings

Loss = Literal["dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo"]
Level = Literal["token", "sequence"]

_loss_key = partial(key, "The loss on a sample.")
_epsilon_key = partial(key, "A ratio is clipped this far below 1.", ge=0, aliases=("epsilon_low",))
_EPSILON_HIGH = "And this far above; under `cispo`, the largest ratio."
_level_key = partial(key, "Whether a ratio is a token's, or the geometric mean of a sample's.")
_SAPO_KEYS = ("sapo_temperature_pos", "sapo_temperature_neg")
_TRAITS = Traits(
    "easydel.trainers.methods.grpo:GRPO",
    "prompts",
    uses=("reference_model", "reward_model", *PROMPT_LIMITS),
    figures=("reward", "completion_length"),
    usual_rate=1e-6,
)


class PolicySettings(SamplingSettings):
    """What the methods that learn from rewards have in common."""

    beta: float = beta_key(usual=0.0)
    temperature: float = temperature_key(usual=1.0)
    num_return_sequences: int = key("Samples per prompt.", 4, ge=2, aliases=("group_size", "num_generations"))
    top_k: int | None = key("Sample among this many tokens; 0 is all.", ge=0)
    top_p: float | None = key("Sample within this probability mass.", gt=0, le=1)
    reward_funcs: list[Callable[..., Any] | str | RewardSettings] = key(
        "Rewards, summed. As text: `exact_match`, or `package.module:function`, which only `train` imports.", []
    )
    reward_weights: list[float] | None = key("One for each of `reward_funcs`, then one for a `reward_model`.")
    reward_format: Literal["text", "messages"] = key(
        "How reward functions are given chats. TRL's get messages.", "text"
    )
    epsilon: float = _epsilon_key(usual=0.2)
    epsilon_high: float | None = key(f"{_EPSILON_HIGH} Unset: `epsilon`.", ge=0)
    num_iterations: int = key("Passes over each generation of samples.", usual=1, ge=1, le=2**14)
    steps_per_generation: int | None = key("Micro-batches that are sampled together. Unset: a step's.", ge=1, le=2**14)
    mask_truncated_completions: bool = key("Learn nothing from a sample that hits the length limit.", usual=False)
    tools: list[Callable[..., Any] | str] = key("Functions that the model may call, as `package.module:function`.", [])
    max_tool_calling_iterations: int = key("The most turns of a sample whose calls are answered.", usual=8, ge=0)
    log_completions: bool = key("Write samples and their rewards to `completions.jsonl`.", usual=True)

    def generation_size(self) -> int:
        """In micro-batches."""
        return self.steps_per_generation or self.gradient_accumulation_steps

    def reuses_samples(self) -> bool:
        """Whether some update learns from samples that earlier weights drew."""
        return self.generation_size() * self.num_iterations > self.gradient_accumulation_steps

    @field_validator("reward_funcs")
    @classmethod
    def _in_any_letter_case(cls, rewards: list[Any]) -> list[Any]:
        return ["exact_match" if isinstance(one, str) and fold(one) == "exact_match" else one for one in rewards]

    def check_rules(self, settings: Settings, found: Findings) -> None:
        if not self.reward_funcs and not settings.reward_model and found.sound("trainer.reward_funcs", "reward_model"):
            cure = "set trainer.reward_funcs or reward_model"
            found.error("trainer.trainer_type", f"{self.trainer_type} needs a reward: {cure}")
        if self.generation_size() % (steps := self.gradient_accumulation_steps):
            why = f"counts micro-batches, so it must be a multiple of trainer.gradient_accumulation_steps, {steps}"
            found.error("trainer.steps_per_generation", why)
        self._check_rewards(settings, found)
        for index, tool in enumerate(self.tools):
            if isinstance(tool, str) and not (IMPORT_PATH.fullmatch(tool) or PLACEHOLDER.fullmatch(tool)):
                message = f"{shown(tool)} doesn't name a function, as in package.module:function"
                found.error(("trainer", "tools", index), message)
        super().check_rules(settings, found)

    def _check_rewards(self, settings: Settings, found: Findings) -> None:
        count = len(self.reward_funcs) + bool(settings.reward_model)
        if self.reward_weights is not None and len(self.reward_weights) != count:
            which = "one for each of trainer.reward_funcs" + ", then one for reward_model" * bool(settings.reward_model)
            found.error("trainer.reward_weights", f"has {len(self.reward_weights)} weights and needs {count}: {which}")
        for index, reward in enumerate(self.reward_funcs):
            if isinstance(reward, str) and not _is_name(reward):
                message = f"{shown(reward)} is neither exact_match nor a function, as in package.module:function"
                found.error(("trainer", "reward_funcs", index), message + did_you_mean(reward, ["exact_match"]))
            if isinstance(reward, str) and PLACEHOLDER.fullmatch(reward):
                found.notes.append(f"the reward {reward} was passed from Python, and to train it must be again")
            if not isinstance(reward, RewardSettings):
                continue
            path = ("trainer", "reward_funcs", index, "pattern")
            if reward.type == "regex" and not reward.pattern:
                found.error(path, "is required for a regex reward")
            if fault := regex_fault(reward.pattern or ""):
                found.error(path, f"is not a regular expression: {fault}")


class GRPOSettings(PolicySettings):
    method_traits = _TRAITS

    loss_type: Loss = _loss_key(usual="dapo")
    importance_sampling_level: Level = _level_key(usual="token")
    scale_rewards: Literal["group", "batch", "none"] = key("Whose deviation divides an advantage.", usual="group")
    delta: float | None = key("The largest ratio that a penalised token counts with.", gt=1)
    sapo_temperature_pos: float = key("How sharp `sapo`'s gate is for a positive advantage.", usual=1.0, gt=0)
    sapo_temperature_neg: float = key("And for a negative one.", usual=1.05, gt=0)

    @model_validator(mode="before")
    @classmethod
    def _other_spellings(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        data = dict(data)
        if data.get("loss_type") == "sigmoid":  # The first release wrote DPO's default into every run's config.
            del data["loss_type"]
        if isinstance(scale := data.get("scale_rewards"), bool):
            data["scale_rewards"] = "group" if scale else "none"
        return data

    def check_rules(self, settings: Settings, found: Findings) -> None:
        super().check_rules(settings, found)
        if self.loss_type == "cispo" and (self.epsilon_high or self.epsilon) < 1:
            found.caution("trainer.epsilon_high", "is below 1, and cispo caps every ratio at it; 5 is usual")
        idle = ("epsilon", "epsilon_high") if self.loss_type == "sapo" else _SAPO_KEYS
        for name in (name for name in idle if getattr(self, name) != declared(type(self))[name].key.usual):
            found.caution(f"trainer.{name}", f"has no effect on the {self.loss_type} loss")
        if self.delta is not None and self.loss_type in ("cispo", "sapo"):
            found.error("trainer.delta", f"applies to the clipped losses, not to {self.loss_type}")


class GSPOSettings(GRPOSettings):
    loss_type: Loss = _loss_key(usual="grpo")
    importance_sampling_level: Level = _level_key(usual="sequence")
    epsilon: float = _epsilon_key(usual=3e-4)
    epsilon_high: float | None = key(_EPSILON_HIGH, usual=4e-4, ge=0)


class RLOOSettings(PolicySettings):
    method_traits = _TRAITS._replace(method="easydel.trainers.methods.grpo:RLOO")

    beta: float = beta_key(usual=0.05)
    normalize_advantages: bool = key("Give a generation's advantages mean 0 and deviation 1.", usual=False)
    reward_clip_range: list[float] | None = key("The least and the most that a summed reward counts as.")

    def check_rules(self, settings: Settings, found: Findings) -> None:
        super().check_rules(settings, found)
        if (bounds := self.reward_clip_range) is not None and (len(bounds) != 2 or bounds[0] >= bounds[1]):
            found.error("trainer.reward_clip_range", f"must be a number and a larger one, not {bounds}")


def _is_name(reward: str) -> bool:
    return reward == "exact_match" or bool(IMPORT_PATH.fullmatch(reward) or PLACEHOLDER.fullmatch(reward))
