"""What would stop a run, or make it useless, in a config that can still load, plan or evaluate a model."""

from collections.abc import Collection, Iterable

from easydel.infra.factory import TaskType

from ..problems import Findings, did_you_mean, regex_fault
from ..values import lookup
from .metrics import NAMES, REPLIES_TO_TEXT, WRITES_TEXT, Output, figure_of, objection, outputs_of
from .settings import Settings

NO_DATA = "is empty; add an entry such as {data_files: train.jsonl}"
_WATCHED = ("trainer", "metric_for_best_model")


def check_obstacles(settings: Settings, found: Findings) -> None:
    if not settings.trains:
        return
    mixture, trainer = settings.mixture, settings.trainer
    if mixture.streaming and trainer.num_train_epochs:
        found.obstacle("trainer.num_train_epochs", "a stream has no length; leave this out")
    for name, instead in ("saves_per_epoch", "save_steps"), ("evals_per_epoch", "evaluation_steps"):
        if mixture.streaming and trainer.built_in(name):
            found.obstacle(f"trainer.{name}", f"a stream has no length; use trainer.{instead}")
    held_out = mixture.eval_fraction or any(one.eval_files is not None or one.eval_split for one in mixture.informs)
    per_epoch = ["trainer.evals_per_epoch"] if trainer.built_in("evals_per_epoch") else []
    for path in ("trainer.evaluation_steps", *per_epoch, "trainer.keep_best", "eval.metrics"):
        if lookup(settings, path) and mixture.informs and not held_out and found.sound("mixture"):
            cure = "set mixture.eval_fraction, or give a source eval_files or eval_split"
            found.obstacle(path, f"needs held-out rows: {cure}")
    if trainer.lora:
        _check_targets(trainer.lora.target_modules, found)
    check_metrics(settings, tuple(Output), found)
    if settings.model.task and found.sound("model.task"):
        check_task(settings, TaskType(settings.model.task), found)
    check_watched(settings, trainer.own_figures(), found)


def check_task(settings: Settings, task: TaskType, found: Findings) -> None:
    """The rules that need the task of the trained model."""
    if settings.trainer.sample_prompts and task not in WRITES_TEXT:
        found.obstacle("trainer.sample_prompts", f"a model for {task.value} doesn't generate text; leave this out")
    if "serve" in settings.actions and task not in REPLIES_TO_TEXT:
        found.obstacle("actions", f"a model for {task.value} doesn't reply to text, so it can't be served")
    settings.trainer.check_task(settings, task, found)
    check_metrics(settings, outputs_of(task), found)


def check_metrics(settings: Settings, outputs: Collection[Output], found: Findings) -> None:
    """`outputs` are what the model may give."""
    path = ("eval", "metrics") if objection(settings.eval.metrics, outputs) else _WATCHED
    if (why := objection(settings.metrics, outputs)) and all(problem.path != path for problem in found.obstacles):
        found.obstacle(path, why)


def check_watched(settings: Settings, figures: Iterable[str] | None, found: Findings) -> None:
    """`figures` are all that an evaluation can report beside the loss, if that is known."""
    watched = settings.trainer.metric_for_best_model
    figure = figure_of(watched.removeprefix("eval_"))
    known = [f"eval_{name}" for name in ("loss", *(figures or ()), *map(figure_of, settings.metrics))]
    said = any(problem.path == _WATCHED for problem in found.obstacles)
    if figures is not None and f"eval_{figure}" not in known and not said:
        hint = did_you_mean(watched, {f"eval_{name}" for name in NAMES}) if figure not in NAMES else ""
        found.obstacle(_WATCHED, f"is {watched}; this method has {', '.join(dict.fromkeys(known))}{hint}")


def check_rows_to_compare(settings: Settings, why: str, found: Findings) -> None:
    """For a loss that sets each row against the others of its micro-batch."""
    if not settings.trains:
        return
    if settings.trainer.total_batch_size == 1:
        # The first release made such runs, and they may go on.
        report = found.caution if settings.mixture.rules == 1 else found.obstacle
        report("trainer.total_batch_size", f"must be at least 2, whatever gradient_accumulation_steps is: {why}")
    elif settings.trainer.eval_batch_size == 1:
        found.caution("trainer.eval_batch_size", f"the held-out loss means little at 1: {why}")


def _check_targets(targets: str | list[str] | None, found: Findings) -> None:
    path = "trainer.lora.target_modules"
    if targets is not None and not targets:
        found.obstacle(path, "is empty; leave it out to adapt every linear layer but the head")
    elif isinstance(targets, str) and (fault := regex_fault(targets)):
        found.obstacle(path, f"is not a regular expression ({fault}); give a list")
