"""The rows that are scored. They are read again for each pass, so memory doesn't grow with them."""

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice, tee
from typing import Any, NamedTuple, Self

import numpy as np

from easydel.trainers.data.batching.convert import Outcome, broken, convert
from easydel.trainers.data.kinds.base import Example, Kind
from easydel.trainers.data.sources.readers import Row
from easydel.trainers.data.sources.source import Source

logger = logging.getLogger(__name__)

_SORTED_BATCHES = 16  # Rows of a like length share a batch, among this many batches' rows.
_NARROWEST = 32
_LOSSES = ("dropped", "truncated")


@dataclass(frozen=True)
class Selection:
    """Sources, each with the ascending numbers of the rows to take from it."""

    parts: Sequence[tuple[Source, range | np.ndarray]]

    @classmethod
    def whole(cls, sources: Iterable[Source]) -> Self:
        return cls([(source, range(sum(1 for _ in source.rows()))) for source in sources])

    def __len__(self) -> int:
        return sum(len(numbers) for _, numbers in self.parts)

    def __iter__(self) -> Iterator[Row]:
        return (row for source, numbers in self.parts for row in _taken(source, numbers))

    def between(self, start: int, stop: int) -> Self:
        parts = []
        for source, numbers in self.parts:
            parts.append((source, numbers[max(start, 0) : max(stop, 0)]))
            start, stop = start - len(numbers), stop - len(numbers)
        return type(self)(parts)

    def limited(self, limit: float | None) -> Self:
        """The first rows: a count, or below 1 a share."""
        return self if limit is None else self.between(0, math.ceil(limit * len(self) if limit < 1 else limit))

    @property
    def name(self) -> str:
        return ", ".join(source.name for source, _ in self.parts)


def _taken(source: Source, numbers: range | np.ndarray) -> Iterator[Row]:
    rows, position = source.rows(), 0
    for number in map(int, numbers):
        if (row := next(islice(rows, number - position, None), None)) is None:
            raise ValueError(f"{source.name} has lost rows since it was first read.")
        position = number + 1
        yield row


class Item(NamedTuple):
    """A row with its examples. A broken one that is skipped has none, and a `problem`."""

    row: Row
    examples: list[Example]
    problem: str | None = None


class Reading:
    """A selection as a kind reads it. Making one reads every row, so a broken one shows before any weights load.

    `finish` is the last step for each example. It may raise a ValueError, which breaks the row.
    """

    def __init__(
        self, kind: Kind, rows: Selection, skip_broken: bool, finish: Callable[[Example], Example] = lambda one: one
    ) -> None:
        self.kind, self.rows, self._skip_broken, self._finish = kind, rows, skip_broken, finish
        self.kept = self.longest = 0
        notes: dict[str, set[Any]] = defaultdict(set)
        fates: Counter[str] = Counter()
        firsts: dict[str, str] = {}
        for _, outcome in self._outcomes(rows):
            self.kept += bool(outcome.examples)
            self.longest = max([self.longest, *map(self._length, outcome.examples)])
            for name, value in outcome.draft.notes.items() if outcome.examples else ():
                notes[name].add(value)
            lost = [f"{one.topic}, since {one.detail}" for one in outcome.remarks if one.topic in _LOSSES]
            for fate in ["skipped"] if outcome.problem else lost:
                fates[fate] += 1
                firsts.setdefault(fate, outcome.problem or outcome.where)
        reports = [
            f"{count} of {len(rows)} rows are {fate}. The first is {firsts[fate]}." for fate, count in fates.items()
        ]
        if not self.kept:
            raise ValueError(f"{rows.name} has no usable row. {' '.join(reports)}".strip())
        for report in reports:
            logger.warning("%s: %s", rows.name, report)
        kind.survey(notes)

    def items(self, start: int = 0) -> Iterator[Item]:
        for row, outcome in self._outcomes(self.rows.between(start, len(self.rows))):
            yield Item(row, outcome.examples, outcome.problem)

    def windows(self, items: Iterable[Item], size: int) -> Iterator[list[Item]]:
        """The items in order, in lists that make some batches of `size` rows. Media comes a batch at a time."""
        items = iter(items)
        while window := list(islice(items, size * (1 if self.kind.reads_files else _SORTED_BATCHES))):
            yield window

    def batches(self, examples: Sequence[Example], size: int) -> Iterator[tuple[list[int], list[list[Example]], int]]:
        """For each batch, the examples' numbers, then its rows and width as `Kind.collate` takes them."""
        lengths = list(map(self._length, examples))
        order = sorted(range(len(examples)), key=lengths.__getitem__)
        for first in range(0, len(order), size):
            numbers = order[first : first + size]
            width = min(max(1 << (lengths[numbers[-1]] - 1).bit_length(), _NARROWEST), self.kind.max_length)
            yield numbers, [[examples[number]] for number in numbers] + [[]] * (size - len(numbers)), width

    def _length(self, example: Example) -> int:
        return int(self.kind.measure(np.array([[len(example.first), len(example.second)]]))[0])

    def _outcomes(self, rows: Selection) -> Iterator[tuple[Row, Outcome]]:
        for source, numbers in rows.parts:
            ahead, behind = tee(_taken(source, numbers))
            for outcome, row in zip(convert(self.kind, source, ahead, self._skip_broken), behind, strict=True):
                try:
                    outcome = outcome._replace(examples=list(map(self._finish, outcome.examples)))
                except ValueError as error:
                    outcome = broken(row, str(error), self._skip_broken)
                yield row, outcome
