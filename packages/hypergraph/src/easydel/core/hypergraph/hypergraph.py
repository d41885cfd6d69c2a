"""The ways to run a graph, to save it and to load it."""

import contextlib
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from .arguments import PathLike, Tags, local_path, parse_tags
from .checkpoint import run_folder, snapshot
from .checkpoint.writer import Writer
from .graph.graph import Graph
from .graph.nodes import current_scope
from .graph.placement import Placement
from .graph.tasks import Action, Repeat, Task
from .launch import cluster
from .launch.launcher import ElasticLauncher
from .launch.lock import lock_run_folder
from .launch.transport import call_in_workers
from .run_options import RunOptions
from .runner import Runner
from .signals import spare_compiler_at_exit
from .step.bound import BoundGraph
from .tracking.sources import copy_sources
from .tracking.trackers import Line, Tracker


class HyperGraph(Graph):
    """Holds named, tagged nodes; each task runs those that its tags select.

    Args:
        autocast_enabled, autocast_dtype, grad_scaler: As for `init_autocast`.
        mesh: Steps run under it. Weights that are on it keep their shardings, and optimizer state follows them.
        batch_spec: How batches are split over the mesh; by default their rows, over all its axes.
        compiler_options: XLA's options for every step, as `jax.jit` takes them.

    `resume_from`, `resume_tags`, `strict`, `save_to` and `save_tags` are the defaults for loading and saving.
    `compiler` turns each lowered step into a program; one of your own may hand over what it has compiled ahead.
    `dry_run` turns saving off, and `verbose` shows progress. `interrupted` is the number of the signal that stopped
    the last run, True if the stop event did, the cause if `stop` or the time limit did, and otherwise None.
    """

    _launcher = ElasticLauncher()
    _entrypoints: tuple[Path, ...] = ()
    _runner: Runner | None = None
    _last_run: dict[str, Any] | None = None  # Its progress, so that a checkpoint saved afterwards resumes it.

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "placement": Placement(None), "_launcher": ElasticLauncher(), "launchers": {}}

    def backup_source_files(self, entrypoint: PathLike) -> None:
        """Copies the script and the Python files around it to `source/` in the run folder, now or when there is one."""
        if not isinstance(entrypoint, str | os.PathLike) or not Path(entrypoint).is_file():
            raise ValueError(f"entrypoint must be a source file, such as __file__; {entrypoint!r} is not")
        self._entrypoints += (Path(entrypoint).resolve(),)
        self._back_up_sources()

    # Running

    @property
    def launcher(self) -> ElasticLauncher:
        """The launcher of the current or the last run; before any, one for this process."""
        return self._launcher

    def run(
        self,
        tasks: Any,
        devices: Any = "auto",
        run_id: str = "none",
        out_dir: PathLike | None = None,
        resume_from: PathLike | None = None,
        seed: int = 0,
        *,
        launcher: ElasticLauncher | None = None,
        save_steps: int | None = None,
        save_total_limit: int | None = None,
        log_steps: int = 1,
        fingerprint: Mapping[str, Any] | None = None,
        wandb: bool | Mapping[str, Any] | None = None,
        trackers: Sequence[Tracker] = (),
        save_interval_minutes: float | None = None,
        weight_limit: float | None = None,
        check_fingerprint: Callable[[Path, Any], None] | None = None,
        after_step: Callable[[Line], object] | None = None,
        after_save: Callable[[int, Path], object] | None = None,
        before_compile: Callable[[Task, jax.stages.Lowered], object] | None = None,
        saves_per_epoch: int | None = None,
        time_limit: float | None = None,
        **launch_options: Any,
    ) -> list[Any]:
        """Runs a task or a list of tasks, repeats and callables, and returns that list.

        Args:
            out_dir: The run folder. It is locked, resumed from its newest whole checkpoint, and saved to every
                `save_steps` training steps and at the end. `save_total_limit` checkpoints are kept.
            save_interval_minutes: After this long with no checkpoint, one is saved that stays until the next.
            saves_per_epoch: Checkpoints in each epoch too, evenly spaced, the last at its end.
            time_limit: Seconds after which the run saves and stops, though never before its first training step.
            weight_limit: A run with a trained weight beyond it, or that ends on a skipped step, has diverged.
            resume_from: A checkpoint or run folder to start from.
            fingerprint: JSON values that define the run; resuming with different ones is refused.
            check_fingerprint: Replaces that comparison. It gets a checkpoint and its fingerprint, and may raise.
            wandb: True, or the arguments of `wandb.init`, to log to Weights & Biases.
            trackers: Each gets the lines of `metrics.jsonl`, with a run folder or without.
            after_step: Gets the figures of each training step, in every process. The next step waits for it.
            after_save: Gets the step and the path of each numbered checkpoint once it is whole, in every process.
            before_compile: Gets a task and its lowered step, each time that one is about to be compiled.
            devices, run_id, launch_options: The arguments of an `ElasticLauncher`, in place of `launcher`.
        """
        if isinstance(devices, ElasticLauncher):
            launcher, devices = devices, "auto"
        if launcher is None:
            launcher = ElasticLauncher(devices, run_id, **launch_options)
        elif launch_options or devices != "auto":
            raise ValueError(f"with a launcher, give {sorted(launch_options) or 'devices'} to the launcher, not to run")
        resume_from = resume_from or self.resume_from
        source = None if resume_from is None else local_path("resume_from", resume_from).resolve()
        settings = source, seed, save_steps, save_total_limit, log_steps, fingerprint, wandb, trackers
        folder = None if out_dir is None else local_path("out_dir", out_dir).resolve()
        functions = check_fingerprint, after_step, after_save, before_compile
        options = RunOptions(
            folder, *settings, save_interval_minutes, weight_limit, *functions, saves_per_epoch, time_limit
        )
        program = self._program(tasks, launcher)
        listed = [item for item in program.walk() if isinstance(item, Task) and not isinstance(item, Action)]
        self.tasks = {task.name or str(index): task for index, task in enumerate(listed)}
        self.launchers[launcher.run_id if run_id == "none" else run_id] = launcher
        if launcher.needs_workers:
            self._run_in_workers(program, launcher, options)
        else:
            launcher.join()
            with contextlib.nullcontext() if out_dir is None else lock_run_folder(out_dir):
                self._execute(program, launcher, options)
        return program.tasks

    def exec_tasks(self, tasks: Any, launcher: ElasticLauncher | None = None) -> list[Any]:
        """Runs tasks with no run folder, and returns them. A callable in a task list may use it too."""
        if self._runner is None:
            return self.run(tasks, launcher=launcher, seed=self.seed)
        program = self._program(tasks, self._launcher)
        self._runner.run_nested(program)
        return program.tasks

    def stop(self, cause: str = "a call of stop") -> None:
        """Has the run save and stop before its next step. Unlike after `end_task`, it can be resumed."""
        if self._runner is None:
            raise ValueError("nothing is running; call stop from a node, a hook or after_step")
        self._runner.requests.cause = self._runner.requests.cause or cause

    def lower(self, task: Task, inputs: Mapping[str, Any]) -> jax.stages.Lowered:
        """The task's step, lowered and not run. `inputs` gives a micro-batch for each host node that it reads.

        Weights and inputs may be `jax.ShapeDtypeStruct`, so this works for a model that is too large to load.
        """
        with self.running(task):
            return BoundGraph(self.select_for(task), task).lower(inputs)

    # Checkpoints

    def save_checkpoint(self, save_to: PathLike | None = None, tags: Tags = "*") -> str:
        """Saves the nodes that `tags` selects, by default in the run folder, and returns the checkpoint's path."""
        tags = self.save_tags if tags == "*" else tags
        self.selected(tags, required=True)
        step, numbered = self.global_counters.steps.train, False
        if save_to := save_to or self.save_to:
            folder = local_path("save_to", save_to)
        elif self.out_dir is None:
            raise ValueError("there is nowhere to save: pass save_to, or run with an out_dir")
        elif numbered := self._runner is not None and tags == "*" and current_scope.get() is None:
            folder = self.out_dir / "checkpoints" / str(step)
        else:  # A run can't go on from this one, so it stays apart from those that it can.
            label = "-".join(parse_tags(tags.replace("/", ",") if isinstance(tags, str) else tags))
            folder = self.out_dir / "saved" / f"{step}-{label.replace('*', 'all')}"
        if self._runner:
            self._runner.save(None if numbered else folder, tags)
            self._runner.saver.writer.wait()
        elif not self.dry_run:
            writer = Writer()
            writer.write(folder, *snapshot.capture(self, tags, self._last_run))
            writer.wait()
        cluster.exchange([0])()  # The path is good on every process once the first has finished.
        return str(folder)

    def load_checkpoint(
        self, resume_from: PathLike | None = None, strict: bool = False, tags: Tags = "*"
    ) -> str | None:
        """Loads the nodes that `tags` selects from a checkpoint, or a run folder's newest, and returns its path.

        A missing checkpoint or a mismatch raises if `strict`, and otherwise warns. Outside a run, loading all nodes
        also loads the counters.
        """
        path, strict = resume_from or self.resume_from, strict or self.strict
        tags = self.resume_tags if tags == "*" else tags
        self.selected(tags, required=True)
        if self._runner:
            self._runner.saver.writer.wait()
        try:
            if path is None:
                raise run_folder.MissingCheckpoint("no checkpoint was named: resume_from is None")
            restore = functools.partial(snapshot.restore_nodes, self, tags=tags, strict=strict)
            folder, content = run_folder.load(local_path("resume_from", path), restore)
        except run_folder.MissingCheckpoint as error:
            if strict:
                raise
            self.logger.warning("%s, so nothing was loaded", error)
            return None
        if self._runner is None and tags == "*":
            snapshot.restore_counters(self, content)
            self._last_run = content["run"]
        return str(folder)

    def _program(self, tasks: Any, launcher: ElasticLauncher) -> Repeat:
        if not isinstance(launcher, ElasticLauncher):
            raise ValueError(f"launcher must be an ElasticLauncher, not {launcher!r}")
        program = Repeat(tasks, 1)
        may_change = False
        for item in program.walk():
            item.hypergraph = self
            may_change |= isinstance(item, Action)
            if isinstance(item, Task) and not may_change:
                self.select_for(item)  # A mistake in the last task shouldn't wait for the first to finish.
        return program

    def _execute(self, program: Repeat, launcher: ElasticLauncher, options: RunOptions) -> None:
        if self._runner:
            raise ValueError("this graph is already running; from inside a run, use exec_tasks")
        mesh, devices = self.mesh, launcher.select_devices()
        if mesh is not None and launcher.devices != "auto" and set(devices) != set(mesh.devices.flat):
            raise ValueError(f"devices={launcher.devices!r} are not those of the graph's mesh; leave devices out")
        if mesh is None and devices != jax.devices()[:1]:
            mesh = Mesh(np.array(devices), ("dp",))
        if mesh != self.placement.mesh:
            self.placement = Placement(mesh, self.batch_spec)
        self._launcher, self.seed, self.out_dir, self.interrupted = launcher, options.seed, options.out_dir, None
        self._runner, self._last_run = Runner(self, program, options), None
        try:
            self._last_run = self._runner.run(on_start=self._back_up_sources)
        except BaseException as error:
            cluster.run_failed.set()
            if isinstance(error, KeyboardInterrupt):
                spare_compiler_at_exit(devices[0].client)
            raise
        finally:
            self._runner = None

    def _run_in_workers(self, program: Repeat, launcher: ElasticLauncher, options: RunOptions) -> None:
        if self.mesh is not None:
            raise ValueError(
                "a mesh belongs to the process that made it, so this graph can't be sent to workers; start the script "
                "with ElasticLauncher.launch, and build the mesh after ElasticLauncher.join"
            )

        def outcome() -> tuple[Any, ...]:
            states = {uid: node.state_dict() for uid, node in self.nodes.items()}
            scaler = self.grad_scaler and self.grad_scaler.state_dict()
            return states, self._last_run, self.global_counters, scaler, self.interrupted

        work = functools.partial(self._execute, program, launcher, options)
        code, result = call_in_workers(launcher, options.out_dir, work, outcome)
        self._launcher, self.out_dir = launcher, options.out_dir
        if result is None:  # A signal came before the first step.
            self.interrupted = code - 128
            return
        states, run, self.global_counters, scaler, self.interrupted = result
        for uid in states.keys() & self.nodes.keys():
            self.nodes[uid].load_state_dict(states[uid])
        self._last_run = run
        program.load_state_dict(run["tasks"])
        if self.grad_scaler:
            self.grad_scaler.load_state_dict(scaler)
        if self.interrupted:
            advice = "Run the same command again to resume." if options.out_dir else "Nothing is saved."
            self.logger.warning("the workers stopped after step %d. %s", self.global_counters.steps.train, advice)

    def _back_up_sources(self) -> None:
        if self.out_dir and self._entrypoints and jax.process_index() == 0:
            first, step = self.out_dir / "source", self.global_counters.steps.train
            copy_sources(self._entrypoints, Path(f"{first}-{step}") if step and first.exists() else first)
