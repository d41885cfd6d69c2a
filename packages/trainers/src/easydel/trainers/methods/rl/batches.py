"""Lays groups of samples out as micro-batches: a sample to a row, with the tokens that they share computed once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from easydel.trainers.data.batching.sharing import count_distinct, shared_prefixes
from easydel.trainers.data.kinds.base import IGNORED
from easydel.trainers.methods.rl.samples import Group, Sample

FOR_EACH_SAMPLE = ("valid", "advantages", "rewards", "lengths", "target_counts", "weights")
Rows = list[Sample | None]
Arrays = dict[str, np.ndarray]


class Layout(NamedTuple):
    group_size: int
    longest: int
    pad_id: int
    shards: int  # Each device along the batch's axes holds whole groups.
    is_computed: Callable[[Sample], bool]  # Any other sample has a row of padding, which costs next to nothing.

    def rows(self, groups: Sequence[Group]) -> Rows:
        """Groups are dealt out so that the shards have about as much to do, and like samples stand together."""
        groups = sorted(groups, key=lambda group: -sum(len(one.ids) for one in group if self.is_computed(one)))
        hands: list[Rows] = [[] for _ in range(self.shards)]
        for index, group in enumerate(groups):
            lap, place = divmod(index, self.shards)
            hands[-1 - place if lap % 2 else place] += (
                sorted(group, key=lambda one: one.ids) or [None] * self.group_size
            )
        return [row for hand in hands for row in hand]

    def batches(self, step: Sequence[Rows]) -> list[Arrays]:
        """One for each of a step's micro-batches, over all processes. They have one shape."""
        needed = max((len(one.prompt) + len(one.ids) for rows in step for one in rows if one), default=1)
        width = min(max(64, 1 << (needed - 1).bit_length()), self.longest)
        batches = [self._arrays(rows, width) for rows in step]
        tokens = [(batch["input_ids"], batch["segment_ids"]) for batch in batches]
        distinct = max(int(count_distinct(*pair, self.shards).max()) for pair in tokens)
        room = min(_rounded_up(distinct), len(step[0]) // self.shards * width)
        return [batch | shared_prefixes(*pair, room, self.shards) for batch, pair in zip(batches, tokens, strict=True)]

    def _arrays(self, rows: Rows, width: int) -> Arrays:
        def filled(value: float, dtype: type = np.int32) -> np.ndarray:
            return np.full((len(rows), width), value, dtype)

        arrays = {"input_ids": filled(self.pad_id), "segment_ids": filled(0), "targets": filled(IGNORED)}
        for row, one in enumerate(rows):
            if one and self.is_computed(one):
                # The last token is a target alone.
                read, place = one.prompt + one.ids[:-1], predicting(one)
                arrays["input_ids"][row, : len(read)], arrays["segment_ids"][row, : len(read)] = read, 1
                arrays["targets"][row, place] = np.where(one.own, one.ids, IGNORED)
        return arrays


def predicting(sample: Sample) -> slice:
    """The positions of a sample's row whose targets are its `ids`."""
    return slice(len(sample.prompt) - 1, len(sample.prompt) + len(sample.ids) - 1)


def _rounded_up(tokens: int) -> int:
    """Each size compiles, so there are two to a doubling, and four once padding would cost more than that."""
    unit = max(128, 1 << max(0, tokens.bit_length() - (3 if tokens > 1024 else 2)))
    return max(1, -(-tokens // unit)) * unit
