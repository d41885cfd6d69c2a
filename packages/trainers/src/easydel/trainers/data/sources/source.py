"""What every source of rows does: slices them, keeps its position, and has a digest."""

import hashlib
import os
import pickle
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from easydel.inference.host.cache import digest
from easydel.infra.base_module.text import RULES
from easydel.infra.elarge_model.schema import InformSettings
from easydel.infra.etils.notices import warn_once
from easydel.trainers.data.sources.columns import column_name, is_blank
from easydel.trainers.data.sources.json_values import named_chat, with_exact_chats
from easydel.trainers.data.sources.limits import check_blanks
from easydel.trainers.data.sources.readers import Row

# Where a reading has got to, as JSON. `Source.rows` starts from it and keeps it up to date.
Position = dict[str, Any]


@dataclass
class Source(ABC):
    """One split of one inform."""

    name: str
    inform: InformSettings
    bounds: tuple[str | None, str | None] = (None, None)
    limit: int | None = None
    rules: int = field(default=RULES, kw_only=True)

    @abstractmethod
    def _content(self, memory: Path) -> Any:
        """JSON that changes whenever the rows do."""

    @abstractmethod
    def _read(self, position: Position) -> Iterator[Row]: ...

    @cached_property
    def renames(self) -> dict[str, str]:
        return {column_name(old): column_name(new) for old, new in (self.inform.format_fields or {}).items()}

    @cached_property
    def content_field(self) -> str | None:
        name = self.inform.content_field
        return self.renames.get(column_name(name), column_name(name)) if name else None

    @property
    def folders(self) -> list[str]:
        """Where the rows' relative paths start."""
        return [os.getcwd()]

    def digest(self, memory: Path) -> str:
        """A stream's runs record it, so a key that is unset adds nothing."""
        encoding = [self.inform.encoding] if self.inform.encoding else []
        return digest([self._content(memory), self.bounds, self.limit, self.renames, self.content_field, *encoding])

    def rows(self, position: Position | None = None) -> Iterator[Row]:
        position = {} if position is None else position
        start, stop = self._range
        rows = self._filled(position)
        while stop is None or position.get("seen", 0) < stop:
            if (row := next(rows, None)) is None:
                return
            position["seen"] = position.get("seen", 0) + 1
            if position["seen"] > start:
                yield row

    def _filled(self, position: Position) -> Iterator[Row]:
        blank, filled = 0, position.get("seen", 0)
        for row in self._read(position):
            if _has_values(row):
                filled += 1
                yield _with_chats(row) if self.rules > 1 else row
            else:
                check_blanks(row.where, blank := blank + 1, filled)

    @cached_property
    def _range(self) -> tuple[int, int | None]:
        relative = any(bound and (bound[0] == "-" or bound[-1] == "%") for bound in self.bounds)
        total = sum(1 for _ in self._filled({})) if relative else 0

        def index(bound: str) -> int:
            offset = round(int(bound[:-1]) * total / 100) if bound[-1] == "%" else int(bound)
            return max(total + offset, 0) if bound[0] == "-" else offset

        start = index(self.bounds[0] or "0")
        stops = [index(self.bounds[1]) if self.bounds[1] else None, None if self.limit is None else start + self.limit]
        return start, min((stop for stop in stops if stop is not None), default=None)


def _with_chats(row: Row) -> Row:
    values = with_exact_chats(row.values) if isinstance(row.values, dict) else named_chat(row.values)
    return row if values is row.values else row._replace(values=values)


def _has_values(row: Row) -> bool:
    return not all(map(is_blank, row.values.values())) if isinstance(row.values, dict) else not is_blank(row.values)


def warn_of_no_splits(name: object, split: str) -> None:
    warn_once(f"{name} has no splits, so the name {split!r} is ignored: every row counts as being in it.")


def rows_digest(rows: Iterable[Row]) -> str:
    content = hashlib.sha256()
    for row in rows:
        content.update(pickle.dumps((row.values, row.classes)))
    return content.hexdigest()


def rows_from(position: Position, rows: Iterable[Row]) -> Iterator[Row]:
    for row in islice(rows, position.setdefault("row", 0), None):
        position["row"] += 1
        yield row


@dataclass
class Objects(Source):
    """Rows in memory, which can be read again."""

    items: Any = ()

    def _content(self, memory: Path) -> Any:
        return rows_digest(self.rows())

    def _read(self, position: Position) -> Iterator[Row]:
        rows = (Row(f"{self.name}, row {number}", _with_lists(item)) for number, item in enumerate(self.items, 1))
        return rows_from(position, rows)


def _with_lists(value: Any) -> Any:
    """pandas gives a list of messages as an array of objects."""
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    if isinstance(value, np.ndarray) and value.dtype == object and value.ndim:
        return [_with_lists(item) for item in value]
    return value
