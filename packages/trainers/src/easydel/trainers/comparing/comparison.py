"""Lines the sides up: a row for each figure, each setting that differs, and each prompt."""

import json
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from .sides import HELD_OUT, TRAINING, UNNAMED, Figure, Reply, Side, read_side

MAX_SIDES = 24
_LONGEST_SETTING = 300  # characters; a setting may be a template, or rows of data
T = TypeVar("T")
Rows = dict[str, list[T | None]]


class Cell(NamedTuple):
    value: str
    error: str = ""
    change: str = ""  # from the row's first figure
    gain: int = 0  # 1 if that change is for the better, -1 if for the worse
    best: bool = False


class Comparison:
    """Every row has a place for each side, which is None where that side has nothing."""

    def __init__(self, paths: Sequence[str]) -> None:
        if len(paths) > MAX_SIDES:
            raise ValueError(f"At most {MAX_SIDES} runs can be compared at once, not {len(paths)}.")
        self.sides = [read_side(Path(path).expanduser()) for path in paths]
        short = [Path(path).expanduser().resolve().name.removesuffix(".json") for path in paths]
        self.names = [name if short.count(name) == 1 else path for name, path in zip(short, paths, strict=True)]
        _name_printed_scores(self.sides)
        self.figures: dict[str, Rows[Cell]] = {
            group: {name: _cells(row) for name, row in sorted(rows.items(), key=lambda row: row[0] != "step")}
            for group, rows in _grouped([side.figures for side in self.sides]).items()
        }
        self.replies: dict[str, Rows[Reply]] = _grouped([side.replies for side in self.sides])
        self.settings: Rows[str] = {}
        for kind in _aligned(side.settings for side in self.sides).values():
            rows = _aligned(one or {} for one in kind)
            sections = [key.partition(".")[0] for key in rows]
            for key in sorted(rows, key=lambda key: sections.index(key.partition(".")[0])):
                row = [None if one is None else _spelt(value) for one, value in zip(kind, rows[key], strict=True)]
                if len(set(row) - {None}) > 1:
                    self.settings[key] = _shortened(row)


def shown(number: float) -> str:
    if not math.isfinite(number):
        return "not finite"
    if isinstance(number, int) or 1e3 <= abs(number) < 1e12:
        return f"{number:,.0f}"
    return f"{number:.4f}" if number == 0 or 1e-3 <= abs(number) < 1e3 else f"{number:.3g}"


def _aligned(mappings: Iterable[Mapping[str, T]]) -> Rows[T]:
    each = list(mappings)
    return {key: [one.get(key) for one in each] for key in dict.fromkeys(key for one in each for key in one)}


def _grouped(sides: Sequence[Mapping[str, Mapping[str, T]]]) -> dict[str, Rows[T]]:
    """Scores come first, since they are what a run was for."""
    groups = {group: _aligned(one or {} for one in parts) for group, parts in _aligned(sides).items()}
    order = sorted(groups, key=lambda group: (group == TRAINING, group == HELD_OUT))
    return {group: groups[group] for group in order if groups[group]}


def _name_printed_scores(sides: Sequence[Side]) -> None:
    """What `easydel eval` prints doesn't name its file. It is taken for the only other one with as many rows."""
    for side in sides:
        if rows := side.figures.get(UNNAMED, {}).get("rows"):
            alike = {group for other in sides for group, own in other.figures.items() if own.get("rows") == rows}
            if len(named := alike - side.figures.keys()) == 1:
                side.figures[named.pop()] = side.figures.pop(UNNAMED)


def _cells(row: Sequence[Figure | None]) -> list[Cell | None]:
    known = [figure for figure in row if figure and math.isfinite(figure.value)]
    alike = len({figure.value for figure in known}) > 1 and all(one.basis == known[0].basis for one in known)
    sign = known[0].sign if alike else 0

    def cell(figure: Figure) -> Cell:
        plain = Cell(shown(figure.value), "" if figure.error is None else shown(figure.error))
        if not (sign and math.isfinite(figure.value)):
            return plain
        change = figure.value - known[0].value
        return plain._replace(
            change=("+" if change > 0 else "") + shown(change) if change else "",
            gain=(change * sign > 0) - (change * sign < 0),
            best=figure.value * sign == max(one.value * sign for one in known),
        )

    return [figure and cell(figure) for figure in row]


def _spelt(value: Any) -> str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    if value is None:
        return "unset"
    return value if value and isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _shortened(row: Sequence[str | None]) -> list[str | None]:
    """Long texts are shown from a little before the place where they part."""
    texts = [text for text in row if text is not None]
    if max(map(len, texts)) <= _LONGEST_SETTING:
        return list(row)
    start = max(0, len(os.path.commonprefix(texts)) - 40)  # noqa: RUF071 - these are no paths
    stop = start + _LONGEST_SETTING
    return [text and "…" * (start > 0) + text[start:stop] + "…" * (len(text) > stop) for text in row]
