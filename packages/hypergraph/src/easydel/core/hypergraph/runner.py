"""One run: resume, go through the tasks, and between steps report, save, pause or stop."""

import contextlib
import functools
import logging
import math
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from .arguments import Tags
from .checkpoint import description, run_folder, snapshot
from .checkpoint.index import Content
from .checkpoint.keeper import Capture, Keeper
from .checkpoint.regrouping import moved_rows
from .checkpoint.writer import Writer
from .graph.dataset import DatasetNode
from .graph.epochs import PerEpoch
from .graph.graph import Graph
from .graph.module import ModuleNode
from .graph.nodes import LossNode, MetricNode, current_scope
from .graph.tasks import Action, Repeat, SaveCheckpointTask, Task
from .launch.cluster import exchange, is_restart
from .run_options import RunOptions
from .signals import acknowledging_ctrl_c, catching_signals, global_shared_events
from .step.bound import BoundGraph
from .step.divergence import Diverged, Health
from .tracking.figures import means_of, sum_and_weight
from .tracking.progress import Progress, notify
from .tracking.trackers import Line, LossPlot, MetricsFile, TensorBoard, Tracker, WeightsAndBiases

logger = logging.getLogger(__name__)

# These stand beside signal numbers when processes compare reasons to stop.
_STOP_EVENT, _STOP_CALL, _STOP_TIME = 1000, 1001, 1002
_RESCUED = "the run has failed. Step %d is saved: the same command resumes it."


