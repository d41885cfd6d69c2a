"""Training or evaluation data, as Grain datasets of micro-batches."""

import copy
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from easydel.trainers.data.batching.micro_batches import MicroBatches
from easydel.trainers.data.batching.packed_pairs import PackedPairs, Packing, Shape
from easydel.trainers.data.batching.packing import (
    Plan,
    bucketed_plan,
    choose_buckets,
    generator,
    mix,
    packed_plan,
    packing_windows,
)
from easydel.trainers.data.batching.store import Store
from easydel.trainers.data.kinds.base import Example, Kind


class Split(ABC):
    size: int | None = None
    """The number of examples. A stream doesn't know."""

    @abstractmethod
    def batches(self, epoch: int, batch_size: int, accumulation: int = 1, shard: tuple[int, int] = (0, 1)) -> Any:
        """One epoch's micro-batches: a Grain `MapDataset`, or an `IterDataset` for a stream.

        Each is a dict of NumPy arrays that holds share `shard[0]` of `shard[1]` of the `batch_size` global rows.
        Each run of `accumulation` of them has one shape; empty rows fill the last.
        """

    @abstractmethod
    def steps(self, epoch: int, batch_size: int, accumulation: int = 1) -> int | None:
        """The number of optimizer steps in that epoch. A stream doesn't know."""

    def packed(self, packing: Packing) -> "Split":
        """The same steps of pairs, whose batches also name their distinct tokens."""
        return self


@dataclass(frozen=True)
class Layout:
    """How examples are put into rows and steps. With no seed they keep their order."""

    kind: Kind
    pack: bool
    seed: int | None
    packing: Packing | None = None

    def plan(self, order: np.ndarray, lengths: np.ndarray, buckets: list[int], step_rows: int, *draw: int) -> Plan:
        rng = None if self.seed is None else generator(self.seed, "rows", *draw)
        if self.pack:
            return packed_plan(order, lengths, self.kind.max_length, step_rows, rng)
        return bucketed_plan(order, lengths, buckets, step_rows, rng)

    def batches(self, examples: Any, plan: Plan, size: int, accumulation: int, shard: tuple[int, int]) -> MicroBatches:
        if self.packing is None or size % self.packing.groups or self.packing.groups % shard[1]:
            return MicroBatches(self.kind, examples, plan, size, accumulation, shard)
        return PackedPairs(self.kind, examples, plan, size, accumulation, shard, self.packing)


class Corpus:
    """The examples of several stores under one numbering, with the width that each needs."""

    def __init__(self, stores: Sequence[Store], kind: Kind):
        self._stores = stores
        self.starts = list(accumulate(map(len, stores), initial=0))
        # In the smallest type that holds them, since little else in memory grows with the data.
        self.lengths, done = np.empty(self.starts[-1], np.min_scalar_type(kind.max_length)), 0
        for block in (block for store in stores for block in store.lengths()):
            self.lengths[done : done + len(block)] = kind.measure(block)
            done += len(block)

    def __getitem__(self, index: int) -> Example:
        store = bisect_right(self.starts, index) - 1
        return self._stores[store][index - self.starts[store]]


class StoredSplit(Split):
    """The examples of `corpus` that the mask `chosen` marks. `weights` are those of its first stores."""

    def __init__(self, layout: Layout, corpus: Corpus, chosen: np.ndarray, weights: Sequence[float] | None = None):
        self._layout, self._corpus, self._chosen, self._weights = layout, corpus, chosen, weights
        self._latest: dict[tuple[int, int], Plan] = {}
        self._shapes: dict[tuple[int, int], list[Shape]] = {}
        self.size = int(np.count_nonzero(chosen))
        # Order changes the number of rows only by which examples are drawn, or share a packing window.
        self._alike = not weights and (not layout.pack or packing_windows(self.size) == 1)
        kind = layout.kind
        self._buckets = [] if layout.pack else choose_buckets(corpus.lengths[chosen], kind.max_length, kind.bucketed)

    def _order(self, epoch: int) -> np.ndarray:
        order, seed = np.arange(len(self._chosen), dtype=np.int32), self._layout.seed
        if not self._chosen.all():
            order = order[self._chosen]
        if self._weights:
            sources = np.split(order, np.searchsorted(order, self._corpus.starts[1 : len(self._weights)]))
            order = mix(sources, self._weights, epoch, seed)
        if seed is not None:
            generator(seed, "order", epoch).shuffle(order)
        return order

    def _plan(self, epoch: int, step_rows: int) -> Plan:
        if self._layout.seed is None and self._weights is None:
            epoch = 0
        if (plan := self._latest.get((epoch, step_rows))) is None:
            plan = self._layout.plan(self._order(epoch), self._corpus.lengths, self._buckets, step_rows, epoch)
            self._latest = {(epoch, step_rows): plan}
        return plan

    def batches(self, epoch: int, batch_size: int, accumulation: int = 1, shard: tuple[int, int] = (0, 1)) -> Any:
        import grain  # It imports JAX, which looking at data doesn't need.

        plan = self._plan(epoch, batch_size * accumulation)
        batches = self._layout.batches(self._corpus, plan, batch_size, accumulation, shard)
        if isinstance(batches, PackedPairs):
            if (key := (batch_size, accumulation)) not in self._shapes:  # The first epoch's serve all.
                self._shapes[key] = replace(batches, plan=self._plan(0, batch_size * accumulation)).chosen_shapes()
            batches = replace(batches, shapes=self._shapes[key])
        return grain.MapDataset.source(batches)

    def packed(self, packing: Packing) -> Split:
        split = copy.copy(self)
        split._layout, split._shapes = replace(self._layout, packing=packing), {}
        return split

    def steps(self, epoch: int, batch_size: int, accumulation: int = 1) -> int:
        return len(self._plan(0 if self._alike else epoch, batch_size * accumulation).widths)
