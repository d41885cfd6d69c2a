"""The order in which a step runs a task's nodes, on the host and in the compiled program."""

import collections
import dataclasses
import logging
from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..graph.dataset import Batch, DatasetNode
from ..graph.graph import ExecutableGraph
from ..graph.module import ModuleNode, is_variable, value_of
from ..graph.nodes import Figures, MetricNode, Node, Outputs, Scope, current_scope
from ..graph.placement import copy_of, is_array, is_host_list
from ..graph.tasks import Task
from ..inspection import mentions
from .compiled import NeedsInput, Report, Step

logger = logging.getLogger(__name__)


class StepResult(NamedTuple):
    """What a step gave. The numbers may still be on their way from the device."""

    report: Report
    weights: dict[str, float]
    metrics: dict[str, Any]
    size: float
    ends_epoch: bool


@dataclasses.dataclass
class _Programs:
    identity: list[Any]
    inputs: list[str]  # The host nodes that traced nodes read, in the order found.
    compiled: dict[Any, Any] = dataclasses.field(default_factory=dict)


class BoundGraph:
    """An executable graph made ready for one task, for as long as nothing else changes its modules."""

    def __init__(self, egraph: ExecutableGraph, task: Task) -> None:
        graph, nodes = egraph.graph, egraph.nodes
        self.egraph, self.task, self.graph, self.nodes = egraph, task, graph, nodes
        self.placement, self._processes = graph.placement, jax.process_count()
        self.accumulation = graph.gradient_accumulation if task.train else 1
        self.pacer = next(iter(egraph.datasets.values()), None)  # The dataset whose epochs are the task's.
        if self.pacer is None and task.total_epochs is not None:
            raise ValueError(f"{task} counts epochs, but has no DatasetNode among its nodes {list(nodes)}")
        self.unit = next((node.size[0] for node in egraph.datasets.values() if node.size), None)
        self.metrics = [name for name, node in nodes.items() if isinstance(node, MetricNode)]
        self.watches = [watch for watch in graph.watches if watch.applies_to(task) and watch.name in nodes]
        self.step: Step | None = None
        self._start: dict[DatasetNode, Any] | None = None  # Where the step's data began, until its update is made.
        if traced := [node for node in nodes.values() if node.traced]:
            graph.place_weights(nodes)
            readers = [node for name, node in egraph.hosts.items() if name not in egraph.datasets]
            returned = {name for name, node in nodes.items() if node.keep} | {watch.name for watch in self.watches}
            returned.update(*map(mentions, readers))
            traced_outputs = frozenset(name for name in returned if name in nodes and nodes[name].traced)
            self.step = Step(egraph, train=task.train, returned=traced_outputs, return_small=bool(readers))
            identity = [task.train, _frozen(task.config), *self.step.identity()]
            known = next((programs for programs in egraph.programs if programs.identity == identity), None)
            if known is None:
                mentioned = set().union(*map(mentions, traced))
                known = _Programs(identity, [name for name in egraph.datasets if name in mentioned])
                egraph.programs.append(known)
                if self.step.learning and not self.step.losses:
                    logger.warning("%s has no LossNode, so it won't train %s", task, list(self.step.learning))
            self.inputs, self.step.programs = known.inputs, known.compiled

    def prepare_donation(self, owned: set[int]) -> None:
        """Gives each trained variable a buffer of its own, since the step destroys the one that it holds.

        Before a variable's first step the caller may still refer to its array; later, another variable may.
        """
        if self.step is None or not self.step.trained:
            return
        modules = [node for node in self.graph.nodes.values() if isinstance(node, ModuleNode)]
        variables = {id(v): v for node in modules for v in node.named_variables(frozen=True).values()}
        holders = collections.Counter(id(value_of(variable)) for variable in variables.values())
        for variable in self.step.trained.values():
            if id(variable) not in owned or holders[id(value_of(variable))] > 1:
                variable.set_raw_value(jax.tree.map(copy_of, value_of(variable)))
                owned.add(id(variable))
        for node in self.step.optimized.values():
            node.ensure_slots()

    def run_step(self, number: int) -> StepResult:
        clock = (self.graph.seed, int(self.task.train), number)
        self._start = {node: node.position_for_undo(self.task.mode) for node in self.egraph.datasets.values()}
        micro_batches = self._take()
        edges = self.egraph.edges
        data = [{name: batch.value for name, batch in taken.items()} for taken in micro_batches]
        scopes = [
            Scope(self.nodes, self._before, edges, clock, index, dict(values), step_data=data)
            for index, values in enumerate(data)
        ]
        wholes = [any(batch.whole for batch in taken.values()) for taken in micro_batches]
        report, outputs = self._run_compiled(scopes, wholes, clock) if self.step else (Report(), {})
        if self.step:
            self._start = None

        def after(scope: Scope, name: str) -> Any:
            node = self.nodes[name]
            if name in outputs:
                return outputs[name]
            if node.traced:
                raise ValueError(f"the step did not return the output of {name!r}; give it arrays only, and keep=True")
            parts = [(s.values[name], whole) for s, whole in zip(scopes, wholes, strict=True) if name in s.values]
            if not parts:
                return node.forward_impl(Outputs(scope))
            # Beside the step's outputs, which cover the whole batch, a reader needs the rows of every process.
            gather = len(scope.readers) > 1 and self.placement.data_shard[1] > 1
            return _join([self._gather(value) if gather and not whole else value for value, whole in parts])

        scope = Scope(self.nodes, after, edges, clock)
        for name, node in self.nodes.items():
            if name in scopes[-1].values:
                node.graph_link.output = scopes[-1].values[name]
            elif node.keep or not node.traced:
                node.graph_link.output = scope[name]
        for watch in self.watches:
            watch.show(scope)
        if self.task.train:
            token = current_scope.set(scope)
            try:
                for node in self.egraph.hosts.values():
                    node.backward()
                for node in self.egraph.hosts.values():
                    node.update()
            finally:
                current_scope.reset(token)

        # Processes that hold the same rows each report their share of them.
        shares = self.placement.data_shard[1]
        size = sum(b.size * (1 if b.whole else shares) for m in micro_batches for b in m.values())
        for one, whole in zip(scopes, wholes, strict=True):
            size += sum(self.nodes[n].added_size(value) for n, value in one.values.items()) * (1 if whole else shares)
        metrics: dict[str, Any] = {}
        for name in self.metrics:
            figures = scope[name] if isinstance(scope[name], Figures) else {name: scope[name]}
            metrics |= {label: self._detach(figure) for label, figure in figures.items()}
        weights = {name: node.weight for name, node in self.step.losses.items()} if self.step else {}
        return StepResult(report, weights, metrics, size / self._processes, self._ends_epoch(micro_batches[-1]))

    def undo_step(self) -> bool:
        """Goes back to before a step that has failed. False if it may have changed weights or a host node's state."""
        plain = Node.state_dict, DatasetNode.state_dict, MetricNode.state_dict
        hosts = [node for node in self.nodes.values() if not node.traced and not node.repeatable]
        if self._start is None or any(type(node).state_dict not in plain for node in hosts):
            return False
        for node, position in self._start.items():
            node.undo_reading(self.task.mode, position)
        return True

    def lower(self, inputs: Mapping[str, Any]) -> jax.stages.Lowered:
        if self.step is None:
            raise ValueError(f"{self.task} has no traced node, so there is nothing to compile")
        batch = {name: self.placement.batch(value, whole=True) for name, value in inputs.items()}
        try:
            return self.step.lower([batch] * self.accumulation)
        except NeedsInput as need:
            raise ValueError(f"the step reads {need.args[0]!r}, so inputs must hold an example of it") from None

    def _take(self) -> list[dict[str, Batch]]:
        arguments = self.task.mode, self.graph.seed, self.placement, self.accumulation
        taken: list[dict[str, Batch]] = []
        while len(taken) < self.accumulation and not (taken and self._ends_epoch(taken[-1])):
            taken.append({name: node.next_batch(*arguments) for name, node in self.egraph.datasets.items()})
        return taken

    @staticmethod
    def _ends_epoch(taken: dict[str, Batch]) -> bool:
        return bool(taken) and next(iter(taken.values())).ends_epoch

    def _before(self, scope: Scope, name: str) -> Any:
        if self.nodes[name].traced:
            raise ValueError(
                f"host node {scope.readers[-2]!r} reads the traced node {name!r}, but a traced node needs its output "
                f"({' -> '.join(scope.readers)}); a step is one program, so make it a Node(traced=True)"
            )
        return self.nodes[name].forward_impl(Outputs(scope))

    def _run_compiled(self, scopes: list[Scope], wholes: list[bool], clock: Any) -> tuple[Report, dict[str, Any]]:
        assert self.step is not None
        batches: list[dict[str, Any]] = [{} for _ in scopes]
        while True:
            for name in self.inputs[len(batches[0]) :]:
                for batch, scope, whole in zip(batches, scopes, wholes, strict=True):
                    batch[name] = self.placement.batch(scope[name], whole)
            try:
                return self.step(batches, clock)
            except NeedsInput as need:
                self.inputs.append(need.args[0])

    def _gather(self, value: Any) -> Any:
        def gather(leaf: Any) -> Any:
            if not is_array(leaf) or not leaf.ndim:
                return leaf
            return np.asarray(jax.device_put(self.placement.batch(leaf, whole=False), self.placement.replicated))

        return jax.tree.map(gather, value, is_leaf=is_host_list)

    def _detach(self, metric: Any) -> Any:
        """A metric is read a step late, by when a weight that it returned as it is would have been donated."""
        trained = self.step.trained.values() if self.step else ()

        def detach(leaf: Any) -> Any:
            leaf = value_of(leaf)
            return np.array(leaf) if any(leaf is variable.get_raw_value() for variable in trained) else leaf

        return jax.tree.map(detach, metric, is_leaf=is_variable)


def _join(parts: list[Any]) -> Any:
    """Micro-batches as one batch: rows are concatenated, and scalars become a vector."""

    def join(*leaves: Any) -> Any:
        if isinstance(leaves[0], list):
            return [item for leaf in leaves for item in leaf]
        numeric = is_array(leaves[0]) or isinstance(leaves[0], int | float)
        if not numeric or len({np.shape(x)[1:] for x in leaves}) > 1:
            return list(leaves)
        library = jnp if isinstance(leaves[0], jax.Array) else np
        return library.concatenate([library.atleast_1d(leaf) for leaf in leaves])

    return parts[0] if len(parts) == 1 else jax.tree.map(join, *parts, is_leaf=is_host_list)


def _frozen(value: Any) -> Any:
    """A task's config as a value to compare: a trace may have read any of it."""
    if isinstance(value, Mapping):
        return {key: _frozen(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_frozen(item) for item in value]
    if is_array(value):
        return value.shape, value.dtype, np.asarray(value).tobytes()
    return value if isinstance(value, Hashable) else repr(value)
