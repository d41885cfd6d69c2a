"""One run: go through the tasks and their steps, report each, and between them save, pause or stop."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .arguments import Tags
from .graph.dataset import DatasetNode
from .graph.epochs import PerEpoch
from .graph.graph import Graph
from .graph.module import ModuleNode
from .graph.nodes import LossNode, MetricNode
from .graph.tasks import Action, Repeat, SaveCheckpointTask, Task
from .launch.cluster import exchange
from .requests import Requests
from .run_options import RunOptions
from .saver import RESCUED, Saver
from .step.bound import BoundGraph
from .step.divergence import Diverged, Health
from .tracking.figures import means_of, sum_and_weight
from .tracking.logbook import Logbook
from .tracking.progress import Progress

logger = logging.getLogger(__name__)


class Runner:
    """The host stays one step ahead of the device: it reads a step's numbers only once the next one is running."""

    def __init__(self, graph: Graph, tasks: Repeat, options: RunOptions) -> None:
        self.graph, self.tasks, self.options = graph, tasks, options
        self.leads, self.alone = jax.process_index() == 0, jax.process_count() == 1
        self.health = Health(graph, options.weight_limit)
        self.logbook = Logbook(options.out_dir, options.wandb, options.trackers)
        self.saver = Saver(graph, tasks, options, self.health, self.logbook)
        self.keeper = self.saver.keeper
        self.requests = Requests(self.keeper, options.time_limit)
        self._unread: tuple[Any, ...] | None = None  # The step that is on the device, with its numbers.
        self._owned: set[int] = set()
        self._unsaved, self._reported_save = False, -1
        self._size, self._since = 0.0, time.perf_counter()

    @property
    def step(self) -> int:
        return self.graph.global_counters.steps.train

    def run(self, on_start: Callable[[], None]) -> dict[str, Any]:
        """Calls `on_start` once the run has resumed, and gives its progress at the end."""
        with contextlib.ExitStack() as stack:
            stack.callback(self._release)
            self.graph.place_weights(self.graph.nodes)
            log_bytes = self.saver.start()
            on_start()
            if self.leads:
                self.logbook.open(stack, log_bytes, lambda: bool(self.requests.stop))
            stack.callback(self.saver.writer.wait)
            stack.enter_context(self.requests.hearing_signals())
            try:
                self._run_and_save()
            except Diverged:
                if self.keeper:
                    self.keeper.set_aside_the_unsound()
                raise
            self.saver.unmark()
            self.requests.confer()  # Also, no process goes on before the checkpoint is whole.
            if self.requests.error:
                logger.warning(RESCUED, self.step)
                raise self.requests.error
            if self.requests.stop:
                self._announce_stop()
            return self.saver.progress()

    def save(self, folder: Path | None = None, tags: Tags = "*", timed: bool = False) -> None:
        """Starts to write a checkpoint, by default the numbered one."""
        if self.graph.dry_run:
            return
        self._read()
        self.saver.save(folder, tags, timed)
        if folder:
            return
        self._unsaved, self.requests.overdue = timed, False  # A run that stops here needs a checkpoint that stays.
        if self.keeper and self.options.after_save and self._reported_save != self.step:
            self._reported_save = self.step
            self.saver.writer.wait()
            exchange([0])()
            self.requests.call(self.options.after_save, self.step, self.keeper.folder_of(self.step))

    def run_nested(self, tasks: Repeat) -> None:
        tasks.rewind()
        self._run_tasks(tasks, nested=True)

    def _run_and_save(self) -> None:
        first = self.step
        try:
            self._run_tasks(self.tasks, nested=False)
        except (Exception, SystemExit) as error:
            if not isinstance(error, Diverged):
                self.saver.rescue()
            raise
        worked = self._unsaved or self.step > first
        if self.keeper and self._unsaved:
            self.save()
        if worked and not self.requests.stop:
            self.health.check_end()
        self.saver.finish()

    def _run_tasks(self, tasks: Repeat, nested: bool) -> None:
        """Tasks nested in a step always finish, as its checkpoint comes after them."""
        for task in tasks.remaining():
            self._unsaved = True
            if not nested:
                self.saver.mark()
            if isinstance(task, Action):
                task(self.graph)
            elif not self._run_task(task, nested):
                return

    def _run_task(self, task: Task, nested: bool) -> bool:
        """False if the run must stop first."""
        graph = self.graph
        egraph = graph.select_for(task)
        progress = Progress(task, shown=graph.verbose and self.leads)
        results = None
        with graph.running(task), contextlib.ExitStack() as stack:
            stack.callback(lambda: progress.close(results))
            stack.callback(self._read)
            for node in egraph.nodes.values():
                # Whatever `prepare` resets, a task that resumes must find as it was saved.
                state = node.state_dict() if task.steps_done and not isinstance(node, ModuleNode) else None
                node.prepare()
                stack.callback(node.clean_up)
                if isinstance(state, jax.Array | np.ndarray) or state:
                    node.load_state_dict(state)
            bound = None
            if task.hooks_owed:
                self._run_hooks(task, progress, nested, task.hooks_owed)
            while task.has_work():
                if not nested and self._attend():
                    return False
                if bound is None:
                    bound = BoundGraph(egraph, task)
                    bound.prepare_donation(self._owned)
                    if bound.step:
                        bound.step.before_compile = functools.partial(self._before_compile, task, progress)
                    self._size, self._since = 0.0, time.perf_counter()
                self._run_step(bound, progress, nested)
                if task.steps_done == 1 and task.place is None and self.leads and self._paces_by_epoch(task, nested):
                    logger.warning("%s has no data of known length, so nothing is done per epoch", task)
                if task.train and self.options.after_step:
                    self._read()
                if due := task.due_hooks():
                    self._run_hooks(task, progress, nested, len(due))
                    bound = None
                if task.train and not nested and self._save_is_due(task):
                    self.save()
            self._read()
            self._conclude(task, egraph.nodes)
            results = task.results if task.print_results and not task.train else None
        return True

    def _before_compile(self, task: Task, progress: Progress, lowered: jax.stages.Lowered, again: bool) -> None:
        if self.options.before_compile:
            self.options.before_compile(task, lowered)
        progress.compiling(again)

    def _paces_by_epoch(self, task: Task, nested: bool) -> bool:
        saves = task.train and not nested and self.options.saves_per_epoch
        return bool(saves) or any(isinstance(interval, PerEpoch) for interval, _ in task.every)

    def _save_is_due(self, task: Task) -> bool:
        every, times = self.options.save_steps, self.options.saves_per_epoch
        return bool((every and self.step % every == 0) or (times and PerEpoch(times).is_due(task.place)))

    def _run_hooks(self, task: Task, progress: Progress, nested: bool, count: int) -> None:
        """Runs the last `count` of the hooks that are due. If one fails, a resumed run owes it and the rest."""
        self._read()
        progress.flush()
        for done, hooks in enumerate(task.due_hooks()[-count:]):
            task.hooks_owed = count - done
            if not nested:
                self.saver.mark()
            task.hooks_owed = 0
            self.run_nested(hooks)
        task.hooks_owed = 0

    def _run_step(self, bound: BoundGraph, progress: Progress, nested: bool) -> None:
        task, counters, pacer = bound.task, self.graph.global_counters, bound.pacer
        if pacer and pacer.starts_epoch(task.mode):
            for node in bound.nodes.values():
                node.epoch_start()
        number = counters.steps[task.mode] + 1
        began = time.perf_counter()
        if task.train:
            self.saver.unmark()
        try:
            result = bound.run_step(number)
        except (Exception, SystemExit):
            if task.train and not nested and bound.undo_step():
                self._read()
                self.saver.mark()
            raise
        counters.steps[task.mode] = number
        task.steps_done += 1
        self._unsaved = True
        self.requests.has_trained |= task.train
        task.place = pacer.place(task.mode, bound.accumulation) if pacer else None
        if task.place:
            task.epoch_size = task.place.steps
        self._read(next_began=began)
        # Other processes hear of a request with the step's numbers, so agreeing never stalls the device.
        shared = None if self.alone else exchange([result.size, *self.requests.take()])
        self._unread = bound, progress, number, task.steps_done, task.place, result, shared
        if result.ends_epoch:
            counters.epochs[task.mode] += 1
            task.epochs_done += 1
            for node in bound.nodes.values():
                node.epoch_end()

    def _read(self, next_began: float | None = None) -> None:
        """Waits for the last step's numbers, and reports them."""
        if self._unread is None:
            return
        (bound, progress, number, steps_done, place, result, shared), self._unread = self._unread, None
        task = bound.task
        # If the device is ahead, the time since the next step began on the host belongs to that step.
        was_ready = result.report.is_ready()
        losses, scalars = result.report.unpack()
        metrics = {name: sum_and_weight(name, value) for name, value in result.metrics.items()}
        if shared:
            self.requests.agree(*(rows := shared())[:, 1:].max(axis=0))
        self._size += float(rows[:, 0].sum()) if shared else result.size
        skipped = not math.isfinite(scalars.get("grad_norm", 0))
        for name, (total, count) in () if skipped else (losses | metrics).items():
            sums = task.sums.setdefault(name, [0.0, 0.0])
            sums[:] = sums[0] + total, sums[1] + count
        logged, after_step = task.train and number % self.options.log_steps == 0, task.train and self.options.after_step
        if logged or after_step:
            line = {"step": number, **means_of(losses | metrics, result.weights, bound.nodes), **scalars}
            now = next_began if next_began and was_ready else time.perf_counter()
            if bound.unit:
                line[f"{bound.unit}_per_second"] = self._size / (now - self._since)
        if logged:
            self._size, self._since = 0.0, now
            self.logbook.record(line, self.requests.call)
        progress.update(steps_done, line if logged else None, place.epochs_done if place else None)
        if after_step:
            self.requests.call(after_step, dict(line))
        if skipped:
            return self.health.skipped(number, scalars.get("loss_scale", 0))
        if task.train and self.keeper:
            self.keeper.vouch_for(number - 1)
        if "grad_norm" in scalars:
            self.health.skips = 0
            if number == 1 and scalars["grad_norm"] == 0 and self.leads:
                logger.warning(
                    "the first gradient is zero: its batch teaches nothing, or a custom forward bypasses node.module"
                )

    def _conclude(self, task: Task, nodes: Mapping[str, Any]) -> None:
        weights = {name: node.weight for name, node in nodes.items() if isinstance(node, LossNode)}
        means = means_of(task.sums, weights, nodes)
        for name, node in nodes.items():
            if isinstance(node, MetricNode):
                node.result = means.get(name)
        task.results = {"step": self.step, **{k if task.train else f"eval_{k}": v for k, v in means.items()}}
        task.results |= task.measured
        if means and not task.train:
            self.logbook.record(dict(task.results), self.requests.call)

    def _attend(self) -> bool:
        """Serves the requests that have come in. True if the run must stop."""
        requests = self.requests
        self.saver.writer.check()
        if self.alone:
            requests.agree(*requests.take())
        elif self.options.after_step or self.options.after_save:  # They may stop the run at this very step.
            requests.confer()
        while True:
            requests.stop_if_late()
            if requests.save:
                self._read()
                requests.save = False
                if self.options.out_dir:
                    self.save()
                elif self.graph.save_to:
                    SaveCheckpointTask()(self.graph)
                else:
                    logger.warning("asked to save, but the run has no out_dir and the graph no save_to")
            if requests.overdue and not requests.stop and self.saver.is_behind:
                self.save(timed=True)
            if requests.stop or not requests.pause:
                return bool(requests.stop)
            self._read()
            time.sleep(0.02)
            requests.confer()

    def _announce_stop(self) -> None:
        cause, self.graph.interrupted = self.requests.settle_stop()
        if self.leads:
            resume = f"Saved in {self.options.out_dir}: run the same command again to resume."
            advice = "Nothing is saved." if self.graph.dry_run or not self.options.out_dir else resume
            logger.warning("stopped by %s after step %d. %s", cause, self.step, advice)

    def _release(self) -> None:
        for node in self.graph.nodes.values():
            if isinstance(node, DatasetNode):
                node.stop_reading()
