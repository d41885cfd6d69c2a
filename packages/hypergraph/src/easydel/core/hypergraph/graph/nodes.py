"""The base node, losses and metrics."""

from __future__ import annotations

import contextvars
import dataclasses
import zlib
from collections.abc import Callable, Mapping
from typing import Any, Generic, TypeVar

import jax

from .tasks import Owner, Task

Forward = Callable[[Any, "Outputs"], Any]
T = TypeVar("T")
NOTHING: Any = object()


@dataclasses.dataclass
class Scope:
    """One evaluation of a task's nodes, each at most once: a micro-batch on the host, a trace, or a whole step."""

    nodes: Mapping[str, Node]
    compute: Callable[[Scope, str], Any]
    edges: set[tuple[str, str]]
    clock: Any  # (seed, 1 when training else 0, step from 1), traced in a trace
    micro_batch: Any = 0
    values: dict[str, Any] = dataclasses.field(default_factory=dict)
    readers: list[str] = dataclasses.field(default_factory=list)
    step_data: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # by micro-batch, then by dataset

    def __getitem__(self, name: str) -> Any:
        if name not in self.nodes:
            reader = f"node {self.readers[-1]!r}" if self.readers else "something"
            raise ValueError(f"{reader} reads {name!r}, which is not in this task; its nodes are {list(self.nodes)}")
        if name in self.readers:
            cycle = [*self.readers[self.readers.index(name) :], name]
            raise ValueError(f"these nodes read each other in a cycle: {' -> '.join(cycle)}")
        if self.readers:
            self.edges.add((self.readers[-1], name))
        if name not in self.values:
            self.readers.append(name)
            token = current_scope.set(self)
            try:
                self.values[name] = self.compute(self, name)
            finally:
                current_scope.reset(token)
                self.readers.pop()
        return self.values[name]

    def key(self, name: str) -> jax.Array:
        seed, mode, step = self.clock
        key = jax.random.fold_in(jax.random.key(seed), 2 * step + mode)
        return jax.random.fold_in(jax.random.fold_in(key, self.micro_batch), zlib.crc32(name.encode()) >> 1)


current_scope: contextvars.ContextVar[Scope | None] = contextvars.ContextVar("scope", default=None)


class Outputs:
    """The `x` that a node's forward receives: `x["name"]` is that node's output, and `"name" in x` works."""

    def __init__(self, scope: Scope, convert: Callable[[str, Any], Any] = lambda name, value: value) -> None:
        self._scope, self._convert = scope, convert

    def __getitem__(self, name: str) -> Any:
        return self._convert(name, self._scope[name])

    def __contains__(self, name: str) -> bool:
        return name in self._scope.nodes


class provided(Generic[T]):
    """A read-only property that a subclass may shadow with an attribute of its own."""

    def __init__(self, getter: Callable[[Any], T]) -> None:
        self._getter, self.__doc__ = getter, getter.__doc__

    def __get__(self, node: Any, owner: type | None = None) -> T:
        return self._getter(node) if node is not None else self  # type: ignore[return-value]


@dataclasses.dataclass
class GraphLink:
    """What the engine keeps on a node, under one name, which leaves all others to subclasses."""

    graph: Owner = None
    uid: str = "*/unnamed"
    output: Any = NOTHING


