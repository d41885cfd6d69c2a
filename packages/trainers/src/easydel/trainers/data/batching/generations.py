"""Training data in generations: runs of micro-batches that are sampled together, then trained on once or more."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from easydel.trainers.data.batching.split import Split
from easydel.trainers.data.kinds.base import Batch


class Place(NamedTuple):
    """Where a micro-batch stands in its generation."""

    generation: Sequence[Batch]
    turn: int  # from 0, counting on through every pass

    @property
    def position(self) -> int:
        return self.turn % len(self.generation)

    def batch(self) -> Batch:
        return {**self.generation[self.position], "place": self}


class Generations(Split):
    """Every run of `length` micro-batches comes `passes` times, each with its `place`. An epoch's last may be short."""

    def __init__(self, split: Split, length: int, passes: int) -> None:
        self._split, self._length, self._passes, self.size = split, length, passes, split.size

    def batches(self, epoch: int, batch_size: int, accumulation: int = 1, shard: tuple[int, int] = (0, 1)) -> Any:
        source = self._split.batches(epoch, batch_size, accumulation, shard)
        return (_Streamed if self.size is None else _Stored)(source, self._length, self._passes)

    def steps(self, epoch: int, batch_size: int, accumulation: int = 1) -> int | None:
        steps = self._split.steps(epoch, batch_size, accumulation)
        return steps and steps * self._passes


class _Stored:
    def __init__(self, source: Any, length: int, passes: int) -> None:
        self._source, self._length, self._passes = source, length, passes
        self._latest: dict[int, list[Batch]] = {}

    def __len__(self) -> int:
        return len(self._source) * self._passes

    def __getitem__(self, index: int) -> Batch:
        number, turn = divmod(range(len(self))[index], self._length * self._passes)
        if number not in self._latest:
            wanted = range(len(self._source))[number * self._length :][: self._length]
            self._latest = {number: [self._source[one] for one in wanted]}
        return Place(self._latest[number], turn).batch()


class _Streamed:
    """Its state is the stream's at the start of a generation, with the `turn` if one is under way."""

    def __init__(self, source: Any, length: int, passes: int) -> None:
        self._stream, self._length, self._passes = iter(source), length, passes
        self.set_state(self._stream.get_state())

    def __iter__(self) -> Iterator[Batch]:
        return self

    def get_state(self) -> dict[str, Any]:
        return self._start | ({"turn": self._turn} if self._turn else {})

    def set_state(self, state: dict[str, Any]) -> None:
        self._start, self._turn = {key: state[key] for key in state.keys() - {"turn"}}, state.get("turn", 0)
        self._stream.set_state(self._start)
        self._generation: list[Batch] = []

    def __next__(self) -> Batch:
        self._generation = self._generation or list(islice(self._stream, self._length))
        if not self._generation:
            raise StopIteration
        batch, self._turn = Place(self._generation, self._turn).batch(), self._turn + 1
        if self._turn == len(self._generation) * self._passes:
            self._start, self._turn, self._generation = self._stream.get_state(), 0, []
        return batch
