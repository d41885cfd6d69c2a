"""Data that is tokenized as training reaches it, a window at a time. Every process packs the same windows."""

import copy
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import grain
import numpy as np

from easydel.trainers.data.batching.convert import convert
from easydel.trainers.data.batching.micro_batches import MicroBatches
from easydel.trainers.data.batching.packed_pairs import Packing
from easydel.trainers.data.batching.packing import generator, share_out, stream_buckets
from easydel.trainers.data.batching.remarks import Remarks
from easydel.trainers.data.batching.split import Layout, Split
from easydel.trainers.data.batching.store import tally
from easydel.trainers.data.kinds.base import Batch, Example
from easydel.trainers.data.sources.readers import Row
from easydel.trainers.data.sources.source import Source

logger = logging.getLogger(__name__)

# A window ends with a whole step, padded if need be, so that its start is all that a position has to record.
_WINDOW_STEPS = 64


@dataclass(frozen=True)
class StreamedSplit(Split):
    layout: Layout
    sources: Sequence[Source]
    weights: Sequence[float] | None
    skip_broken: bool
    warned: set[tuple[str, str]] = field(default_factory=set, compare=False)  # each source with each subject

    def batches(self, epoch: int, batch_size: int, accumulation: int = 1, shard: tuple[int, int] = (0, 1)) -> Any:
        return _Stream(self, epoch, batch_size, accumulation, shard)

    def steps(self, epoch: int, batch_size: int, accumulation: int = 1) -> None:
        return None

    def packed(self, packing: Packing) -> Split:
        return replace(self, layout=replace(self.layout, packing=packing))


class _Stream(grain.IterDataset):
    def __init__(self, *arguments: Any):
        super().__init__()
        self._arguments = arguments

    def __iter__(self) -> "_Windows":
        return _Windows(*self._arguments)


class _Windows(grain.DatasetIterator):
    """The state is where each source stood before the current window, and how much of that window is consumed."""

    def __init__(self, split: StreamedSplit, epoch: int, batch_size: int, accumulation: int, shard: tuple[int, int]):
        super().__init__()
        self._split, self._epoch, self._batching = split, epoch, (batch_size, accumulation, shard)
        self._step_rows = batch_size * accumulation
        cursors = [{"position": {}, "taken": 0, "kept": 0, "ended": False} for _ in split.sources]
        self.set_state({"window": 0, "consumed": 0, "cursors": cursors})

    def get_state(self) -> dict[str, Any]:
        return dict(self._state)

    def set_state(self, state: dict[str, Any]) -> None:
        self._state = dict(state)
        self._cursors = copy.deepcopy(state["cursors"])
        self._rows = [source.rows(c["position"]) for source, c in zip(self._split.sources, self._cursors, strict=True)]
        self._window: Sequence[Batch] | MicroBatches | None = None

    def __next__(self) -> Batch:
        if self._window is None:
            self._window = self._read_window()
        if self._window and self._state["consumed"] == len(self._window):
            self._state = {"window": self._state["window"] + 1, "consumed": 0, "cursors": copy.deepcopy(self._cursors)}
            self._window = self._read_window()
        if not self._window:
            raise StopIteration
        self._state["consumed"] += 1
        return self._window[self._state["consumed"] - 1]

    def _read_window(self) -> Sequence[Batch] | MicroBatches:
        layout, kind = self._split.layout, self._split.layout.kind
        examples: list[Example] = []
        counts: Counter[str] = Counter()
        remarks = [Remarks() for _ in self._cursors]
        room = float(_WINDOW_STEPS * self._step_rows)
        while room >= 1 and not all(cursor["ended"] for cursor in self._cursors):
            for source, count in self._quotas(int(room)):
                new = list(self._read(source, count, counts, remarks[source]))
                examples += new
                room -= sum(len(example.first) for example in new) / kind.max_length if layout.pack else len(new)
        self._warn(remarks)
        if lost := [f"{counts[name]} {name}" for name in ("truncated", "dropped", "skipped") if counts[name]]:
            logger.info("Of the stream's next %d rows: %s.", counts["rows"], ", ".join(lost))
        if not examples:
            return ()

        draw = self._epoch, self._state["window"]
        order = np.arange(len(examples))
        if layout.seed is not None:
            generator(layout.seed, "order", *draw).shuffle(order)
        lengths = kind.measure(np.array([(len(example.first), len(example.second)) for example in examples]))
        plan = layout.plan(order, lengths, stream_buckets(kind.max_length, kind.bucketed), self._step_rows, *draw)
        return layout.batches(examples, plan, *self._batching)

    def _warn(self, remarks: list[Remarks]) -> None:
        for source, found in zip(self._split.sources, remarks, strict=True):
            for subject, message in found.warnings(source.name, whole=False):
                if (source.name, subject) not in self._split.warned:
                    self._split.warned.add((source.name, subject))
                    logger.warning("%s", message)

    def _quotas(self, rows: int) -> list[tuple[int, int]]:
        """With no weights, the sources that haven't ended take turns."""
        weights = self._split.weights or [1.0] * len(self._cursors)
        sources = [index for index, cursor in enumerate(self._cursors) if self._split.weights or not cursor["ended"]]
        quotas = share_out(rows, [weights[s] for s in sources], [self._cursors[s]["taken"] for s in sources])
        return [(sources[index], count) for index, count in quotas]

    def _read(self, index: int, count: int, counts: Counter[str], remarks: Remarks) -> Iterator[Example]:
        source, cursor = self._split.sources[index], self._cursors[index]
        rows: list[Row] = list(islice(self._rows[index], count))
        cursor["taken"] += len(rows)
        for outcome in convert(self._split.layout.kind, source, rows, self._split.skip_broken):
            tally(counts, outcome)
            remarks.add(outcome.where, outcome.remarks)
            cursor["kept"] += len(outcome.examples)
            if outcome.problem and counts["skipped"] == 1:
                logger.warning("Skipping %s", outcome.problem)
            yield from outcome.examples
        if len(rows) < count:
            if not cursor["kept"]:
                raise ValueError(f"{source.name} has no row to train on: {cursor['taken']} were read")
            # Under weights, a source starts again until every source has ended once.
            cursor.update(ended=True, position={})
            self._rows[index] = source.rows(cursor["position"])