class Node:
    """A value computed once per step from other nodes' outputs.

    Pass `forward(node, x)` or override `forward_impl`. A node runs in Python unless `traced` puts it in the compiled
    step. `keep` makes the step return a traced node's output whether or not a host node reads it.
    """

    # Defaults live on the class, so a subclass need not call `__init__`.
    traced = False
    keep = False
    repeatable = False  # Whether a step that has failed can run again from the state that it left in this node.
    graph_link = GraphLink()
    _forward: Forward | None = None

    def __init__(self, forward: Forward | None = None, *, traced: bool | None = None, keep: bool = False) -> None:
        if forward is not None and not callable(forward):
            raise ValueError(f"forward must be a function of (node, x), not {forward!r}")
        self._forward = forward
        self.traced = self.traced if traced is None else traced
        self.keep = self.keep or keep

    @provided
    def uid(self) -> str:
        return self.graph_link.uid

    @provided
    def name(self) -> str:
        return self.graph_link.uid.split("/")[1]

    @provided
    def graph(self) -> Owner:
        if self.graph_link.graph is None:
            raise ValueError(f"this {type(self).__name__} is in no graph; add it with graph.add(name, node)")
        return self.graph_link.graph

    @provided
    def task(self) -> Task | None:
        """The running task."""
        return self._running_task()

    @provided
    def training(self) -> bool:
        return bool((task := self._running_task()) and task.train)

    @provided
    def config(self) -> dict[str, Any]:
        """The running task's `config`."""
        return task.config if (task := self._running_task()) else {}

    @provided
    def step(self) -> Any:
        """The number of this step among the run's training or evaluation steps, from 1. Traced in a traced node."""
        return self._scope().clock[2]

    @provided
    def key(self) -> jax.Array:
        """A random key that depends on the seed, the step, the micro-batch and this node's name alone."""
        return self._scope().key(self.graph_link.uid.split("/")[1])

    def key_of(self, micro_batch: int) -> jax.Array:
        """The `key` that it has in that micro-batch of this step."""
        return dataclasses.replace(self._scope(), micro_batch=micro_batch).key(self.graph_link.uid.split("/")[1])

    @provided
    def micro_batch(self) -> Any:
        """The number of this micro-batch in its step, from 0."""
        return self._scope().micro_batch

    def over_step(self, dataset: str) -> list[Any]:
        """For a host node that feeds the step: that dataset's batch in each of the step's micro-batches."""
        return [batches[dataset] for batches in self._scope().step_data]

    def forward(self) -> Any:
        """This node's output: of this step during one, else of the last."""
        scope = current_scope.get()
        if scope and (name := next((name for name, node in scope.nodes.items() if node is self), None)):
            return scope[name]
        if self.graph_link.output is NOTHING:
            reason = "is traced, so its output needs keep=True" if self.traced and not self.keep else "has not run yet"
            raise ValueError(f"node {self.graph_link.uid!r} {reason}")
        return self.graph_link.output

    def forward_impl(self, x: Outputs) -> Any:
        return self._forward(self, x) if self._forward else None

    def added_size(self, output: Any) -> int:
        """What a host node that feeds the step adds to a micro-batch, in the unit of its dataset's `size`."""
        return 0

    def backward(self) -> None:
        """Called on a host node after every forward of a training step."""

    def update(self) -> None:
        """Called on a host node after every `backward` of a training step."""

    def prepare(self) -> None:
        """Called when a task that selects this node starts or resumes."""

    def clean_up(self) -> None:
        """Called when that task ends, however it ends."""

    def epoch_start(self) -> None:
        """Called before an epoch's first step."""

    def epoch_end(self) -> None:
        """Called after an epoch's last step."""

    def state_dict(self) -> Any:
        """What checkpoints keep of this node: arrays, numbers, text and containers of them."""
        return {}

    def load_state_dict(self, state: Any) -> None:
        """Takes back what `state_dict` returned."""

    def _scope(self) -> Scope:
        if (scope := current_scope.get()) is None:
            raise ValueError(f"node {self.graph_link.uid!r} has a step and a key only while a step runs")
        return scope

    def _running_task(self) -> Task | None:
        return self.graph_link.graph and self.graph_link.graph.running_task


class LossNode(Node):
    """A term of the objective: forward gives a scalar, or `(sum, count)`.

    A sum is divided by the count over all micro-batches and devices. Host nodes read that mean, without `weight`.
    """

    traced = keep = True
    weight = initial_weight = 1.0

    def __init__(self, forward: Forward | None = None, *, weight: float = 1.0) -> None:
        super().__init__(forward)
        self.weight = self.initial_weight = float(weight)

    def state_dict(self) -> dict[str, Any]:
        return {"weight": float(self.weight)} if self.weight != self.initial_weight else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weight = state.get("weight", self.initial_weight)


class Figures(dict[str, Any]):
    """What a `MetricNode` gives to report several numbers, which may differ from step to step."""


class MetricNode(Node):
    """A number to report: forward gives a value, or `(value, weight)`. `result` is its mean over the last task.

    `Figures` in their place are each reported under their own name.
    `transform` is applied to each mean, as `math.exp` turns a mean loss into a perplexity.
    """

    result: float | None = None
    transform: Callable[[float], float] | None = None

    def __init__(self, forward: Forward | None = None, *, transform: Callable[[float], float] | None = None) -> None:
        super().__init__(forward)
        self.transform = transform

    def state_dict(self) -> dict[str, Any]:
        return {} if self.result is None else {"result": self.result}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.result = state.get("result")
