"""Packs each device's pairs into one row of distinct tokens. Which pairs make a step doesn't change.

A step's shape is its sequences' width, which attention sees, and the width of that row, which all else sees. Each
shape is a compilation, so a few are chosen ahead from a sample of the steps.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from easydel.trainers.data.batching.micro_batches import MicroBatches
from easydel.trainers.data.batching.packing import WORTH_A_COMPILATION
from easydel.trainers.data.batching.sharing import count_distinct, shared_prefixes
from easydel.trainers.data.kinds.arrays import round_up
from easydel.trainers.data.kinds.base import Batch

_SAMPLED_PAIRS = 2**13
_MOST_SHAPES = 6
_MULTIPLE = 64
_FULL = 7 / 8  # A row that keeps more of its positions than this isn't worth packing.


class Packing(NamedTuple):
    groups: int  # the devices that split a micro-batch
    apart: bool  # whether the two sides go through the model in passes of their own


class Shape(NamedTuple):
    width: int
    distinct: int


@dataclass(frozen=True)
class PackedPairs(MicroBatches):
    """Adds `source` [rows, 2, width] and `distinct`: [groups, tokens], or with the sides apart [groups, 2, tokens]."""

    packing: Packing
    shapes: Sequence[Shape] = ()
    _needs: dict[int, Shape] = field(default_factory=dict, init=False, compare=False)  # of the latest steps

    def __getitem__(self, index: int) -> Batch:
        (width, distinct), groups = self._shape(index // self.accumulation), self.packing.groups // self.shard[1]
        batch = super().__getitem__(index)
        if distinct > _FULL * self._positions(width):
            return batch
        found = [shared_prefixes(*rows, distinct, groups) for rows in self._passes(batch)]
        if self.packing.apart:
            return batch | {key: np.stack([side[key] for side in found], 1) for key in found[0]}
        return batch | found[0] | {"source": found[0]["source"].reshape(-1, 2, width)}

    def width(self, step: int) -> int:
        return self._shape(step).width

    def chosen_shapes(self) -> list[Shape]:
        """One for each width that holds all of its sampled steps, and then those that save the most tokens."""
        steps = len(self.plan.widths)
        count = min(steps, max(_SAMPLED_PAIRS // (self.batch_size * self.accumulation), 16))
        needs = Counter(map(self._need, np.linspace(0, steps - 1, count, dtype=int).tolist()))
        shapes = list({need.width: need for need in sorted(needs)}.values())

        def tokens(shapes: list[Shape]) -> int:
            return sum(n * min(shape.distinct for shape in _holding(shapes, need)) for need, n in needs.items())

        while needs and len(shapes) < _MOST_SHAPES:
            more = min(([*shapes, need] for need in sorted(needs)), key=tokens)
            if tokens(more) > (1 - WORTH_A_COMPILATION) * tokens(shapes):
                break
            shapes = more
        return shapes

    def _shape(self, step: int) -> Shape:
        """A step that no chosen shape holds, as in a stream, takes a number of quarters of its positions."""
        need = self._need(step)
        quarter = round_up(self._positions(need.width) // 4 or 1, _MULTIPLE)
        coarse = need._replace(distinct=round_up(need.distinct, quarter))
        return min(_holding(self.shapes, need), key=lambda shape: shape[::-1], default=coarse)

    def _need(self, step: int) -> Shape:
        """Over all processes and all of the step's micro-batches, which must agree."""
        if (need := self._needs.get(step)) is None:
            width, size, most = int(self.plan.widths[step]), self.batch_size // self.packing.groups, 1
            for index in range(step * self.accumulation, (step + 1) * self.accumulation):
                rows = self.rows(index)
                for start in range(0, self.batch_size, size):
                    passes = self._passes(self.collate(rows[start : start + size], width))
                    most = max(most, *(int(count_distinct(*one, groups=1)[0]) for one in passes))
            if len(self._needs) > 64:
                self._needs.clear()
            self._needs[step] = need = Shape(width, round_up(most, _MULTIPLE))
        return need

    def _passes(self, batch: Batch) -> list[tuple[np.ndarray, np.ndarray]]:
        ids, segments = batch["input_ids"], batch["segment_ids"]
        if self.packing.apart:
            return [(ids[:, side], segments[:, side]) for side in (0, 1)]
        return [(ids.reshape(-1, ids.shape[-1]), segments.reshape(-1, ids.shape[-1]))]

    def _positions(self, width: int) -> int:
        """Of one pass on one device, unpacked."""
        return self.batch_size // self.packing.groups * width * (1 if self.packing.apart else 2)


def _holding(shapes: Sequence[Shape], need: Shape) -> list[Shape]:
    return [shape for shape in shapes if shape.width >= need.width and shape.distinct >= need.distinct]
