"""`grpo`: rewards on the model's own samples."""

import re
from collections.abc import Callable
from typing import Any, Literal

from pydantic import field_validator

from easydel.infra.etils.choices import fold

from ..functions import IMPORT_PATH, PLACEHOLDER
from ..problems import did_you_mean, shown
from ..schema import Findings, MethodSettings, RewardSettings, Settings, Traits, key
from ..schema.settings import PROMPT_LIMITS, beta_key, temperature_key


class GRPOSettings(MethodSettings):
    method_traits = Traits(
        "easydel.trainers.methods.grpo:GRPO",
        "prompts",
        uses=("reference_model", "reward_model", *PROMPT_LIMITS),
        figures=("reward", "completion_length"),
        usual_rate=1e-6,
    )

    beta: float = beta_key(usual=0.0)
    temperature: float = temperature_key(usual=1.0)
    num_return_sequences: int = key("Samples per prompt.", 4, ge=2, aliases=("group_size",))
    top_k: int | None = key("Sample among this many tokens; 0 is all.", ge=0)
    top_p: float | None = key("Sample within this probability mass.", gt=0, le=1)
    reward_funcs: list[Callable[..., Any] | str | RewardSettings] = key(
        "Rewards, summed. As text: `exact_match`, or `package.module:function`, which only `train` imports.", []
    )
    reward_format: Literal["text", "messages"] = key(
        "How reward functions are given chats. TRL's get messages.", "text"
    )

    @field_validator("reward_funcs")
    @classmethod
    def _in_any_letter_case(cls, rewards: list[Any]) -> list[Any]:
        return ["exact_match" if isinstance(one, str) and fold(one) == "exact_match" else one for one in rewards]

    def check_rules(self, settings: Settings, found: Findings) -> None:
        if not self.reward_funcs and not settings.reward_model and found.sound("trainer.reward_funcs", "reward_model"):
            found.error("trainer.trainer_type", "grpo needs a reward: set trainer.reward_funcs or reward_model")
        if settings.trains and found.sound("trainer.max_length", *PROMPT_LIMITS):
            self._check_room(found)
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
            try:
                re.compile(reward.pattern or "")
            except (re.error, OverflowError) as error:
                found.error(path, f"is not a regular expression: {error}")

    def _check_room(self, found: Findings) -> None:
        """A prompt or a completion with no limit of its own gets what the other leaves of `max_length`."""
        lengths = {"prompt": self.max_prompt_length, "completion": self.max_completion_length}
        for one, other in (("prompt", "completion"), ("completion", "prompt")):
            if (lengths[one] or 0) >= self.max_length and not lengths[other]:
                cure = f"lower it, raise max_length or set max_{other}_length"
                why = f"leaves no room for a {other} within trainer.max_length, {self.max_length}; {cure}"
                found.obstacle(f"trainer.max_{one}_length", why)


def _is_name(reward: str) -> bool:
    return reward == "exact_match" or bool(IMPORT_PATH.fullmatch(reward) or PLACEHOLDER.fullmatch(reward))
