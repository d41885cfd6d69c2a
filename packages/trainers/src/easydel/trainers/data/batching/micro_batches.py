"""A plan, carried out on demand."""

from dataclasses import dataclass
from typing import Any

from easydel.trainers.data.batching.packing import Plan
from easydel.trainers.data.kinds.base import Batch, Kind


@dataclass(frozen=True)
class MicroBatches:
    kind: Kind
    examples: Any  # indexable
    plan: Plan
    batch_size: int
    accumulation: int
    shard: tuple[int, int]

    def __post_init__(self) -> None:
        if self.batch_size % self.shard[1]:
            raise ValueError(f"a batch of {self.batch_size} rows can't be shared among {self.shard[1]} processes")

    def __len__(self) -> int:
        return len(self.plan.widths) * self.accumulation

    def __getitem__(self, index: int) -> Batch:
        size = self.batch_size // self.shard[1]
        return self.collate(self.rows(index)[self.shard[0] * size :][:size], self.width(index // self.accumulation))

    def width(self, step: int) -> int:
        return int(self.plan.widths[step])

    def rows(self, index: int) -> list[list[int]]:
        """The examples in each row of a micro-batch, over all processes."""
        first = index * self.batch_size
        return self.kind.couple([self.plan.row(row) for row in range(first, first + self.batch_size)])

    def collate(self, rows: list[list[int]], width: int) -> Batch:
        return self.kind.collate([[self.examples[example] for example in row] for row in rows], width)
