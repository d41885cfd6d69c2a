"""A source of batches as a node: shuffled by seed and epoch, prefetched, and resumable at any batch."""

import itertools
import queue
import sys
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from ..arguments import whole_number
from .epochs import EpochPlace
from .nodes import Node
from .placement import Placement, is_array

_PREFETCHED_STEPS = 2
_ROWS_IN_DIGEST = 10_000


class Batch(NamedTuple):
    value: Any
    size: int
    position: dict[str, Any]  # Where to go on once this batch is consumed.
    ends_epoch: bool
    whole: bool  # Every process holds all the rows, because they don't divide among processes.


class DatasetNode(Node):
    """Gives one micro-batch per read.

    Args:
        source: Anything indexable, a dict of equally long columns, a Grain dataset, or a function from the epoch
            (from 0) to one of these.
        batch_size: Rows per micro-batch over all processes; an epoch's last may be short. With None, the elements are
            ready micro-batches that hold this process's rows.
        size: `(unit, function of a micro-batch)`, reported as `<unit>_per_second`.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int | None = None,
        shuffle: bool = False,
        *,
        size: tuple[str, Callable[[Any], int]] | None = None,
    ) -> None:
        super().__init__()
        if isinstance(source, Iterator):
            raise ValueError("an iterator can be read only once; pass a function from the epoch to a new iterator")
        if not (callable(source) or hasattr(source, "__iter__") or hasattr(source, "__getitem__")):
            raise ValueError(f"a DatasetNode needs something indexable or iterable, not {type(source).__name__}")
        self.source, self.shuffle, self.size = source, shuffle, size
        self.batch_size = None if batch_size is None else whole_number("batch_size", batch_size)
        # Training and evaluation each have their own place, so evaluating on the same node disturbs nothing.
        self._positions: dict[str, dict[str, Any]] = {mode: {"epoch": 0, "index": 0} for mode in ("train", "eval")}
        self._readers: dict[str, _Prefetcher] = {}
        self.batches_per_epoch: int | None = None

    def state_dict(self) -> dict[str, Any]:
        return {"positions": dict(self._positions), "source": self.describe_source(thorough=False)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state["source"] == self.describe_source(thorough=False):  # A place in other data means nothing here.
            self.stop_reading()
            self._positions = dict(state["positions"])

    def position_for_undo(self, mode: str) -> dict[str, Any]:
        return self._positions[mode]

    def undo_reading(self, mode: str, position: dict[str, Any]) -> None:
        self.stop_reading()
        self._positions[mode] = position

    def starts_epoch(self, mode: str) -> bool:
        return self._positions[mode]["index"] == 0

    def place(self, mode: str, accumulation: int) -> EpochPlace | None:
        """Of the step that has just been read. None if the epoch's length is unknown."""
        if not self.batches_per_epoch:
            return None
        steps, position = -(-self.batches_per_epoch // accumulation), self._positions[mode]
        if position["index"] == 0:
            return EpochPlace(position["epoch"] - 1, steps, steps)
        return EpochPlace(position["epoch"], -(-position["index"] // ((self.batch_size or 1) * accumulation)), steps)

    def next_batch(self, mode: str, seed: int, placement: Placement, accumulation: int) -> Batch:
        if mode not in self._readers:
            batches = self._read(self._positions[mode], seed, placement)
            self._readers[mode] = _Prefetcher(batches, _PREFETCHED_STEPS * accumulation)
        batch = self._readers[mode].get()
        self._positions[mode] = batch.position
        if batch.ends_epoch:
            del self._readers[mode]
        return batch

    def stop_reading(self) -> None:
        while self._readers:
            self._readers.popitem()[1].close()

    def _read(self, start: dict[str, Any], seed: int, placement: Placement) -> Iterator[Batch]:
        """The rest of an epoch. It reads one batch ahead, to mark the last."""
        epoch = start["epoch"]
        source = _as_rows(self.source(epoch) if _is_factory(self.source) else self.source)
        read = self._read_indexed if _is_indexable(source) else self._read_stream
        previous = None
        try:
            for value, place, whole in read(source, start, seed, placement):
                if previous:
                    yield previous
                size = int(self.size[1](value)) if self.size else 0
                previous = Batch(value, size, {"epoch": epoch, **place}, False, whole)
        except Exception:
            if previous:  # A broken row stops the step that needs it, not the one before.
                yield previous
            raise
        if previous is None:
            raise ValueError(f"dataset {self.uid!r} has no rows in epoch {epoch}")
        yield previous._replace(position={"epoch": epoch + 1, "index": 0}, ends_epoch=True)

    def _read_indexed(self, source: Any, start: dict[str, Any], seed: int, placement: Placement) -> Iterator[Any]:
        length, width = len(source), self.batch_size or 1
        endless = length == sys.maxsize  # Grain's length for a dataset that repeats for ever.
        if endless and self.shuffle:
            raise ValueError(f"dataset {self.uid!r} is endless, so it can't be shuffled; shuffle it before repeating")
        self.batches_per_epoch = None if endless else -(-length // width)
        order = np.random.default_rng([seed, start["epoch"]]).permutation(length) if self.shuffle else range(length)
        for first in range(start["index"], length, width):
            indices, whole = self._share(order[first : first + width], placement)
            if self.batch_size and isinstance(source, _Columns):
                yield source.take(np.asarray(indices)), {"index": first + width}, whole
            # A filtered Grain dataset gives None for the rows that it drops.
            elif rows := [row for index in indices if (row := source[int(index)]) is not None]:
                yield self._batch(rows), {"index": first + width}, whole

    def _read_stream(self, source: Any, start: dict[str, Any], seed: int, placement: Placement) -> Iterator[Any]:
        if self.shuffle:
            raise ValueError(f"dataset {self.uid!r} is a stream, so it can't be shuffled here; shuffle it upstream")
        iterator, index = iter(source), start["index"]
        if "stream" in start:
            iterator.set_state(start["stream"])
        else:
            next(itertools.islice(iterator, index, index), None)
        while rows := list(itertools.islice(iterator, self.batch_size or 1)):
            index += len(rows)
            state = {"stream": iterator.get_state()} if hasattr(iterator, "get_state") else {}
            rows, whole = self._share(rows, placement)
            yield self._batch(rows), {"index": index, **state}, whole

    def _batch(self, rows: list[Any]) -> Any:
        return _collate(rows) if self.batch_size else rows[0]

    def _share(self, rows: Any, placement: Placement) -> tuple[Any, bool]:
        index, count = placement.data_shard
        if self.batch_size is None or count == 1:
            return rows, False
        if len(rows) % placement.batch_shards:
            return rows, True
        return rows[index * len(rows) // count : (index + 1) * len(rows) // count], False

    def describe_source(self, thorough: bool) -> dict[str, Any]:
        """What must not change between a checkpoint and its resume. `thorough` adds a guess about content."""
        description: dict[str, Any] = {"batch_size": self.batch_size, "shuffle": bool(self.shuffle)}
        if not _is_factory(self.source) and _is_indexable(rows := _as_rows(self.source)):
            description["rows"] = len(rows)
            # Other sources may compute their rows, slowly or at random.
            if thorough and isinstance(rows, list | tuple | range | np.ndarray | _Columns):
                description["content"] = _digest(rows)
        return description


class _Columns:
    def __init__(self, columns: Mapping[str, Any]) -> None:
        self.columns = {name: np.asarray(c) if isinstance(c, jax.Array) else c for name, c in columns.items()}
        lengths = {name: len(column) for name, column in columns.items()}
        if len(set(lengths.values())) != 1:
            raise ValueError(f"the columns of a dataset must be equally long, but their lengths are {lengths}")

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {name: column[index] for name, column in self.columns.items()}

    def take(self, indices: np.ndarray) -> dict[str, Any]:
        return {
            name: column[indices] if is_array(column) else _collate([column[int(i)] for i in indices], repr(name))
            for name, column in self.columns.items()
        }


def _as_rows(source: Any) -> Any:
    if isinstance(source, Mapping) and all(isinstance(key, str) for key in source):
        return _Columns(source)
    return np.asarray(source) if isinstance(source, jax.Array) else source


def _is_indexable(source: Any) -> bool:
    return hasattr(source, "__getitem__") and hasattr(source, "__len__")


def _is_factory(source: Any) -> bool:
    return callable(source) and not _is_indexable(source) and not hasattr(source, "__iter__")


def _collate(rows: list[Any], name: str = "a row") -> Any:
    """Stacks numbers and arrays field by field; anything else becomes a list."""
    first = rows[0]
    if isinstance(first, Mapping):
        if odd := next((row for row in rows if row.keys() != first.keys()), None):
            raise ValueError(f"rows of one batch have different fields: {list(first)} and {list(odd)}")
        return {key: _collate([row[key] for row in rows], repr(key)) for key in first}
    if isinstance(first, tuple) or (isinstance(first, list) and len({np.shape(part) for part in first}) > 1):
        fields = [_collate(list(field), name) for field in zip(*rows, strict=True)]
        return type(first)(*fields) if hasattr(first, "_fields") else tuple(fields)
    if np.asarray(first).dtype.kind in "OSU":
        return rows
    try:
        return np.asarray(rows)
    except ValueError:
        shapes = sorted({np.shape(row) for row in rows})
        raise ValueError(f"{name} has several shapes in one batch, {shapes}; pad the rows to one shape") from None


def _digest(rows: Any) -> str:
    """A checksum of evenly spaced rows: all of them, in a small dataset."""
    checksum = 0
    for index in range(0, len(rows), len(rows) // _ROWS_IN_DIGEST + 1):
        for leaf in jax.tree.leaves(rows[index]):
            if (array := np.asarray(leaf)).dtype != object:
                checksum = zlib.crc32(array.tobytes(), checksum)
    return f"{checksum:08x}"


class _Prefetcher:
    """Reads ahead on a thread, and raises its errors where the batch is asked for."""

    def __init__(self, batches: Iterator[Batch], depth: int) -> None:
        self._queue: queue.Queue[Batch | BaseException] = queue.Queue(depth)
        self._closed = False
        threading.Thread(target=self._fill, args=(batches,), name="hypergraph-prefetch", daemon=True).start()

    def _fill(self, batches: Iterator[Batch]) -> None:
        try:
            for batch in batches:
                self._queue.put(batch)
                if self._closed:
                    return
        except BaseException as error:
            self._queue.put(error)

    def get(self) -> Batch:
        if isinstance(item := self._queue.get(), BaseException):
            raise item
        return item

    def close(self) -> None:
        self._closed = True
        while not self._queue.empty():
            self._queue.get_nowait()
