"""Finds the rows in JSON text, each with its line, which streaming parsers don't tell."""

import json
import re
from collections.abc import Collection, Iterator
from itertools import chain
from typing import IO, Any

from easydel.infra.etils.notices import note_once, warn_once
from easydel.trainers.data.sources.columns import column_name, listed
from easydel.trainers.data.sources.json_values import Parser, is_bare_message, json_problem, named_chat
from easydel.trainers.data.sources.limits import MAX_ROW_CHARACTERS, TOO_LONG, LimitError
from easydel.trainers.data.sources.text_files import BYTE_ORDER_MARK, Numbered, TextFile

_BLOCK = 2**18
_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_WRAPPERS = ("data", "rows", "records", "items", "examples", "train")
_WRAPPED = re.compile(rf'"(?:{"|".join(_WRAPPERS)})"\s*:\s*\[')
_WRAPPED_FIRST = re.compile(rf"\s*\{{\s*{_WRAPPED.pattern}")
# Columns that make no row by themselves, and that may as well describe a whole file.
_DESCRIPTIVE = {"language", "system", "system_prompt", "tools", "label", "labels", "path", "file_name"}


def json_rows(text: TextFile, suffix: str, known: Collection[str]) -> Iterator[Numbered]:
    if _by_line(text, suffix):
        parser = Parser(text.rules)
        for number, line in text.lines():
            if isinstance(line, ValueError):
                yield number, line
            elif line := line.strip():
                yield number, parser.row(line.removesuffix(","))
    else:
        with text.open() as file:
            yield from _Document(text, file).rows(known)


def _by_line(text: TextFile, suffix: str) -> bool:
    """Only reading by line can go on after a syntax error, so it is used unless the first line rules it out."""
    first, rest = (part.strip() for part in text.sample.lstrip().partition("\n")[::2])
    if first.startswith("["):
        return text.rules > 1 and bool(rest) and isinstance(named_chat(Parser(1).row(first.removesuffix(","))), dict)
    if suffix == "json":
        return first.endswith("}") and bool(rest)
    return first != "{" and (text.rules == 1 or bool(rest) or not _WRAPPED.search(first))


def _is_row(value: Any, known: Collection[str]) -> bool:
    return isinstance(value, dict) and any(
        name in known and name not in _DESCRIPTIVE for name in map(column_name, value)
    )


