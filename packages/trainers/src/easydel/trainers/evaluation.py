"""Evaluation: on its own, and during a run, where it also picks the best checkpoint and stops a stalled run."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from easydel.core.hypergraph import HyperGraph, Node, Task
from easydel.trainers.job import Job, tell
from easydel.trainers.run import record
from easydel.trainers.step.assembly import add_data, assemble

logger = logging.getLogger(__name__)

_GREATER_IS_BETTER = ("accuracy", "margin", "reward")
_HOLD_OUT = "set mixture.eval_fraction, or give a source eval_files or eval_split."


def evaluate(config: Any) -> dict[str, float]:
    """The loss and the method's metrics on the held-out rows, as `easydel eval` prints them.

    The weights are those of the newest checkpoint in `save_directory`, or the model's own if there is none.
    """
    job = Job.prepare(config)
    folder = Path(job.settings["save_directory"]).expanduser()
    trained = any(folder.glob("checkpoints/[0-9]*"))
    if job.data.eval is None and (job.data.fingerprint["weights"] or job.config["mixture"]["streaming"]):
        raise ValueError(f"A weighted or streamed mixture has no fixed rows to evaluate on: {_HOLD_OUT}")
    if trained:
        cure = "Set trainer.save_directory to this config's run, or to an unused path for the model as it is."
        record.check_same_model(folder, job.config, cure)
    graph = assemble(job)
    if job.data.eval is None:
        logger.warning("No rows are held out, so this evaluates on the training data.")
        add_data(graph, job.data.train, "eval", job.settings["eval_batch_size"] or job.settings["total_batch_size"])
    step = int(record.load_weights(graph["*/model"].module, folder).name) if trained else 0
    logger.info("Evaluating %s.", f"step {step} of {folder}" if trained else job.config["model"]["name_or_path"])
    task = Task(train=False, epochs=1, tags="eval", name="evaluation", print_results=False)
    graph.run([task], seed=job.settings["seed"], **record.devices(graph))
    return task.results | {"step": step}


class Evaluations(Node):
    """A run's evaluations. It is a node, though in no task, so that checkpoints hold what it has seen."""

    def __init__(self, job: Job, folder: Path) -> None:
        super().__init__()
        settings = job.settings
        self.enabled, self.folder, self.settings = job.data.eval is not None, folder, settings
        self.watched = "eval_" + settings["metric_for_best_model"].removeprefix("eval_")
        greater = settings["greater_is_better"]
        self.sign = 1 if (self.watched.endswith(_GREATER_IS_BETTER) if greater is None else greater) else -1
        self.evaluation = Task(train=False, epochs=1, tags="eval", name="evaluation", print_results=False)
        self.latest: dict[str, float] = {}
        self.best: float | None = None
        self.misses = 0

        for key in ("evaluation_steps", "early_stopping_patience", "keep_best"):
            if settings[key] and not self.enabled:
                raise ValueError(f"trainer.{key} needs held-out rows: {_HOLD_OUT}")
        losses = list(job.method.weights) if len(job.method.weights) > 1 else []
        known = [f"eval_{name}" for name in ("loss", *losses, *job.method.metrics)]
        if self.watched not in known:
            raise ValueError(f"trainer.metric_for_best_model is {self.watched}; this method has {', '.join(known)}.")

    def evaluate(self, graph: HyperGraph) -> None:
        """Evaluates the current weights, unless that has been done."""
        step = graph.global_counters.steps["train"]
        if not self.enabled or self.latest.get("step") == step:
            return
        graph.exec_tasks([self.evaluation])
        self.latest = dict(self.evaluation.results)
        figures = (f"{key.removeprefix('eval_')} {value:.4f}" for key, value in self.latest.items() if key != "step")
        tell(f"Held-out {'after step ' + str(step) if step else 'before training'}: {', '.join(figures)}")

        score = self.sign * self.latest[self.watched]
        if self.best is None or score > self.best:
            self.best, self.misses = score, 0
            if self.settings["keep_best"]:
                graph.save_checkpoint(self.folder / "best")
        else:
            self.misses += 1

    def evaluate_and_stop_if_stalled(self, graph: HyperGraph) -> None:
        self.evaluate(graph)
        if (patience := self.settings["early_stopping_patience"]) and self.misses >= patience:
            graph.end_task()

    def state_dict(self) -> dict[str, Any]:
        best = {self.watched: self.best}
        return {"latest": self.latest, "best": best, "misses": self.misses}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.latest, self.best, self.misses = state["latest"], state["best"].get(self.watched), state["misses"]
