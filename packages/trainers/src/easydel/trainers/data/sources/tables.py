"""Finds a CSV file's header and separator, and names the cells of the records below it."""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Iterator
from itertools import islice, zip_longest

from easydel.infra.etils.notices import warn_once
from easydel.trainers.data.sources.columns import LABEL, PROMPT, REPLY, TEXT, column_name
from easydel.trainers.data.sources.limits import MAX_ROW_CHARACTERS, check_blanks
from easydel.trainers.data.sources.records import NO_SEPARATOR, records
from easydel.trainers.data.sources.text_files import Numbered, TextFile

_HEADER_SEARCH_LINES = 30
_PAIRS = (PROMPT, REPLY), (TEXT, LABEL), (("chosen",), ("rejected",))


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
                best = score, index, separator if len(cells) > 1 else NO_SEPARATOR, spaced
    if first is not None and first < best[1]:
        warn_once(f"{text.path}: taking line {best[1] + 1} for the header, not line {first + 1}; rows start below it.")
    return best[1:]


def _check_title(text: TextFile, start: int, separator: str, width: int) -> None:
    above = csv.reader(islice(io.StringIO(text.sample), start), delimiter=separator)
    if width > 1 and sum(len(cells) == width and all(cells) for cells in above) > 1:
        warn_once(f"{text.path}: the lines above the header in line {start + 1} look like rows, but are left out.")


def _is_header(cells: list[str], header: set[str], known: Collection[str], longest: int) -> bool:
    """Whether a record is the header of another file, joined to this one. No name is longer than `longest`."""
    if len(cells) == 1 and len(cells[0]) < 500:  # That file may have another separator.
        cells = re.split(r"[\t,;|](?! )", cells[0])
    names = {column_name(cell.strip('"')) if len(cell) <= longest else "?" for cell in cells} - {""}
    if not (used := names.intersection(known)):
        return names == header and len(names) > 1
    ours = header.intersection(known)
    paired = any(used.intersection(one) and used.intersection(other) for one, other in _PAIRS)
    return header <= names or (len(ours) > 1 and ours <= names) or (paired and names <= used | header)


def table_rows(text: TextFile, known: Collection[str]) -> Iterator[Numbered]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    start, separator, spaced = _find_header(text, known)
    header: list[str] = []
    blank = 0
    for number, cells in records(text, start, separator, spaced):
        if isinstance(cells, ValueError):
            yield number, cells
        elif not header:
            header = [cell.strip() for cell in cells]
            names = list(map(column_name, header))
            named, unnamed = set(names) - {""}, [index for index, name in enumerate(header) if index and not name]
            longest = max(map(len, (*header, *known))) + 2
            for name in sorted(name for name, count in Counter(names).items() if name and count > 1):
                if name in known:
                    raise ValueError(f"{text.path}, line {number}: the header names {name!r} twice")
                warn_once(f"{text.path}, line {number}: the header names {name!r} twice; only the last is read.")
            _check_title(text, start, separator, len(header))
        elif not any(stripped := [cell.strip() for cell in cells]):
            check_blanks(text.path, blank := blank + 1, number - blank)
            if text.rules == 1:  # Its positions count blank rows, which are slow to pass on.
                yield number, {}
        elif text.rules > 1 and _is_header(stripped, named, known, longest):
            if list(map(column_name, stripped)) != names:
                cure = "keep joined files apart, or if the line is a row, save the file as JSON Lines"
                raise ValueError(f"{text.path}, line {number}: this is a second header, unlike the first; {cure}")
            warn_once(f"{text.path}: rows that repeat the header are left out.")
        elif any(stripped[len(header) :]):
            problem = f"{len(cells)} cells under a header of {len(header)}; quote any cell that holds {separator!r}"
            yield number, ValueError(problem)
        elif stripped != header:
            if lost := next((index for index in unnamed if index < len(cells) and stripped[index]), None):
                warn_once(f"{text.path}: column {lost + 1} has values but no name in the header, so it is left out.")
            yield number, {name: cell for name, cell in zip_longest(header, cells) if name}
