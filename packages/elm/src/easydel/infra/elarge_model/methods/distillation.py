"""Learning from a teacher: on given text (`distillation`), on samples (`on_policy_distillation`, `seq_kd`), or both."""

from ..schema import Findings, MethodSettings, Settings, Traits, key
from ..schema.settings import PROMPT_LIMITS, beta_key, temperature_key
from .sampling import SamplingSettings

TEACHERS_SHARE = 0.5
_METHODS = "easydel.trainers.methods.distillation"


class _Taught(MethodSettings):
    def check_rules(self, settings: Settings, found: Findings) -> None:
        super().check_rules(settings, found)
        if settings.teacher_model is None and found.sound("teacher_model"):
            found.error("trainer.trainer_type", f"{self.trainer_type} needs a teacher: set teacher_model.name_or_path")


class _Softened(_Taught):
    alpha: float = key("The teacher's share of the loss.", TEACHERS_SHARE, ge=0, le=1)
    temperature: float = temperature_key(usual=2.0)

    def check_rules(self, settings: Settings, found: Findings) -> None:
        super().check_rules(settings, found)
        if self.alpha == 0:  # A resolved config of cpo has that.
            found.caution("trainer.alpha", "is 0, so the teacher's logits have no share in the loss")


class DistillationSettings(_Softened):
    method_traits = Traits(
        f"{_METHODS}:Distillation",
        "tokens",
        uses=("teacher_model", "trainer.assistant_only_loss"),
        figures=("kl", "cross_entropy"),
    )


class SampledSettings(_Taught, SamplingSettings):
    """Of a method that has replies written to its prompts."""

    def samples_per_prompt(self) -> int:
        return 1

    def longest_sample(self) -> int:
        return self.completion_limit()


class PromptedSettings(SampledSettings):
    num_generations_per_prompt: int = key("Samples per prompt.", usual=1, ge=1, le=2**16)
    temperature_sampling: float = key("The samples' temperature; 0 is greedy.", usual=0.7, ge=0, le=10**6)
    top_k: int = key("Sample among this many tokens; 0 is all.", usual=50, ge=0)
    top_p: float = key("Sample within this probability mass.", usual=0.95, gt=0, le=1)

    def samples_per_prompt(self) -> int:
        return self.num_generations_per_prompt


class OnPolicyDistillationSettings(PromptedSettings, _Softened):
    method_traits = Traits(
        f"{_METHODS}:OnPolicyDistillation",
        "prompts",
        uses=("teacher_model", *PROMPT_LIMITS),
        figures=("kl", "cross_entropy", "completion_length"),
    )

    generate_with_teacher: bool = key("The teacher writes the samples, in place of the student.", usual=False)


class SeqKDSettings(PromptedSettings):
    method_traits = Traits(
        f"{_METHODS}:SeqKD",
        "prompts",
        uses=("teacher_model", *PROMPT_LIMITS),
        figures=("perplexity", "completion_length"),
    )


class GKDSettings(SampledSettings):
    method_traits = Traits(
        f"{_METHODS}:GKD", "exchanges", uses=("teacher_model", *PROMPT_LIMITS), figures=("completion_length",)
    )

    lmbda: float = key("The share of steps on the student's own samples.", usual=0.5, ge=0, le=1)
    beta: float = beta_key(usual=0.5)
    temperature: float = temperature_key(usual=0.9)
    max_new_tokens: int = key("Tokens per sample. Unset: `max_completion_length`, or 128.", usual=128, ge=1)
    seq_kd: bool = key("The other steps are on the teacher's samples, not the data's replies.", usual=False)

    def batch_kind(self) -> str:
        """The data's replies are needed only if some step trains on them."""
        return "prompts" if self.seq_kd or self.lmbda == 1 else "exchanges"

    def longest_sample(self) -> int:
        given = "max_new_tokens" in self.model_fields_set
        return self.max_new_tokens if given else self.max_completion_length or self.max_new_tokens

    def length_limits(self) -> tuple[int, int | None, int | None]:
        """A bare prompt leaves room for its sample, up to half of the row."""
        room = min(self.longest_sample(), self.max_length // 2) if self.batch_kind() == "prompts" else None
        return self.max_length, self.max_prompt_length, self.max_completion_length or room

    def check_rules(self, settings: Settings, found: Findings) -> None:
        super().check_rules(settings, found)
        if found.sound("trainer.beta") and self.beta > 1:
            found.error("trainer.beta", f"gkd mixes two distributions by it, so it is at most 1; got {self.beta:g}")
