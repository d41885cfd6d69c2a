"""Finds a CSV file's header and separator, and gives the records below it."""

import csv
import io
from collections.abc import Collection, Iterator
from itertools import islice, zip_longest

from easydel.infra.etils.notices import warn_once
from easydel.trainers.data.sources.columns import column_name
from easydel.trainers.data.sources.text_files import MAX_ROW_CHARACTERS, TOO_LONG, Numbered, TextFile

_HEADER_SEARCH_LINES = 30


def _find_header(text: TextFile, known: Collection[str]) -> tuple[int, str, bool]:
    """The header is the early line that names most known columns: its index, its separator, and if spaces follow it."""
    best, first = ((-1, 0), 0, ",", False), None
    for index, line in enumerate(islice(io.StringIO(text.sample), _HEADER_SEARCH_LINES)):
        for separator in "\t,;|":
            cells = next(csv.reader([line.strip("\r\n\ufeff")], delimiter=separator, skipinitialspace=True), [])
            names = {column_name(cell) for cell in cells} - {""}
            score = len(names.intersection(known)), len(names)
            # Once a full row follows a header, a later line of known names is only data.
            if best[0][0] > score[0] and best[0][1] == score[1] > 1 and separator == best[2] and first == best[1]:
                return best[1:]
            if score[0] and first is None:
                first = index
            if names and score > best[0]:
                # One column has no separator, so none that its text holds may split it.
                spaced = line.count(separator + " ") == len(cells) - 1 > 0
                best = score, index, separator if len(cells) > 1 else "\x1f", spaced
    if first is not None and first < best[1]:
        warn_once(f"{text.path}: taking line {best[1] + 1} for the header, not line {first + 1}; rows start below it.")
    return best[1:]


def table_rows(text: TextFile, known: Collection[str]) -> Iterator[Numbered]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    start, separator, spaced = _find_header(text, known)
    header: list[str] = []
    for number, cells in _records(text, start, separator, spaced):
        if isinstance(cells, ValueError):
            yield number, cells
        elif not header:
            header = [cell.strip() for cell in cells]
            names = [name for name in map(column_name, header) if name in known]
            if repeated := {name for name in names if names.count(name) > 1}:
                raise ValueError(f"{text.path}, line {number}: the header names {min(repeated)!r} twice")
        elif any(cell.strip() for cell in cells[len(header) :]):
            problem = f"{len(cells)} cells under a header of {len(header)}; quote any cell that holds {separator!r}"
            yield number, ValueError(problem)
        elif [cell.strip() for cell in cells] != header:
            yield number, {name: cell for name, cell in zip_longest(header, cells) if name}


def _records(text: TextFile, start: int, separator: str, spaced: bool) -> Iterator[Numbered]:
    taken: list[str] = []
    problems: list[ValueError] = []

    def feed() -> Iterator[str]:
        for _, line in islice(text.lines(), start, None):
            if isinstance(line, ValueError):
                problems.append(line)
                line = "\n"
            taken.append(line)
            yield line

    reader = csv.reader(feed(), delimiter=separator, skipinitialspace=spaced, strict=True)
    while True:
        number = start + reader.line_num + 1
        taken.clear()
        problems.clear()
        try:
            cells = next(reader, None)
            if cells is None:
                return
            yield number, problems[0] if problems else cells
        except csv.Error as error:
            if "field limit" in str(error):
                raise ValueError(f"{text.path}, line {number}: {TOO_LONG}, or close its quotation mark") from None
            if separator == "\t" and not problems:  # Many TSV files quote nothing, so a quotation mark is only text.
                yield from enumerate((line.rstrip("\n").split("\t") for line in taken), number)
            else:
                yield number, ValueError('a quoted cell is not closed properly; inside one, write " as ""')
