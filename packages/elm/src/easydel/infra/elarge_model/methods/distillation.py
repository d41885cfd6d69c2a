"""`distillation`: a teacher's distribution as the target."""

from ..schema import Findings, MethodSettings, Settings, Traits, key
from ..schema.settings import temperature_key


class DistillationSettings(MethodSettings):
    method_traits = Traits(
        "easydel.trainers.methods.distillation:Distillation",
        "tokens",
        uses=("teacher_model", "trainer.assistant_only_loss"),
        figures=("kl", "cross_entropy"),
    )

    alpha: float = key("The teacher's share of the loss.", 0.5, ge=0, le=1)
    temperature: float = temperature_key(usual=2.0)

    def check_rules(self, settings: Settings, found: Findings) -> None:
        if settings.teacher_model is None and found.sound("teacher_model"):
            found.error("trainer.trainer_type", "distillation needs a teacher: set teacher_model.name_or_path")
