"""`sft` and `base`: the loss that the model's task implies."""

from easydel.infra.factory import TaskType

from ..schema import Findings, MethodSettings, Settings, Traits
from ..schema.metrics import CONTINUES_TEXT, WRITES_TEXT
from ..schema.obstacles import check_rows_to_compare, check_watched


class SupervisedSettings(MethodSettings):
    method_traits = Traits(
        "easydel.trainers.methods.supervised:Supervised",
        tasks=tuple(task for task in TaskType if task not in (TaskType.BASE_MODULE, TaskType.BASE_VISION)),
        uses=("trainer.assistant_only_loss",),
        figures=("perplexity", "accuracy"),
    )

    def check_task(self, settings: Settings, task: TaskType, found: Findings) -> None:
        check_watched(settings, ["perplexity" if task in WRITES_TEXT else "accuracy"], found)
        if settings.mixture.pack_tokens and task not in CONTINUES_TEXT:
            found.obstacle("mixture.pack_tokens", f"the rows of {task.value} can't be packed; leave it unset")
        if task is TaskType.ZERO_SHOT_IMAGE_CLASSIFICATION:
            check_rows_to_compare(settings, "an image is matched with its text among those of a micro-batch", found)
