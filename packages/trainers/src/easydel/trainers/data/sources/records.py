"""Splits a table's lines into records, where a quotation mark may open a cell or be only text."""

import csv
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from easydel.infra.etils.notices import warn_once
from easydel.trainers.data.sources.limits import MAX_ROW_CHARACTERS, TOO_LONG
from easydel.trainers.data.sources.text_files import Numbered, TextFile

NO_SEPARATOR = "\x1f"
_PROSE = re.compile(r'[,;]\s|\d,\d{3}|""')  # which a line of an unquoted table would hardly hold
_UNCLOSED = 'a quoted cell is not closed properly; inside one, write " as ""'
_CURE = 'Put each cell that has a quotation mark in quotes, with " as "", or save the file as JSON Lines'


def _quotes_cells(lines: list[str], separator: str) -> bool | None:
    """Whether a table's first lines were written with quoting, if they tell. Many TSV files have none."""
    body, cell = "\n".join(lines) + "\n", rf'(?:"(?:[^"]|"")*+"|[^"{separator}\n]*+)'
    uneven = [line for line in lines if line.strip() and line.count(separator) != lines[0].count(separator)]
    doubled = re.search(rf'[^"{separator}\n]""|""[^"{separator}\n]', body)
    # The last cell may go on past these lines.
    if re.fullmatch(rf'(?:{cell}[{separator}\n])*+(?:"(?:[^"]|"")*+)?', body):
        return True if doubled or any(line.count('"') % 2 for line in uneven) else None
    return None if doubled or uneven else False


def records(text: TextFile, start: int, separator: str, spaced: bool) -> Iterator[Numbered]:
    """The cells of each record, from the header in line `start` on."""
    taken: list[str] = []
    problems: list[ValueError] = []
    size = 0

    def feed() -> Iterator[str]:
        nonlocal size
        for _, line in islice(text.lines(), start, None):
            if isinstance(line, ValueError):
                problems.append(line)
                line = "\n"
            taken.append(line)
            if (size := size + len(line)) > 2 * MAX_ROW_CHARACTERS:
                raise csv.Error("field limit")
            yield line

    def refusal(problem: str) -> ValueError:
        return ValueError(f"{text.path}, line {number}: {problem}")

    def is_row(line: str) -> bool:
        return line.count(separator) == width - 1 and not line.startswith(separator)

    head = text.sample.split("\n")[start : None if len(text.sample) < 2**15 else -1] or [""]
    width, lenient = head[0].count(separator) + 1, separator == "\t" or (separator == "|" and text.rules > 1)
    quotes = _quotes_cells(head, separator) if lenient and text.rules > 1 and not spaced else True
    quoting: Any = csv.QUOTE_NONE if quotes is False and '"' not in head[0] else csv.QUOTE_MINIMAL
    watchful = width > 1 and not lenient
    reader = csv.reader(feed(), delimiter=separator, skipinitialspace=spaced, strict=True, quoting=quoting)
    while True:
        number, size = start + reader.line_num + 1, 0
        taken.clear()
        problems.clear()
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise refusal(f"{TOO_LONG}, or close its quotation mark") from None
            plain = lenient and not problems and (text.rules == 1 or quotes is not True or len(taken) == 1)
            if plain and (text.rules == 1 or all(separator in line or line.isspace() for line in taken)):
                yield from enumerate((line.rstrip("\n").split(separator) for line in taken), number)
            elif text.rules > 1 and len(taken) > 1:  # Skipping it would lose every row that it has swallowed.
                raise refusal(_UNCLOSED) from None
            else:
                yield number, ValueError(_UNCLOSED)
            continue
        if cells is None:
            return
        if not quotes and is_row(taken[0]) and (len(taken) > 1 or len(cells) < width) and is_row(taken[-1]):
            end = f"the one in line {number + len(taken) - 1}"
            raise refusal(f"a quotation mark may be text, or open a cell that runs to {end}. {_CURE}")
        if len(taken) > 1 and watchful and all(is_row(line) and not _PROSE.search(line) for line in taken):
            watchful = False
            warn_once(f"{text.path}, line {number}: lines that look like rows are read as one quoted cell. {_CURE}.")
        if quoting == csv.QUOTE_NONE and len(cells) < width and '"' in taken[0]:
            raise refusal(f"this seems part of a quoted cell, but quotation marks above it are only text. {_CURE}")
        if separator == NO_SEPARATOR and text.rules > 1 and len(cells) > 1:
            cells = [separator.join(cells)]
        yield number, problems[0] if problems else cells
