"""The graph: its nodes and settings, and the ways to run, save and load it."""

from __future__ import annotations

import contextlib
import difflib
import logging
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from . import cluster, run_folder, snapshot
from .arguments import EVERY, Tags, local_path, parse_tags, parse_uid, selects, whole_number
from .checkpoint import Writer
from .executable import BoundGraph, ExecutableGraph
from .launcher import ElasticLauncher
from .module import ModuleNode, value_of
from .nodes import LossNode, MetricNode, Node, current_scope
from .placement import Placement, exchange
from .precision import GradScaler, compute_dtype
from .reporting import Watch
from .runner import Runner, RunOptions
from .tasks import Action, GlobalCounters, Repeat, Task
from .transport import run_in_workers

AnyNode = TypeVar("AnyNode", bound=Node)
PathLike = str | os.PathLike[str]


class HyperGraph:
    """Holds named, tagged nodes; each task runs those that its tags select.

    Args:
        autocast_enabled, autocast_dtype, grad_scaler: As for `init_autocast`.
        mesh: Steps run under it. Weights that are on it keep their shardings, and optimizer state follows them.
        batch_spec: How batches are split over the mesh; by default their rows, over all its axes.
        compiler_options: XLA's options for every step, as `jax.jit` takes them.

    `resume_from`, `resume_tags`, `strict`, `save_to` and `save_tags` are the defaults for loading and saving.
    `dry_run` turns saving off, and `verbose` shows progress. `interrupted` is the number of the signal that stopped
    the last run, True if the stop event did, and otherwise None.
    """

    def __init__(
        self,
        autocast_enabled: bool = False,
        autocast_dtype: Any = None,
        grad_scaler: bool | GradScaler | None = None,
        *,
        mesh: Mesh | None = None,
        batch_spec: PartitionSpec | None = None,
        compiler_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.nodes: dict[str, Node] = {}
        self.tasks: dict[str, Task] = {}
        self.launchers: dict[str, ElasticLauncher] = {}
        self.global_counters = GlobalCounters()
        self.resume_from: PathLike | None = None
        self.save_to: PathLike | None = None
        self.resume_tags: Tags = "*"
        self.save_tags: Tags = "*"
        self.strict, self.dry_run, self.verbose = False, False, True
        self.logger = logging.getLogger(__package__)
        self.mesh, self.batch_spec = mesh, batch_spec
        self.compiler_options = dict(compiler_options or {})
        self.gradient_accumulation = 1
        self.out_dir: Path | None = None
        self.interrupted: int | bool | None = None
        self.init_autocast(autocast_enabled, autocast_dtype, grad_scaler)
        self._launcher = ElasticLauncher()
        self._placement = Placement(mesh, batch_spec)
        self._egraphs: dict[tuple[str, ...], ExecutableGraph] = {}
        self._watches: list[Watch] = []
        self._entrypoints: list[Path] = []
        self._task_stack: list[Task] = []
        self._runner: Runner | None = None
        self._last_run: dict[str, Any] | None = None  # Its progress, so that a checkpoint saved afterwards resumes it.
        self._seed = 0

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_placement": Placement(None), "_launcher": ElasticLauncher(), "launchers": {}}

    # Nodes

    def add(self, name: str, node: AnyNode, tags: Tags = "*") -> AnyNode:
        """Adds `node` under the uid `"<tags>/<name>"`, and returns it."""
        if not isinstance(name, str) or not name.strip() or set(name) & set("/*"):
            raise ValueError(f"a node's name must be text with no '/' or '*' in it, not {name!r}")
        if not isinstance(node, Node):
            raise ValueError(f"{name!r} must be a Node, not {type(node).__name__}; a Flax module goes in a ModuleNode")
        if name == "step" and isinstance(node, LossNode | MetricNode):
            raise ValueError("the logs keep 'step' for the step's number; give this loss or metric another name")
        uid = f"{','.join(parse_tags(tags))}/{name}"
        if any(selects(uid, other) for other in self.nodes):
            raise ValueError(f"the graph already has a node {uid!r}; remove it, or choose another name or tag")
        for hook in ("backward", "update") if node.traced else ():
            if getattr(type(node), hook) is not getattr(Node, hook):
                raise ValueError(
                    f"{uid!r} overrides {hook}, but it is traced, and the compiled step calls no Python; move that "
                    "code to a host Node, or into the optimizer"
                )
        node._graph, node._uid = self, uid
        self.nodes[uid] = node
        return node

    def remove(self, query: Tags) -> None:
        """Removes the nodes that a uid or tags select. Nodes tagged `"*"` go only by their uid or by `"*"`."""
        uids = self._select(query)
        if not (isinstance(query, str) and "/" in query) and parse_tags(query) != EVERY:
            uids = tuple(uid for uid in uids if not uid.startswith("*/"))
        if not uids:
            raise self._nothing_selected(f"the query {query!r}")
        for uid in uids:
            del self.nodes[uid]
        self._egraphs = {key: egraph for key, egraph in self._egraphs.items() if not set(key) & set(uids)}

    def __getitem__(self, uid: str) -> Any:
        """The node `"tag1,tag2/name"` or `"*/name"`. A bare name will do if only one node has it."""
        if isinstance(uid, str) and uid in self.nodes:
            return self.nodes[uid]
        bare = isinstance(uid, str) and "/" not in uid
        wanted = None if bare else parse_uid(uid)
        found = [key for key in self.nodes if (key.endswith(f"/{uid}") if bare else parse_uid(key) == wanted)]
        if len(found) != 1:
            near = found or difflib.get_close_matches(uid, self.nodes, cutoff=0.5) or list(self.nodes)
            raise ValueError(f"{uid!r} is not the uid of a node; the nearest are {near}")
        return self.nodes[found[0]]

    def __contains__(self, uid: str) -> bool:
        return isinstance(uid, str) and "/" in uid and bool(self._select(uid))

    @property
    def edges(self) -> dict[str, set[str]]:
        """For each node's uid, the uids that it has read so far."""
        edges: dict[str, set[str]] = {}
        for egraph in self._egraphs.values():
            for reader, read in egraph._edges:
                edges.setdefault(egraph.uids[reader], set()).add(egraph.uids[read])
        return edges

    def select_nodes(self, *query: Tags) -> list[Node]:
        """The nodes that any of the queries selects. Bare tags count together, as a task's do."""
        tags = [part for part in query if isinstance(part, str) and "/" not in part]
        queries = [*(part for part in query if part not in tags), *([",".join(tags)] if tags else [])] or ["*"]
        uids = {uid for part in queries for uid in self._select(part, required=True)}
        return [node for uid, node in self.nodes.items() if uid in uids]

    def select_egraph(self, query: Tags) -> ExecutableGraph:
        """The nodes of a task with these tags or, for a uid, that node and what it reads."""
        uids = self._select(query, required=True)
        if isinstance(query, str) and "/" in query:
            tags, name = parse_uid(query)
            peers = self._select(tags) if "*" not in tags else tuple(uid for uid in self.nodes if uid.startswith("*/"))
            uids = self._egraph(peers)._narrowed(name)
        return self._egraph(uids)

    # Settings

    def set_gradient_accumulate(self, every: int = 1) -> None:
        """Makes a training step one update over `every` micro-batches."""
        self.gradient_accumulation = whole_number("every", every)

    def init_autocast(
        self, autocast_enabled: bool = True, autocast_dtype: Any = None, grad_scaler: bool | GradScaler | None = None
    ) -> None:
        """Runs modules in `autocast_dtype` (bfloat16 by default). Unless told, only float16 gets a loss scale."""
        self.autocast_dtype = compute_dtype(autocast_dtype)
        self._autocast = bool(autocast_enabled)
        self.init_grad_scaler(
            self._autocast and self.autocast_dtype == np.float16 if grad_scaler is None else grad_scaler
        )

    def init_grad_scaler(
        self,
        grad_scaler: bool | GradScaler = False,
        *,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        """Uses the given scaler, a new one with these settings (True), or none (False)."""
        if not isinstance(grad_scaler, bool | GradScaler):
            raise ValueError(f"grad_scaler must be True, False or a GradScaler, not {grad_scaler!r}")
        described = GradScaler(init_scale, growth_factor, backoff_factor, growth_interval, enabled)
        if grad_scaler is True:
            grad_scaler = described
        elif vars(described) != vars(GradScaler()):
            if grad_scaler:
                raise ValueError("init_grad_scaler takes a GradScaler or the settings of a new one, not both")
            if enabled:
                self.logger.warning("there is no grad scaler, so its settings are unused; pass True first to have one")
        self.grad_scaler: GradScaler | None = grad_scaler or None

    def is_autocast_enabled(self) -> bool:
        return self._autocast

    def is_grad_scaler_enabled(self) -> bool:
        return self.grad_scaler is not None and self.grad_scaler.enabled

    def print_forward_output(
        self,
        *nodenames: str,
        every: int = 1,
        total: int | None = None,
        tags: Tags = "*",
        train_only: bool = True,
        localrank0_only: bool = True,
    ) -> None:
        """Prints these nodes' outputs at each `every`-th step of tasks with `tags`, at most `total` times."""
        names = sorted({uid.split("/")[1] for uid in self.nodes})
        if not nodenames or any(name not in names for name in nodenames):
            raise ValueError(f"print_forward_output takes names from {names}, not {list(nodenames)}")
        settings = whole_number("every", every), total if total is None else whole_number("total", total, minimum=0)
        self._watches += [Watch(name, *settings, parse_tags(tags), train_only, localrank0_only) for name in nodenames]

    def backup_source_files(self, entrypoint: PathLike) -> None:
        """Copies the script and the Python files around it to `source/` in the run folder, now or when there is one."""
        if not isinstance(entrypoint, str | os.PathLike) or not Path(entrypoint).is_file():
            raise ValueError(f"entrypoint must be a source file, such as __file__; {entrypoint!r} is not")
        self._entrypoints.append(Path(entrypoint).resolve())
        self._back_up_sources()

    # Running

    @property
    def launcher(self) -> ElasticLauncher:
        """The launcher of the current or the last run; before any, one for this process."""
        return self._launcher

    @property
    def data_shard(self) -> tuple[int, int]:
        """`(index, count)`: which share of a batch's rows this process supplies."""
        return self._placement.data_shard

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
        **launch_options: Any,
    ) -> list[Any]:
        """Runs a task or a list of tasks, repeats and callables, and returns that list.

        Args:
            out_dir: The run folder. It is locked, resumed from its newest whole checkpoint, and saved to every
                `save_steps` training steps and at the end. `save_total_limit` checkpoints are kept.
            resume_from: A checkpoint or run folder to start from.
            fingerprint: JSON values that define the run; resuming with different ones is refused.
            wandb: True, or the arguments of `wandb.init`, to log to Weights & Biases.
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
        settings = source, seed, save_steps, save_total_limit, log_steps, fingerprint, wandb
        options = RunOptions(None if out_dir is None else local_path("out_dir", out_dir).resolve(), *settings)
        program = self._program(tasks, launcher)
        listed = [item for item in program._walk() if isinstance(item, Task) and not isinstance(item, Action)]
        self.tasks = {task.name or str(index): task for index, task in enumerate(listed)}
        self.launchers[launcher.run_id if run_id == "none" else run_id] = launcher
        if launcher.needs_workers:
            run_in_workers(self, program, launcher, options)
            return program.tasks
        launcher.join()
        with contextlib.nullcontext() if out_dir is None else run_folder.lock_run_folder(out_dir):
            self._execute(program, launcher, options)
        return program.tasks

    def exec_tasks(self, tasks: Any, launcher: ElasticLauncher | None = None) -> list[Any]:
        """Runs tasks with no run folder, and returns them. A callable in a task list may use it too."""
        if self._runner is None:
            return self.run(tasks, launcher=launcher, seed=self._seed)
        program = self._program(tasks, self._launcher)
        program._reset()
        self._runner._run_tasks(program, nested=True)
        return program.tasks

    def end_task(self) -> None:
        """Ends the running training task after this step, and for good: resuming does not reopen it."""
        training = [task for task in self._task_stack if task.train] or self._task_stack
        if not training:
            raise ValueError("no task is running; call end_task from a node or from a task's `every`")
        training[-1].ended_early = True

    def lower(self, task: Task, inputs: Mapping[str, Any]) -> jax.stages.Lowered:
        """The task's step, lowered and not run. `inputs` gives a micro-batch for each host node that it reads.

        Weights and inputs may be `jax.ShapeDtypeStruct`, so this works for a model that is too large to load.
        """
        with self._running(task):
            return BoundGraph(self._select_for(task), task).lower(inputs)

    # Checkpoints

    def save_checkpoint(self, save_to: PathLike | None = None, tags: Tags = "*") -> str:
        """Saves the nodes that `tags` selects, by default in the run folder, and returns the checkpoint's path."""
        tags = self.save_tags if tags == "*" else tags
        self._select(tags, required=True)
        step, numbered = self.global_counters.steps.train, False
        if save_to := save_to or self.save_to:
            folder = local_path("save_to", save_to)
        elif self.out_dir is None:
            raise ValueError("there is nowhere to save: pass save_to, or run with an out_dir")
        elif numbered := self._runner is not None and tags == "*" and current_scope.get() is None:
            folder = self.out_dir / "checkpoints" / str(step)
        else:  # A run can't go on from this one, so it stays apart from those that it can.
            label = (
                "all"
                if tags == "*"
                else "-".join(parse_tags(tags.replace("/", ",") if isinstance(tags, str) else tags))
            )
            folder = self.out_dir / "saved" / f"{step}-{label.replace('*', 'all')}"
        if self._runner:
            self._runner.save(None if numbered else folder, tags)
            self._runner.writer.wait()
        elif not self.dry_run:
            writer = Writer()
            writer.write(folder, *snapshot.capture(self, tags))
            writer.wait()
        exchange([0])()  # The path is good on every process once the first has finished.
        return str(folder)

    def load_checkpoint(
        self, resume_from: PathLike | None = None, strict: bool = False, tags: Tags = "*"
    ) -> str | None:
        """Loads the nodes that `tags` selects from a checkpoint, or a run folder's newest, and returns its path.

        A missing checkpoint or a mismatch raises if `strict`, and otherwise warns. Outside a run, loading all nodes
        also loads the counters.
        """
        path, strict, tags = (
            resume_from or self.resume_from,
            strict or self.strict,
            self.resume_tags if tags == "*" else tags,
        )
        self._select(tags, required=True)
        if self._runner:
            self._runner.writer.wait()
        try:
            if path is None:
                raise run_folder.MissingCheckpoint("no checkpoint was named: resume_from is None")
            folder, content = run_folder.open_checkpoint(local_path("resume_from", path))
        except run_folder.MissingCheckpoint as error:
            if strict:
                raise
            self.logger.warning("%s, so nothing was loaded", error)
            return None
        snapshot.restore_nodes(self, folder, content, tags, strict)
        if self._runner is None and tags == "*":
            snapshot.restore_counters(self, content)
            self._last_run = content["run"]
        return str(folder)

    # For the rest of the package

    @property
    def _task(self) -> Task | None:
        return self._task_stack[-1] if self._task_stack else None

    @contextlib.contextmanager
    def _running(self, task: Task) -> Iterator[None]:
        self._task_stack.append(task)
        try:
            yield
        finally:
            self._task_stack.pop()

    def _select(self, query: Tags, required: bool = False) -> tuple[str, ...]:
        query = query if isinstance(query, str) else parse_tags(query)
        uids = tuple(uid for uid in self.nodes if selects(query, uid))
        if required and not uids:
            raise self._nothing_selected(f"the query {query!r}")
        return uids

    def _nothing_selected(self, subject: str) -> ValueError:
        return ValueError(f"{subject} selects no node; the graph has {list(self.nodes) or 'none'}")

    def _egraph(self, uids: tuple[str, ...]) -> ExecutableGraph:
        if uids not in self._egraphs:
            self._egraphs[uids] = ExecutableGraph(self, uids)
        return self._egraphs[uids]

    def _select_for(self, task: Task) -> ExecutableGraph:
        if isinstance(task.node, ExecutableGraph):
            return task.node
        if not (uids := self._select(task.tags)):
            raise self._nothing_selected(repr(task))
        if task.node is None:
            return self._egraph(uids)
        name = task.node._uid if isinstance(task.node, Node) else task.node
        return self._egraph(self._egraph(uids)._narrowed(name.rpartition("/")[2]))

    def _place(self, node: ModuleNode) -> None:
        for variable in node._variables(frozen=True).values():
            variable.set_raw_value(jax.tree.map(self._placement.weight, value_of(variable)))

    def _program(self, tasks: Any, launcher: ElasticLauncher) -> Repeat:
        if not isinstance(launcher, ElasticLauncher):
            raise ValueError(f"launcher must be an ElasticLauncher, not {launcher!r}")
        program = Repeat(tasks, 1)
        may_change = False
        for item in program._walk():
            item.hypergraph = self
            may_change |= isinstance(item, Action)
            if isinstance(item, Task) and not may_change:
                self._select_for(item)  # A mistake in the last task shouldn't wait for the first to finish.
        return program

    def _execute(self, program: Repeat, launcher: ElasticLauncher, options: RunOptions) -> None:
        if self._runner:
            raise ValueError("this graph is already running; from inside a run, use exec_tasks")
        mesh, devices = self.mesh, launcher.select_devices()
        if mesh is not None and launcher.devices != "auto" and set(devices) != set(mesh.devices.flat):
            raise ValueError(f"devices={launcher.devices!r} are not those of the graph's mesh; leave devices out")
        if mesh is None and devices != jax.devices()[:1]:
            mesh = Mesh(np.array(devices), ("dp",))
        if mesh != self._placement.mesh:
            self._placement = Placement(mesh, self.batch_spec)
        self._launcher, self._seed, self.out_dir, self.interrupted = launcher, options.seed, options.out_dir, None
        self._runner, self._last_run = Runner(self, program, options), None
        try:
            self._runner.run()
        except BaseException:
            cluster.note_failure()
            raise
        finally:
            self._runner = None

    def _back_up_sources(self) -> None:
        if self.out_dir and self._entrypoints and jax.process_index() == 0:
            first, step = self.out_dir / "source", self.global_counters.steps.train
            run_folder.copy_sources(
                self._entrypoints, first if not (step and first.exists()) else Path(f"{first}-{step}")
            )
