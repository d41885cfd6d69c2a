"""Gives a data file's text, with the number of each line."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from easydel.infra.etils.notices import warn_once
from easydel.infra.etils.text import SAMPLE_BYTES, detect_encoding
from easydel.trainers.data.sources.compression import open_bytes
from easydel.trainers.data.sources.limits import MAX_ROW_CHARACTERS, TOO_LONG, check_blanks

BYTE_ORDER_MARK = "\ufeff"

# A line's number, and what starts on it or the ValueError that kept that from being read.
Numbered = tuple[int, Any]

_ASCII_MIB = 256  # how far to look for a sample, so that a stream starts at once
_CURE = "set mixture.informs[].encoding, or save the file as UTF-8"
_UNDECODED = re.compile("[\udc80-\udcff]")


def _sample(path: Path, start: bytes, rules: int) -> tuple[bytes, int]:
    """What chardet is shown, and its first line. Plain ASCII tells it nothing, so that is passed over."""
    if b"\0" not in start and start[: SAMPLE_BYTES // 2].isascii() and len(start) == SAMPLE_BYTES:
        with open_bytes(path, rules) as file:
            line = 1
            for block in islice(iter(lambda: file.read(2**20), b""), _ASCII_MIB):
                if not block.isascii():
                    first = max(block.decode("ascii", "replace").index("\ufffd") - 80, 0)
                    return (block[first:] + file.read(SAMPLE_BYTES))[:SAMPLE_BYTES], line + block.count(b"\n", 0, first)
                line += block.count(b"\n")
    return start, 1


def _has_stray_bytes(sample: bytes) -> bool:
    """Edition 1 takes a file for UTF-8 if most of what isn't ASCII in it is that."""
    text = sample.decode("utf-8", "surrogateescape")
    return b"\0" not in sample and 0 < 2 * len(_UNDECODED.findall(text)) <= len(text) - len(
        text.encode("ascii", "ignore")
    )


class TextFile:
    """Undecodable bytes are kept as surrogates for `checked`, so that an error can name their line."""

    def __init__(self, path: Path, start: bytes, encoding: str | None, rules: int):
        self.rules = rules
        if rules == 1 and not encoding and _has_stray_bytes(start[: 2**18]):
            encoding = "utf-8"
        shown, line = (start, 1) if encoding else _sample(path, start, rules)
        try:
            self.path, self._encoding = path, encoding or detect_encoding(shown, path, _CURE, warn_once, line)
        except ValueError as error:
            raise ValueError(f"{error}. Otherwise unpack an archive, or save a workbook as CSV") from None
        sample = start[: 2**18].decode(self._encoding, "replace").removeprefix(BYTE_ORDER_MARK)
        self.sample = sample.replace("\r\n", "\n").replace("\r", "\n")

    @contextmanager
    def open(self) -> Iterator[IO[str]]:
        with open_bytes(self.path, self.rules) as file:
            try:
                yield io.TextIOWrapper(file, self._encoding, "surrogateescape")
            except UnicodeError as error:
                raise ValueError(f"{self.path} is cut short, or is not {self._encoding} ({error}); {_CURE}") from None

    def checked(self, number: int, source: str, value: Any) -> Numbered:
        """`value`, which was read from the text `source` at line `number`, unless some of that wasn't decoded."""
        if source.isascii() or not (undecoded := _UNDECODED.search(source)):
            return number, value
        problem = f"the row has bytes that are not {self._encoding.removesuffix('-sig')}; {_CURE}"
        return number + source.count("\n", 0, undecoded.start()), ValueError(problem)

    def lines(self) -> Iterator[Numbered]:
        """Each line with its "\\n"."""
        blank = 0
        with self.open() as file:
            for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
                if len(line) > MAX_ROW_CHARACTERS and line[-1] != "\n":
                    yield number, ValueError(TOO_LONG)
                    while line and line[-1] != "\n":
                        line = file.readline(MAX_ROW_CHARACTERS)
                elif line.isspace():
                    check_blanks(self.path, blank := blank + 1, number - blank)
                    yield number, line
                else:  # Files joined with `cat` have a byte-order mark at each seam.
                    yield self.checked(number, line, line.removeprefix(BYTE_ORDER_MARK))
