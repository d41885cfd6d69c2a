"""A run's own checkpoints: resuming from one, saving one, and saving what is finished when the run fails."""

import logging
from pathlib import Path
from typing import Any

import jax

from .arguments import Tags
from .checkpoint import description, run_folder, snapshot
from .checkpoint.index import Content
from .checkpoint.keeper import Capture, Keeper
from .checkpoint.regrouping import moved_rows
from .checkpoint.writer import Writer
from .graph.graph import Graph
from .graph.nodes import current_scope
from .graph.tasks import Repeat
from .launch.cluster import is_restart
from .run_options import RunOptions
from .step.divergence import Health
from .tracking.logbook import Logbook

logger = logging.getLogger(__name__)

RESCUED = "the run has failed. Step %d is saved: the same command resumes it."


class Saver:
    """`keeper` is None in a run that has no numbered checkpoints: one with no folder, or a dry one."""

    def __init__(self, graph: Graph, tasks: Repeat, options: RunOptions, health: Health, logbook: Logbook) -> None:
        self._graph, self._tasks, self._options, self._health, self._logbook = graph, tasks, options, health, logbook
        self._leads = jax.process_index() == 0
        self.writer = Writer()
        self.keeper: Keeper | None = None
        if options.out_dir and not graph.dry_run:
            self.keeper = Keeper(options.out_dir, self.writer, options.save_total_limit, options.save_interval_minutes)
        self._fallback: Capture | None = None  # What to save if the work in hand fails.

    @property
    def _step(self) -> int:
        return self._graph.global_counters.steps.train

    @property
    def is_behind(self) -> bool:
        """Whether the run has training steps that no checkpoint has."""
        return self.keeper is not None and self._step > self.keeper.saved_step

    def start(self) -> int:
        """Resumes the run if it has a past. Gives how many bytes of the metrics file stand."""
        self._description = description.describe(self._graph, thorough=self._options.fingerprint is None)
        self._setup = description.setup(self._graph)
        self._tasks.rewind()
        log_bytes = self._resume()
        if self._options.out_dir and self._leads:
            run_folder.tidy(self._options.out_dir, -1 if log_bytes is None else self._step)
        if self.keeper:
            self.keeper.start(0 if log_bytes is None else self._step, self._step - self._health.skips - 1)
        return log_bytes or 0

    def progress(self) -> dict[str, Any]:
        """What a checkpoint keeps of the run, beside the graph's state."""
        return {
            "tasks": self._tasks.state_dict(),
            "skips": self._health.skips,
            "accumulation": self._graph.gradient_accumulation,
            "unsaved_changes": list(description.differences(self._setup, description.setup(self._graph))),
            "log_bytes": self._logbook.sync(),
            "description": self._description,
            "fingerprint": self._options.fingerprint,
        }

    def save(self, folder: Path | None, tags: Tags, timed: bool) -> None:
        """Starts to write a checkpoint. With no `folder` it is a numbered one, which makes older ones dispensable."""
        # Within a step, the weights and the data are ahead of the counts.
        capture = snapshot.capture(self._graph, tags, None if current_scope.get() else self.progress())
        if folder:
            return self.writer.write(folder, *capture)
        assert self.keeper is not None
        self._health.check_weights()
        self.keeper.save(capture, timed)

    def finish(self) -> None:
        if self.keeper and not self._health.skips:
            self.keeper.vouch_for(self._step)
            self.keeper.prune()  # The limit may be lower than at the last start.
        self.writer.wait()

    def mark(self) -> None:
        """Keeps the present state for `rescue`, if it has steps that no checkpoint has. That copies no array."""
        self._fallback = None
        if self.is_behind:
            progress = self.progress() | {"tasks": self._tasks.state_to_retry()}
            self._fallback = snapshot.capture(self._graph, "*", progress)

    def unmark(self) -> None:
        self._fallback = None

    def rescue(self) -> None:
        """Saves the finished steps of a run that has failed. A second failure must not hide the first."""
        if not self.keeper or not self.is_behind or self.writer.has_failed:
            return
        try:
            if not self._fallback or any(array.is_deleted() for array in self._fallback[1].values()):
                raise ValueError("the failure came in the midst of a change to the weights or to a node's state")
            if jax.process_count() > 1:
                from .checkpoint.storage import meet  # Orbax takes a second to import.

                meet(f"rescue at {self._step}")
            self._health.check_weights()
            self.keeper.save(self._fallback)
            self.finish()
        except Exception as error:
            logger.warning("the steps after %d could not be saved: %s", self.keeper.saved_step, error)
        else:
            if self._leads:
                logger.warning(RESCUED, self._step)

    def _resume(self) -> int | None:
        """Restores the run. Gives how much of the metrics file stands, or None if the folder has no past."""
        graph, tasks, out_dir, source = self._graph, self._tasks, self._options.out_dir, self._options.resume_from
        if source and not source.exists():
            raise run_folder.MissingCheckpoint(f"resume_from: there is no checkpoint at {source}")
        own = bool(out_dir and run_folder.checkpoints(out_dir))
        if out_dir and own and (source is None or is_restart() or not source.is_relative_to(out_dir)):
            source = out_dir  # Whatever the run first started from, its own checkpoints come later.
        if source is None:
            return None
        # Part of a graph is a starting point, with no progress.
        tags = "*" if own else graph.resume_tags

        def restore(folder: Path, content: Content) -> None:
            if tags == "*" and (run := content.get("run")):
                self._options.refuse_changes(folder, run["fingerprint"])
                tasks.load_state_dict(run["tasks"], dry_run=True)
                moved = [uid for uid, node in graph.nodes.items() if moved_rows(node, content)]
                description.refuse_changes(
                    folder, *description.comparable(run["description"], self._description, moved)
                )
            snapshot.restore_nodes(graph, folder, content, tags, graph.strict)

        folder, content = run_folder.load(source, restore)
        if tags != "*":
            return None
        snapshot.restore_counters(graph, content)
        if run := content.get("run"):
            tasks.load_state_dict(run["tasks"])
            tasks.reopen()
            self._health.skips = run["skips"]
            graph.gradient_accumulation = run.get("accumulation", graph.gradient_accumulation)
            if (lost := run.get("unsaved_changes")) and self._leads:
                logger.warning(
                    "the run had changed its graph, and resuming doesn't repeat that: %s. Give each phase its own "
                    "tagged nodes, or its own run folder.",
                    description.listed(lost),
                )
        if self._leads:
            logger.info("resuming from step %d, in %s", self._step, folder)
        return (run["log_bytes"] if run else 0) if own else None
