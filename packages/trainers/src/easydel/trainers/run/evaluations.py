"""Evaluation during a run, where it also picks the best checkpoint and stops a stalled run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from easydel.core.hypergraph import HyperGraph, Node, Task
from easydel.infra.elarge_model.schema import TrainerSettings
from easydel.trainers.methods import Method
from easydel.trainers.process import tell

HOLD_OUT = "set mixture.eval_fraction, or give a source eval_files or eval_split."
_GREATER_IS_BETTER = ("accuracy", "margin", "reward")


class Evaluations(Node):
    """A run's evaluations. It is a node, though in no task, so that checkpoints hold what it has seen."""

    def __init__(self, trainer: TrainerSettings, method: Method, enabled: bool, folder: Path) -> None:
        super().__init__()
        self.enabled, self.folder, self.trainer = enabled, folder, trainer
        self.watched = "eval_" + trainer.metric_for_best_model.removeprefix("eval_")
        greater = trainer.greater_is_better
        self.sign = 1 if (self.watched.endswith(_GREATER_IS_BETTER) if greater is None else greater) else -1
        self.evaluation = Task(train=False, epochs=1, tags="eval", name="evaluation", print_results=False)
        self.latest: dict[str, float] = {}
        self.best: float | None = None
        self.misses = 0

        # Validation knows the metrics of the built-in methods alone.
        losses = list(method.weights) if len(method.weights) > 1 else []
        known = [f"eval_{name}" for name in ("loss", *losses, *method.metrics)]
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
            if self.trainer.keep_best:
                graph.save_checkpoint(self.folder / "best")
        else:
            self.misses += 1

    def evaluate_and_stop_if_stalled(self, graph: HyperGraph) -> None:
        self.evaluate(graph)
        if (patience := self.trainer.early_stopping_patience) and self.misses >= patience:
            graph.end_task()

    def state_dict(self) -> dict[str, Any]:
        return {"latest": self.latest, "best": {self.watched: self.best}, "misses": self.misses}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.latest, self.best, self.misses = state["latest"], state["best"].get(self.watched), state["misses"]
