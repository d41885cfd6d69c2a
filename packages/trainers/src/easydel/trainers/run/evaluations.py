"""Evaluation during a run, where it also picks the best checkpoint and stops a stalled run."""

import gc
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from easydel.core.hypergraph import HyperGraph, Node, Task
from easydel.infra.elarge_model import find_model
from easydel.infra.elarge_model.methods import embedding
from easydel.infra.elarge_model.schema.metrics import ERRORS, figure_of, with_watched
from easydel.infra.etils.notices import warn_once
from easydel.trainers.data.kinds.labels import REGRESSION
from easydel.trainers.data.sources.informs import open_sources
from easydel.trainers.job import Job
from easydel.trainers.methods import Method
from easydel.trainers.process import tell
from easydel.trainers.scoring.predictor import Subject
from easydel.trainers.scoring.rows import Selection
from easydel.trainers.scoring.scorer import Scorer
from easydel.trainers.scoring.search import Search

HOLD_OUT = "set mixture.eval_fraction, or give a source eval_files or eval_split."
_GREATER_IS_BETTER = re.compile(r"(accuracy|margin|(?<!rejected_)reward|chosen_logprob)$")  # of a method's own figures
_LESS_IS_BETTER = re.compile(rf"(^|_)({'|'.join(ERRORS)}|loss|error|distance)(_|$)")  # of the metrics


def held_out_scorer(job: Job[Method], metrics: Sequence[str]) -> Scorer | Search | None:
    """For the metrics that the method doesn't report itself. With no rows held out, it scores the training rows."""
    searches = job.method.kind == embedding.KIND
    if not (metrics := [metric for metric in metrics if metric not in job.method.metrics]) and not searches:
        return None
    settings = job.resolved
    rows = Selection(job.data.held_out) if job.data.eval else Selection.whole(open_sources(settings))
    subject = Subject(settings, job.tokenizer, find_model(settings)[0], job.hf_config)
    rows = rows.limited(settings.eval.limit)
    return Search(subject, rows) if searches else Scorer(subject, rows, metrics)


class Evaluations(Node):
    """A run's evaluations. It is a node, though in no task, so that checkpoints hold what it has seen."""

    def __init__(self, job: Job[Method], folder: Path) -> None:
        super().__init__()
        trainer, method = job.resolved.trainer, job.method
        self.enabled, self.folder, self.trainer = job.data.eval is not None, folder, trainer
        self.evaluation = Task(train=False, epochs=1, tags="eval", name="evaluation", print_results=False)
        self.latest: dict[str, float] = {}
        self.best: float | None = None
        self.misses = 0

        # Validation knows the figures of the built-in methods alone, and nothing of the labels.
        own = ["loss", *(method.weights if len(method.weights) > 1 else ()), *method.metrics]
        if job.data.problem_type == REGRESSION:
            own = [name for name in own if name != "accuracy"]
        metrics = with_watched(job.resolved.eval.metrics, trainer.metric_for_best_model, own)
        self.watched = f"eval_{figure_of(trainer.metric_for_best_model.removeprefix('eval_'))}"
        known = [f"eval_{name}" for name in (*own, *(figure_of(one) for one in metrics if one not in method.metrics))]
        known += [f"eval_{name}" for name in embedding.RANKINGS if method.kind == embedding.KIND]
        if self.watched not in known:
            raise ValueError(f"trainer.metric_for_best_model is {self.watched}; this method has {', '.join(known)}.")
        if (greater := trainer.greater_is_better) is None:
            name = self.watched.removeprefix("eval_")
            greater = bool(_GREATER_IS_BETTER.search(name)) if name in own else not _LESS_IS_BETTER.search(name)
        self.sign = 1 if greater else -1
        self._scorer = held_out_scorer(job, metrics) if self.enabled else None

    def evaluate(self, graph: HyperGraph) -> None:
        """Evaluates the current weights, unless that has been done."""
        step = graph.global_counters.steps["train"]
        if not self.enabled or self.latest.get("step") == step:
            return
        if self._scorer:
            self.evaluation.measured = self._scorer(graph["*/model"].module, quiet=True).figures
            gc.collect()  # The engine's cache makes room for the next step.
        graph.exec_tasks([self.evaluation])
        self.latest = dict(self.evaluation.results)
        shown = {key: value for key, value in self.latest.items() if key != "step" and "/" not in key}
        figures = (f"{key.removeprefix('eval_')} {value:.4f}" for key, value in shown.items())
        tell(f"Held-out {'after step ' + str(step) if step else 'before training'}: {', '.join(figures)}")

        if self.watched not in self.latest:
            warn_once(f"No held-out row gives {self.watched}, so such an evaluation is never the best.")
        score = self.sign * self.latest.get(self.watched, math.nan)
        if not math.isnan(score) and (self.best is None or score > self.best):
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