class _Document:
    """An array, which an object may wrap, or values one after another. No row can be found after a syntax error."""

    def __init__(self, text: TextFile, file: IO[str]):
        self._text, self._file, self._parser = text, file, Parser(text.rules)
        self._buffer, self._position, self._line = file.read(_BLOCK).removeprefix(BYTE_ORDER_MARK), 0, 1

    def rows(self, known: Collection[str]) -> Iterator[Numbered]:
        if self._text.rules == 1 and (wrapper := _WRAPPED_FIRST.match(self._buffer)):
            self._advance(wrapper.end() - 1)
            yield from self._elements()
            return
        if self._next() == "[":
            is_chat = yield from self._array(known)
            if self._next() and not is_chat:
                raise self._error("there is more text after the end of the JSON array; keep joined files apart")
        elif self._text.rules > 1 and self._next() == "{" and self._is_wrapper(known):
            yield from self._wrapped(known)
            if self._next():
                raise self._error("there is more text after the object that holds the rows; keep joined files apart")
        while self._next():
            yield self._take()

    def _array(self, known: Collection[str]) -> Any:
        """An array of messages is one chat, unless the config takes their keys for columns. Returns whether it was."""
        line, elements = self._line, self._elements()
        if not (first := next(elements, None)):
            return False
        if self._text.rules == 1 or "role" in known or "from" in known or not is_bare_message(first[1]):
            yield from chain([first], elements)
            return False
        messages, size = [], 0
        for _, message in chain([first], elements):
            messages.append(message)
            if (size := size + len(str(message))) > MAX_ROW_CHARACTERS:
                raise ValueError(f"{self._text.path}, line {line}: an array of messages is one chat, and {TOO_LONG}")
        yield line, next((message for message in messages if isinstance(message, ValueError)), messages)
        return True

    def _elements(self) -> Iterator[Numbered]:
        self._advance(self._position + 1)
        while self._continues("]", "array"):
            yield self._take()

    def _is_wrapper(self, known: Collection[str]) -> bool:
        try:
            self._parse()
        except LimitError:
            return True
        values = json.JSONDecoder(strict=False).raw_decode(self._buffer, self._position)[0]
        arrays = [key for key in _WRAPPERS if isinstance(values.get(key), list)]
        # A row may have an array by such a name, but hardly as its first column, and with rows inside.
        opens_with_rows = (key := next(iter(values), None)) in arrays and any(
            _is_row(v, known) for v in values[key][:1]
        )
        return opens_with_rows or (bool(arrays) and not _is_row(values, known))

    def _wrapped(self, known: Collection[str]) -> Iterator[Numbered]:
        start, read, others, has_data = self._line, None, list[str](), False
        self._advance(self._position + 1)
        while self._continues("}", "object"):
            if self._next() != '"' or not isinstance(key := self._take()[1], str) or self._next() != ":":
                raise self._error("not valid JSON (expecting a key and a colon)")
            self._advance(self._position + 1)
            if self._next() == "[" and key in _WRAPPERS:
                if read:
                    raise self._error(f"both {read!r} and {key!r} hold rows; put them in one array")
                read = key
                yield from self._array(known)
                continue
            others = [*others[:9], key]
            has_data |= self._next() == "[" or column_name(key) in known
            for _ in self._elements() if self._next() == "[" else [self._take()]:
                pass
        if not read:
            raise ValueError(f"{self._text.path}, line {start}: {TOO_LONG}")
        if others:
            tell = warn_once if has_data else note_once
            tell(f"{self._text.path}: the rows are those under {read!r}; leaving out {listed(others)}.")

    def _continues(self, closing: str, what: str) -> bool:
        if not (character := self._next()):
            raise self._error(f"the file ends before its JSON {what} does")
        if character == closing:
            self._advance(self._position + 1)
        return character != closing

    def _next(self) -> str:
        """Go to the next value or bracket, and give its first character: none at the end of the file."""
        while True:
            self._advance(_BETWEEN_VALUES.match(self._buffer, self._position).end())  # type: ignore[union-attr]
            if self._position < len(self._buffer) or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def _take(self) -> Numbered:
        value, end = self._parse()
        numbered = self._text.checked(self._line, self._buffer[self._position : end], value)
        self._advance(end)
        return numbered

    def _parse(self) -> tuple[Any, int]:
        while True:
            try:
                value, end = self._parser.row_at(self._buffer, self._position)
            except (ValueError, RecursionError) as error:
                # A value that the end of the buffer cuts off fails there, or at the start of its open string.
                cut_off = isinstance(error, json.JSONDecodeError) and (
                    error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated")
                )
                if cut_off and len(self._buffer) - self._position > MAX_ROW_CHARACTERS:
                    raise LimitError(*self._error(TOO_LONG).args) from None
                if cut_off and self._read_more():
                    continue
                self._advance(getattr(error, "pos", self._position))
                ended = cut_off and ("Unterminated" in str(error) or not self._buffer[self._position :].strip())
                raise self._error(json_problem(error) + ("; the file is cut short" if ended else "")) from None
            # A number may go on past the end of the buffer.
            if not isinstance(value, int | float) or end < len(self._buffer) - 2 or not self._read_more():
                return value, end

    def _read_more(self) -> bool:
        if more := self._file.read(max(len(self._buffer) - self._position, _BLOCK)):
            self._buffer, self._position = self._buffer[self._position :] + more, 0
        return bool(more)

    def _advance(self, position: int) -> None:
        self._line, self._position = self._line + self._buffer.count("\n", self._position, position), position

    def _error(self, problem: str) -> ValueError:
        return ValueError(f"{self._text.path}, line {self._line}: {problem}")
