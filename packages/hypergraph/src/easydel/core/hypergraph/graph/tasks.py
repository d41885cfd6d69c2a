"""What to run and how far it has got: tasks, repeats and counters."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from ..arguments import PathLike, Tags, parse_tags, whole_number
from ..launch.launcher import ElasticLauncher
from ..signals import global_shared_events
from .epochs import EpochPlace, PerEpoch

Owner = Any  # The HyperGraph that holds a node or runs a task. Its class is built on theirs.


class ResumeTaskFailed(ValueError):
    """The tasks to run are not structured like those in the checkpoint."""


@dataclasses.dataclass
class Counter:
    """A count for training and one for evaluation, under the keys `"train"` and `"eval"`."""

    train: int = 0
    eval: int = 0

    @property
    def total(self) -> int:
        return self.train + self.eval

    def __getitem__(self, key: str) -> int:
        return self.total if key == "total" else getattr(self, self._checked(key))

    def __setitem__(self, key: str, value: int) -> None:
        setattr(self, self._checked(key), value)

    @staticmethod
    def _checked(key: str) -> str:
        if key not in ("train", "eval"):
            raise KeyError(f"a counter has the keys 'train' and 'eval', not {key!r}")
        return key


@dataclasses.dataclass
class GlobalCounters:
    """The steps and the epochs that a graph has completed, over all its tasks."""

    steps: Counter = dataclasses.field(default_factory=Counter)
    epochs: Counter = dataclasses.field(default_factory=Counter)


def _either(**spellings: Any) -> Any:
    given = {name: value for name, value in spellings.items() if value is not None}
    if len(given) > 1:
        raise ValueError(f"{' and '.join(given)} mean the same; give one of them")
    return next(iter(given.values()), None)


class _Runnable:
    hypergraph: Owner = None
    events = global_shared_events

    @property
    def launcher(self) -> ElasticLauncher | None:
        return self.hypergraph.launcher if self.hypergraph else None


class Task(_Runnable):
    """Runs the nodes that `tags` selects for `steps` or `epochs`, whichever ends first.

    Args:
        node: A node, its name or its uid: only it and what it reads run. An `ExecutableGraph` replaces `tags`.
        name: A label for progress lines.
        config: Values that nodes read as `node.config`.
        every: Pairs `(n, tasks)`: those tasks and callables run after every n-th step, before its checkpoint.
            `n` may be a `PerEpoch`.
        print_results: False keeps an evaluation's results off the console, for a caller that prints its own.

    `results` holds the mean loss and metrics once the task has ended. They are logged with any figures that the
    caller has put in `measured`.
    """

    def __init__(
        self,
        node: Any = None,
        name: str | None = None,
        *,
        train: bool = True,
        steps: int | None = None,
        epochs: int | None = None,
        tags: Tags = "*",
        config: Mapping[str, Any] | None = None,
        every: Iterable[tuple[int | PerEpoch, Any]] = (),
        print_results: bool = True,
        total_steps: int | None = None,
        total_epochs: int | None = None,
    ) -> None:
        steps, epochs = _either(steps=steps, total_steps=total_steps), _either(epochs=epochs, total_epochs=total_epochs)
        if steps is None and epochs is None:
            raise ValueError("a Task needs steps= or epochs=")
        if node is False:  # Meant for `train`, and the task would train.
            raise ValueError(f"a Task's first argument is a node, not {node!r}; give train= and steps= by name")
        every = list(every)
        if not all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in every):
            raise ValueError(f"every must be a list of pairs, such as [(100, [validate])], not {every!r}")
        self.total_steps = None if steps is None else whole_number("steps", steps, minimum=0)
        self.total_epochs = None if epochs is None else whole_number("epochs", epochs, minimum=0)
        self.node, self.name, self.train, self.tags = node, name, bool(train), parse_tags(tags)
        self.config, self.print_results = dict(config or {}), print_results
        self.every = [
            (n if isinstance(n, PerEpoch) else whole_number("the interval in every", n), Repeat(tasks, 1))
            for n, tasks in every
        ]
        self.epoch_size: int | None = None
        self.place: EpochPlace | None = None  # of the last step
        self.results: dict[str, float] = {}
        self.measured: dict[str, float] = {}
        self.rewind()

    def __repr__(self) -> str:
        return f"Task({f'name={self.name!r}, ' if self.name else ''}train={self.train}, tags={','.join(self.tags)!r})"

    @property
    def mode(self) -> str:
        return "train" if self.train else "eval"

    @property
    def global_auto_steps(self) -> int:
        """The graph's count of steps in this task's mode."""
        return self.hypergraph.global_counters.steps[self.mode] if self.hypergraph else 0

    @property
    def global_auto_epochs(self) -> int:
        """The graph's count of epochs in this task's mode."""
        return self.hypergraph.global_counters.epochs[self.mode] if self.hypergraph else 0

    def state_dict(self) -> dict[str, Any]:
        return {"structure": self.structure(), **{key: copy.deepcopy(getattr(self, key)) for key in _TASK_STATE}}

    def state_to_retry(self) -> dict[str, Any]:
        return self.state_dict() | {"hooks_owed": self.hooks_owed, "place": self.place and list(self.place)}

    def load_state_dict(self, _state_dict: Mapping[str, Any], dry_run: bool = False) -> None:
        """Takes a saved progress, or raises `ResumeTaskFailed`. With `dry_run` it only checks."""
        _check_structure(self.structure(), _state_dict)
        if not dry_run:
            for key in _TASK_STATE:
                setattr(self, key, copy.deepcopy(_state_dict[key]))
            self.hooks_owed = _state_dict.get("hooks_owed", 0)
            self.place = EpochPlace(*place) if (place := _state_dict.get("place")) else None

    @property
    def narrowed_to(self) -> str | None:
        """The name of `node`, unless that is a whole selection."""
        uid = self.node.graph_link.uid if hasattr(self.node, "graph_link") else self.node
        return uid.rpartition("/")[2] if isinstance(uid, str) else None

    def structure(self) -> str:
        narrowed = f" narrowed to {self.narrowed_to}" if self.narrowed_to else ""
        return f"{'a training' if self.train else 'an evaluation'} task on {','.join(sorted(self.tags))}{narrowed}"

    def rewind(self) -> None:
        self.steps_done = self.epochs_done = self.hooks_owed = 0
        self.ended_early = False
        self.place = None
        self.sums: dict[str, list[float]] = {}  # name: [sum, count]

    def due_hooks(self) -> list[Repeat]:
        return [
            hooks
            for n, hooks in self.every
            if (n.is_due(self.place) if isinstance(n, PerEpoch) else self.steps_done % n == 0)
        ]

    def has_work(self) -> bool:
        limits = (self.steps_done, self.total_steps), (self.epochs_done, self.total_epochs)
        return not self.ended_early and all(limit is None or done < limit for done, limit in limits)


_TASK_STATE = ("steps_done", "epochs_done", "ended_early", "sums", "results")


class Action(Task):
    """A task that calls one function with the graph."""

    def __init__(self, name: str, function: Callable[[Owner], Any]) -> None:
        super().__init__(name=name, train=False, steps=0)
        self._function = function

    def __call__(self, graph: Owner) -> Any:
        return self._function(graph)

    def structure(self) -> str:
        return "a callable"


def SaveCheckpointTask(save_to: PathLike | None = None, tags: Tags = "*") -> Action:
    """A task that calls `HyperGraph.save_checkpoint`."""
    return Action("save", lambda graph: graph.save_checkpoint(save_to, tags))


def LoadCheckpointTask(resume_from: PathLike | None, strict: bool = False, tags: Tags = "*") -> Action:
    """A task that calls `HyperGraph.load_checkpoint`."""
    return Action("load", lambda graph: graph.load_checkpoint(resume_from, strict, tags))


class Repeat(_Runnable):
    """Runs tasks, repeats and callables in order, `times` times. A callable receives the graph."""

    def __init__(
        self, tasks: Any = None, times: int | None = None, *, task: Any = None, repeat: int | None = None
    ) -> None:
        self.task = _either(tasks=tasks, task=task)
        self.repeat = whole_number("times", _either(times=times, repeat=repeat), minimum=0)
        self.tasks = _as_list(self.task)
        self._items: list[Task | Repeat] = [
            item if isinstance(item, Task | Repeat) else Action("call", item) for item in self.tasks
        ]
        self._round = self._index = 0
        self._calling = False

    @property
    def times(self) -> int:
        return self.repeat

    @property
    def total_steps(self) -> int | None:
        """The steps of all rounds, where the tasks count steps."""
        return self._total([item.total_steps for item in self._items if not isinstance(item, Action)])

    @property
    def total_epochs(self) -> int | None:
        """The epochs of all rounds, where the tasks count epochs."""
        return self._total([item.total_epochs for item in self._items if not isinstance(item, Action)])

    @property
    def epoch_size(self) -> int | None:
        """Steps per epoch in the first task that has read a dataset of known length."""
        return next((item.epoch_size for item in self._items if item.epoch_size), None)

    def state_dict(self) -> dict[str, Any]:
        tasks = [item.state_dict() for item in self._items]
        return {"structure": self.structure(), "round": self._round, "index": self._index, "tasks": tasks}

    def state_to_retry(self) -> dict[str, Any]:
        """The progress from which the function or hook in hand is run again, rather than skipped."""
        state = self.state_dict()
        if self._calling:
            return state | {"index": self._index - 1}
        state["tasks"][self._index] = self._items[self._index].state_to_retry()
        return state

    def load_state_dict(self, _state_dict: Mapping[str, Any], dry_run: bool = False) -> None:
        """Takes a saved progress, or raises `ResumeTaskFailed`. With `dry_run` it only checks."""
        _check_structure(self.structure(), _state_dict)
        if not dry_run:
            self._round, self._index = _state_dict["round"], _state_dict["index"]
            for item, state in zip(self._items, _state_dict["tasks"], strict=True):
                item.load_state_dict(state)

    def _total(self, counts: list[int | None]) -> int | None:
        known = [count for count in counts if count is not None]
        return self.repeat * sum(known) if known else None

    def structure(self) -> str:
        return f"[{'; '.join(item.structure() for item in self._items)}]"

    def rewind(self) -> None:
        self._round = 0
        self._move_to(0)

    def _move_to(self, index: int) -> None:
        self._index, self._calling = index, False
        if index < len(self._items):
            self._items[index].rewind()

    def remaining(self) -> Iterator[Task]:
        """The tasks still to run. Asking for the next one records that the last is done."""
        while self._round < self.repeat:
            while self._index < len(self._items):
                item = self._items[self._index]
                if isinstance(item, Action):  # A checkpoint that it writes must resume after it.
                    self._move_to(self._index + 1)
                    self._calling = True
                    yield item
                    self._calling = False
                else:
                    yield from item.remaining() if isinstance(item, Repeat) else [item]
                    self._move_to(self._index + 1)
            if self._round + 1 == self.repeat:
                return  # The last round keeps its progress, in case a later run is longer.
            self._round += 1
            self._move_to(0)

    def reopen(self) -> bool | None:
        """Goes back to the latest training if it has been made longer. None: no training has run in here."""
        for index in reversed(range(min(self._index + 1, len(self._items)))):
            item = self._items[index]
            if isinstance(item, Repeat):
                longer = item.reopen()
            else:
                longer = item.has_work() if item.train and item.steps_done else None
            if longer:
                self._index = index
            if longer is not None:
                return longer or self._round + 1 < self.repeat
        return False if self._round and any(isinstance(item, Task) and item.train for item in self.walk()) else None

    def walk(self) -> Iterator[Task | Repeat]:
        yield self
        for item in self._items:
            if isinstance(item, Repeat):
                yield from item.walk()
            else:
                yield item
                for _, hooks in item.every:
                    yield from hooks.walk()


def _as_list(tasks: Any) -> list[Any]:
    if isinstance(tasks, list | tuple):
        return [item for part in tasks for item in _as_list(part)]
    if not (isinstance(tasks, Task | Repeat) or callable(tasks)):
        raise ValueError(f"a task list holds Task, Repeat and functions of the graph, not {tasks!r}")
    return [tasks]


def _check_structure(structure: str, state: Mapping[str, Any]) -> None:
    if (saved := state.get("structure")) != structure:
        raise ResumeTaskFailed(
            f"the checkpoint was saved running {saved}, but this run has {structure}; "
            "restore those tasks, or use another output folder"
        )
