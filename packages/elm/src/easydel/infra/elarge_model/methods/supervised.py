"""`sft` and `base`: the loss that the model's task implies."""

from easydel.infra.factory import TaskType

from ..schema import MethodSettings, Traits


class SupervisedSettings(MethodSettings):
    method_traits = Traits(
        "easydel.trainers.methods.supervised:Supervised",
        tasks=tuple(task for task in TaskType if task not in (TaskType.BASE_MODULE, TaskType.BASE_VISION)),
        uses=("trainer.assistant_only_loss",),
    )
