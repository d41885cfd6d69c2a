"""The graph: its nodes, the selections that tasks make of them, its settings and its counters."""

import contextlib
import difflib
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from ..arguments import EVERY, PathLike, Tags, parse_tags, parse_uid, selects, whole_number
from ..inspection import mentions
from ..launch.launcher import ElasticLauncher
from .dataset import DatasetNode
from .module import ModuleNode, value_of
from .nodes import GraphLink, LossNode, MetricNode, Node
from .placement import Placement
from .precision import GradScaler, compute_dtype
from .tasks import GlobalCounters, Task
from .watch import Watch

AnyNode = TypeVar("AnyNode", bound=Node)


class ExecutableGraph:
    """A selection of a graph's nodes, by name, with the programs compiled for it."""

    def __init__(self, graph: "Graph", uids: tuple[str, ...]) -> None:
        self.graph = graph
        self.uids: dict[str, str] = {}
        for uid in uids:
            if (other := self.uids.setdefault(uid.split("/")[1], uid)) != uid:
                raise ValueError(f"nodes {other!r} and {uid!r} share a name, so one task can't select both")
        self.nodes: dict[str, Node] = {name: graph.nodes[uid] for name, uid in self.uids.items()}
        first: dict[int, str] = {}
        for uid in uids:
            if (other := first.setdefault(id(graph.nodes[uid]), uid)) != uid:
                raise ValueError(f"{other!r} and {uid!r} are one node, which a task can select only once; make two")
        self.datasets = {name: node for name, node in self.nodes.items() if isinstance(node, DatasetNode)}
        self.hosts = {name: node for name, node in self.nodes.items() if not node.traced}
        self.edges: set[tuple[str, str]] = set()
        self.programs: list[Any] = []  # The step keeps them here, from task to task.

    def __getitem__(self, name: str) -> Node:
        if name not in self.nodes:
            raise ValueError(f"no node named {name!r} is selected; the nodes are {list(self.nodes)}")
        return self.nodes[name]

    def __contains__(self, name: str) -> bool:
        return name in self.nodes

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "programs": []}

    def narrowed(self, name: str) -> tuple[str, ...]:
        """The uids of the node `name` and of all that it reads."""
        found, waiting = {name}, [name]
        while waiting:
            reader = waiting.pop()
            reads = mentions(self[reader]) | {read for by, read in self.edges if by == reader}
            waiting += (reads & self.nodes.keys()) - found
            found.update(waiting)
        return tuple(uid for name, uid in self.uids.items() if name in found)


class Graph:
    """All of a `HyperGraph` that steps and checkpoints work on. That class describes the arguments."""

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
        self.logger = logging.getLogger("easydel.core.hypergraph")
        self.mesh, self.batch_spec = mesh, batch_spec
        self.compiler_options = dict(compiler_options or {})
        self.compiler: Callable[[jax.stages.Lowered], jax.stages.Compiled] = jax.stages.Lowered.compile
        self.gradient_accumulation = 1
        self.out_dir: Path | None = None
        self.interrupted: int | bool | str | None = None
        self.init_autocast(autocast_enabled, autocast_dtype, grad_scaler)
        self.seed = 0
        self.placement = Placement(mesh, batch_spec)
        self.watches: list[Watch] = []
        self._egraphs: dict[tuple[str, ...], ExecutableGraph] = {}
        self._task_stack: list[Task] = []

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
        node.graph_link = GraphLink(self, uid, node.graph_link.output)
        self.nodes[uid] = node
        return node

    def remove(self, query: Tags) -> None:
        """Removes the nodes that a uid or tags select. Nodes tagged `"*"` go only by their uid or by `"*"`."""
        uids = self.selected(query)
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
        return isinstance(uid, str) and "/" in uid and bool(self.selected(uid))

    @property
    def edges(self) -> dict[str, set[str]]:
        """For each node's uid, the uids that it has read so far."""
        edges: dict[str, set[str]] = {}
        for egraph in self._egraphs.values():
            for reader, read in egraph.edges:
                edges.setdefault(egraph.uids[reader], set()).add(egraph.uids[read])
        return edges

    def select_nodes(self, *query: Tags) -> list[Node]:
        """The nodes that any of the queries selects. Bare tags count together, as a task's do."""
        tags = [part for part in query if isinstance(part, str) and "/" not in part]
        queries = [*(part for part in query if part not in tags), *([",".join(tags)] if tags else [])] or ["*"]
        uids = {uid for part in queries for uid in self.selected(part, required=True)}
        return [node for uid, node in self.nodes.items() if uid in uids]

    def select_egraph(self, query: Tags) -> ExecutableGraph:
        """The nodes of a task with these tags or, for a uid, that node and what it reads."""
        uids = self.selected(query, required=True)
        if isinstance(query, str) and "/" in query:
            tags, name = parse_uid(query)
            peers = self.selected(tags) if "*" not in tags else tuple(uid for uid in self.nodes if uid.startswith("*/"))
            uids = self._egraph(peers).narrowed(name)
        return self._egraph(uids)

    def selected(self, query: Tags, required: bool = False) -> tuple[str, ...]:
        query = query if isinstance(query, str) else parse_tags(query)
        uids = tuple(uid for uid in self.nodes if selects(query, uid))
        if required and not uids:
            raise self._nothing_selected(f"the query {query!r}")
        return uids

    def select_for(self, task: Task) -> ExecutableGraph:
        if isinstance(task.node, ExecutableGraph):
            return task.node
        if not (uids := self.selected(task.tags)):
            raise self._nothing_selected(repr(task))
        return self._egraph(self._egraph(uids).narrowed(task.narrowed_to) if task.narrowed_to else uids)

    def _nothing_selected(self, subject: str) -> ValueError:
        return ValueError(f"{subject} selects no node; the graph has {list(self.nodes) or 'none'}")

    def _egraph(self, uids: tuple[str, ...]) -> ExecutableGraph:
        if uids not in self._egraphs:
            self._egraphs[uids] = ExecutableGraph(self, uids)
        return self._egraphs[uids]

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
        needed = self._autocast and self.autocast_dtype == np.float16
        self.init_grad_scaler(needed if grad_scaler is None else grad_scaler)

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
        self.watches += [Watch(name, *settings, parse_tags(tags), train_only, localrank0_only) for name in nodenames]

    # The running task

    @property
    def data_shard(self) -> tuple[int, int]:
        """`(index, count)`: which share of a batch's rows this process supplies."""
        return self.placement.data_shard

    def end_task(self) -> None:
        """Ends the running training task after this step, and for good: resuming does not reopen it."""
        training = [task for task in self._task_stack if task.train] or self._task_stack
        if not training:
            raise ValueError("no task is running; call end_task from a node or from a task's `every`")
        training[-1].ended_early = True

    @property
    def running_task(self) -> Task | None:
        return self._task_stack[-1] if self._task_stack else None

    @contextlib.contextmanager
    def running(self, task: Task) -> Iterator[None]:
        self._task_stack.append(task)
        try:
            yield
        finally:
            self._task_stack.pop()

    def place_weights(self, nodes: Mapping[str, Node]) -> None:
        for node in nodes.values():
            for variable in node.named_variables(frozen=True).values() if isinstance(node, ModuleNode) else ():
                variable.set_raw_value(jax.tree.map(self.placement.weight, value_of(variable)))