class Runner:
    """The host stays one step ahead of the device: it reads a step's numbers only once the next one is running."""

    def __init__(self, graph: Graph, tasks: Repeat, options: RunOptions) -> None:
        self.graph, self.tasks, self.options = graph, tasks, options
        self.leads, self.alone = jax.process_index() == 0, jax.process_count() == 1
        self.writer, self.health = Writer(), Health(graph, options.weight_limit)
        self.keeper = None
        if options.out_dir and not graph.dry_run:
            self.keeper = Keeper(options.out_dir, self.writer, options.save_total_limit, options.save_interval_minutes)
        self.cause = ""  # Why `graph.stop` was called, if it was.
        self._fallback: Capture | None = None  # What to save if the work in hand fails.
        self._log: MetricsFile | None = None
        self._wandb: WeightsAndBiases | None = None
        self._trackers: list[Tracker] = []
        self._tracker_error: Exception | None = None  # Raised once the run has stopped and saved.
        self._unread: tuple[Any, ...] | None = None  # The step that is on the device, with its numbers.
        self._owned: set[int] = set()
        self._signal = 0
        self._stop, self._save, self._pause, self._overdue = 0, False, False, False  # As all processes have agreed.
        self._late = False  # The same. It stops only a run that has steps left.
        self._deadline = time.monotonic() + (math.inf if options.time_limit is None else options.time_limit)
        self._has_trained = False
        self._unsaved, self._reported_save = False, -1
        self._size, self._since = 0.0, time.perf_counter()

    @property
    def step(self) -> int:
        return self.graph.global_counters.steps.train

    def run(self, on_start: Callable[[], None]) -> dict[str, Any]:
        """Calls `on_start` once the run has resumed, and gives its progress at the end."""
        graph, out_dir = self.graph, self.options.out_dir
        with contextlib.ExitStack() as stack:
            stack.callback(self._release)
            graph.place_weights(graph.nodes)
            self._description = description.describe(graph, thorough=self.options.fingerprint is None)
            self._setup = description.setup(graph)
            self.tasks.rewind()
            log_bytes = self._resume()
            if out_dir and self.leads:
                run_folder.tidy(out_dir, self.step if log_bytes is not None else -1)
            if self.keeper:
                self.keeper.start(0 if log_bytes is None else self.step, self.step - self.health.skips - 1)
            on_start()
            if self.leads:
                self._start_tracking(stack, log_bytes or 0)
            stack.callback(self.writer.wait)
            stack.enter_context(catching_signals(functools.partial(setattr, self, "_signal")))
            if self.leads:
                stack.enter_context(acknowledging_ctrl_c(self._acknowledge))
            try:
                self._run_and_save()
            except Diverged:
                if self.keeper:
                    self.keeper.set_aside_the_unsound()
                raise
            self._fallback = None
            self._confer()  # Also, no process goes on before the checkpoint is whole.
            if self._tracker_error:
                logger.warning(_RESCUED, self.step)
                raise self._tracker_error
            if self._stop:
                self._announce_stop()
            return self._progress()

    def _acknowledge(self) -> None:
        saving = " and saving it" if self.keeper else ""
        notify(f"Ctrl-C: finishing the step in hand{saving}. A second Ctrl-C gives that up.")

    def _run_and_save(self) -> None:
        first = self.step
        try:
            self._run_tasks(self.tasks, nested=False)
        except (Exception, SystemExit) as error:
            if not isinstance(error, Diverged) and not self.writer.has_failed:
                self._rescue()
            raise
        worked = self._unsaved or self.step > first
        if self.keeper and self._unsaved:
            self.save()
        if worked and not self._stop:
            self.health.check_end()
        self._finish_saving()

    def _finish_saving(self) -> None:
        if self.keeper and not self.health.skips:
            self.keeper.vouch_for(self.step)
            self.keeper.prune()  # The limit may be lower than at the last start.
        self.writer.wait()

    def _mark(self) -> None:
        """Keeps the present state for `_rescue`, if it has steps that no checkpoint has. That copies no array."""
        self._fallback = None
        if self.keeper and self.step > self.keeper.saved_step:
            progress = self._progress() | {"tasks": self.tasks.state_to_retry()}
            self._fallback = snapshot.capture(self.graph, "*", progress)

    def _rescue(self) -> None:
        """Saves the finished steps of a run that has failed. A second failure must not hide the first."""
        if not self.keeper or self.step <= self.keeper.saved_step:
            return
        try:
            if not self._fallback or any(array.is_deleted() for array in self._fallback[1].values()):
                raise ValueError("the failure came in the midst of a change to the weights or to a node's state")
            if not self.alone:
                from .checkpoint.storage import meet  # Orbax takes a second to import.

                meet(f"rescue at {self.step}")
            self.health.check_weights()
            self.keeper.save(self._fallback)
            self._finish_saving()
        except Exception as error:
            logger.warning("the steps after %d could not be saved: %s", self.keeper.saved_step, error)
        else:
            if self.leads:
                logger.warning(_RESCUED, self.step)

    def save(self, folder: Path | None = None, tags: Tags = "*", timed: bool = False) -> None:
        """Starts to write a checkpoint: by default the numbered one, which makes older ones dispensable."""
        if self.graph.dry_run:
            return
        self._read()
        # Within a step, the weights and the data are ahead of the counts.
        capture = snapshot.capture(self.graph, tags, None if current_scope.get() else self._progress())
        if folder:
            return self.writer.write(folder, *capture)
        assert self.keeper is not None
        self.health.check_weights()
        self.keeper.save(capture, timed)
        self._unsaved, self._overdue = timed, False  # A run that stops here needs a checkpoint that stays.
        if self.options.after_save and self._reported_save != self.step:
            self._reported_save = self.step
            self.writer.wait()
            exchange([0])()
            self._call(self.options.after_save, self.step, self.keeper.folder_of(self.step))

    def run_nested(self, tasks: Repeat) -> None:
        tasks.rewind()
        self._run_tasks(tasks, nested=True)

    def _start_tracking(self, stack: contextlib.ExitStack, log_bytes: int) -> None:
        history: Sequence[Line] = ()
        if out_dir := self.options.out_dir:
            self._log = MetricsFile(out_dir)
            history = self._log.rewind(log_bytes)
            self._trackers += [self._log, LossPlot(out_dir), TensorBoard(out_dir)]
        if self.options.wandb:
            self._wandb = WeightsAndBiases(self.options.wandb, out_dir)
            self._trackers.append(self._wandb)
        self._trackers += self.options.trackers
        for tracker in self._trackers:
            tracker.start(history)
            stack.push(functools.partial(self._finish, tracker))

    def _finish(self, tracker: Tracker, failure: type[BaseException] | None, *_: object) -> None:
        """A second failure, as on a full disk, must not hide the first."""
        if self._wandb:
            self._wandb.exit_code = 1 if failure else 255 if self._stop else 0
        with contextlib.suppress(OSError) if failure else contextlib.nullcontext():
            tracker.finish()

    def _progress(self) -> dict[str, Any]:
        return {
            "tasks": self.tasks.state_dict(),
            "skips": self.health.skips,
            "accumulation": self.graph.gradient_accumulation,
            "unsaved_changes": list(description.differences(self._setup, description.setup(self.graph), "")),
            "log_bytes": self._log.sync() if self._log else 0,
            "description": self._description,
            "fingerprint": self.options.fingerprint,
        }

    def _resume(self) -> int | None:
        """Restores the run. Gives how much of the metrics file stands, or None if the folder has no past."""
        out_dir, source = self.options.out_dir, self.options.resume_from
        if source and not source.exists():
            raise run_folder.MissingCheckpoint(f"resume_from: there is no checkpoint at {source}")
        own = bool(out_dir and run_folder.checkpoints(out_dir))
        if out_dir and own and (source is None or is_restart() or not source.is_relative_to(out_dir)):
            source = out_dir  # Whatever the run first started from, its own checkpoints come later.
        if source is None:
            return None
        # Part of a graph is a starting point, with no progress.
        tags = "*" if own else self.graph.resume_tags

        def restore(folder: Path, content: Content) -> None:
            if tags == "*" and (run := content.get("run")):
                self.options.refuse_changes(folder, run["fingerprint"])
                self.tasks.load_state_dict(run["tasks"], dry_run=True)
                moved = [uid for uid, node in self.graph.nodes.items() if moved_rows(node, content)]
                description.refuse_changes(
                    folder, *description.comparable(run["description"], self._description, moved)
                )
            snapshot.restore_nodes(self.graph, folder, content, tags, self.graph.strict)

        folder, content = run_folder.load(source, restore)
        if tags != "*":
            return None
        snapshot.restore_counters(self.graph, content)
        if run := content.get("run"):
            self.tasks.load_state_dict(run["tasks"])
            self.tasks.reopen()
            self.health.skips = run["skips"]
            self.graph.gradient_accumulation = run.get("accumulation", self.graph.gradient_accumulation)
            if (lost := run.get("unsaved_changes")) and self.leads:
                logger.warning(
                    "the run had changed its graph, and resuming doesn't repeat that: %s. Give each phase its own "
                    "tagged nodes, or its own run folder.",
                    description.listed(lost),
                )
        if self.leads:
            logger.info("resuming from step %d, in %s", self.step, folder)
        return (run["log_bytes"] if run else 0) if own else None

    def _run_tasks(self, tasks: Repeat, nested: bool) -> None:
        """Tasks nested in a step always finish, as its checkpoint comes after them."""
        for task in tasks.remaining():
            self._unsaved = True
            if not nested:
                self._mark()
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
                self._mark()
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
            self._fallback = None
        try:
            result = bound.run_step(number)
        except (Exception, SystemExit):
            if task.train and not nested and bound.undo_step():
                self._read()
                self._mark()
            raise
        counters.steps[task.mode] = number
        task.steps_done += 1
        self._unsaved = True
        self._has_trained |= task.train
        task.place = pacer.place(task.mode, bound.accumulation) if pacer else None
        if task.place:
            task.epoch_size = task.place.steps
        self._read(next_began=began)
        # Other processes hear of a request with the step's numbers, so agreeing never stalls the device.
        shared = None if self.alone else exchange([result.size, *self._requests()])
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
            self._agree(*(rows := shared())[:, 1:].max(axis=0))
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
            self._record(line)
        progress.update(steps_done, line if logged else None, place.epochs_done if place else None)
        if after_step:
            self._call(after_step, dict(line))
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
            self._record(dict(task.results))

    def _record(self, line: Line) -> None:
        for tracker in self._trackers:
            if tracker is self._log:  # A checkpoint counts on its lines.
                tracker.log(line)
            else:
                self._call(tracker.log, line)

    def _call(self, observer: Callable[..., object], *arguments: object) -> None:
        """If it fails, the run saves before it does too."""
        try:
            observer(*arguments)
        except Exception as error:
            if not self.keeper:
                raise
            self._tracker_error = self._tracker_error or error

    def _requests(self) -> list[float]:
        events = global_shared_events
        if events["resume"].is_set():
            events["pause"].clear()
            events["resume"].clear()
        if save := events["save"].is_set():
            events["save"].clear()
        overdue = bool(self.keeper and self.keeper.is_due())
        late = self._has_trained and time.monotonic() >= self._deadline
        stop = events["stop"].is_set() or self._tracker_error is not None
        reason = self._signal or stop * _STOP_EVENT or bool(self.cause) * _STOP_CALL
        return [reason, save, events["pause"].is_set(), overdue, late]

    def _confer(self) -> None:
        self._agree(*exchange(self._requests())().max(axis=0))

    def _agree(self, stop: float, save: float, pause: float, overdue: float, late: float) -> None:
        self._overdue, self._late = bool(overdue), self._late or bool(late)
        self._stop, self._save, self._pause = self._stop or int(stop), self._save or bool(save), bool(pause)

    def _attend(self) -> bool:
        """Serves the requests that have come in. True if the run must stop."""
        self.writer.check()
        if self.alone:
            self._agree(*self._requests())
        elif self.options.after_step or self.options.after_save:  # They may stop the run at this very step.
            self._confer()
        while True:
            self._stop = self._stop or self._late * _STOP_TIME
            if self._save:
                self._read()
                self._save = False
                if self.options.out_dir:
                    self.save()
                elif self.graph.save_to:
                    SaveCheckpointTask()(self.graph)
                else:
                    logger.warning("asked to save, but the run has no out_dir and the graph no save_to")
            if self._overdue and not self._stop and self.keeper and self.step > self.keeper.saved_step:
                self.save(timed=True)
            if self._stop or not self._pause:
                return bool(self._stop)
            self._read()
            time.sleep(0.02)
            self._confer()

    def _announce_stop(self) -> None:
        reason = self._stop
        global_shared_events["stop"].clear()
        causes = {
            _STOP_EVENT: "the stop event",
            _STOP_CALL: self.cause or "another process",
            _STOP_TIME: "the time limit",
        }
        cause = causes.get(reason) or signal.Signals(reason).name
        marks: dict[int, bool | str] = {_STOP_EVENT: True, _STOP_CALL: cause, _STOP_TIME: cause}
        self.graph.interrupted = marks.get(reason, reason)
        if self.leads:
            saved = not self.graph.dry_run and self.options.out_dir
            advice = f"Saved in {saved}: run the same command again to resume." if saved else "Nothing is saved."
            logger.warning("stopped by %s after step %d. %s", cause, self.step, advice)

    def _release(self) -> None:
        for node in self.graph.nodes.values():
            if isinstance(node, DatasetNode):
                node.stop_reading()
