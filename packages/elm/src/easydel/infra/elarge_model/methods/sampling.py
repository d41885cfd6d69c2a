"""What the methods that train on samples have in common: the lengths of a prompt and of its reply."""

from ..schema import Findings, MethodSettings, Settings
from ..schema.settings import PROMPT_LIMITS


class SamplingSettings(MethodSettings):
    """A prompt or a completion with no limit of its own gets what the other leaves of `max_length`."""

    def longest_row(self) -> int:
        """The most tokens of a prompt with its reply."""
        if self.batch_kind() == "prompts" and self.max_prompt_length and self.max_completion_length:
            return self.max_prompt_length + self.max_completion_length
        return self.max_length

    def completion_limit(self) -> int:
        return self.max_completion_length or self.max_length - (self.max_prompt_length or self.max_length // 2)

    def check_rules(self, settings: Settings, found: Findings) -> None:
        if not (settings.trains and found.sound("trainer.max_length", *PROMPT_LIMITS)):
            return
        if (served := settings.esurge.max_model_len) and served < self.longest_row():
            why = f"doesn't limit training, where a prompt with its sample may have {self.longest_row()} tokens"
            found.caution("esurge.max_model_len", f"{why}; the trainer's own lengths set that")
        if self.batch_kind() != "prompts":
            return
        lengths = {"prompt": self.max_prompt_length, "completion": self.max_completion_length}
        for one, other in (("prompt", "completion"), ("completion", "prompt")):
            if (lengths[one] or 0) >= self.max_length and not lengths[other]:
                cure = f"lower it, raise max_length or set max_{other}_length"
                why = f"leaves no room for a {other} within trainer.max_length, {self.max_length}; {cure}"
                found.obstacle(f"trainer.max_{one}_length", why)
