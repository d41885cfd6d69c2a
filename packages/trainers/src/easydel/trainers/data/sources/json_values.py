"""Parses a row's JSON without losing a repeated key or the spelling of a number."""

import json
from typing import Any, Self

from easydel.trainers.data.sources.columns import LABEL, MESSAGES_AS_TEXT, TEXT, column_name

_TEXT_KEYS = ("content", "value", "text")  # of a message, or of a part of one


class Number(float):
    """As text it is spelt as in its file: the answer `3.10` is not `3.1`."""

    __slots__ = ("_spelling",)
    _spelling: str

    def __new__(cls, spelling: Any, value: float | None = None) -> Self:
        number = super().__new__(cls, spelling if value is None else value)
        number._spelling = str(spelling)
        return number

    def __str__(self) -> str:
        return self._spelling


def _spelt_in_text(value: Any, is_text: bool) -> Any:
    """A template must print the numbers in a tool call as it does for transformers, so those are plain."""
    if isinstance(value, dict):
        return {key: _spelt_in_text(item, is_text and key in _TEXT_KEYS) for key, item in value.items()}
    if isinstance(value, list):
        return [_spelt_in_text(item, is_text) for item in value]
    return float(value) if isinstance(value, Number) and not is_text else value


def spelt_cell(column: str, value: Any) -> Any:
    """The labels `1.0` and `1e0` are one class."""
    return _spelt_in_text(value, column_name(column) not in LABEL)


class Parser:
    """Edition 1 of the data rules takes whatever Python's parser gives."""

    def __init__(self, rules: int):
        hooks: dict[str, Any] = {"parse_float": self._float, "object_pairs_hook": self._object} if rules > 1 else {}
        self._decoder = json.JSONDecoder(strict=False, **hooks)
        self.spelt, self.repeated = False, list[str]()

    def _float(self, spelling: str) -> float:
        if repr(number := float(spelling)) == spelling:
            return number
        self.spelt = True
        return Number(spelling)

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(pairs)
        if len(values) < len(pairs):
            self.repeated += [key for key, item in pairs if item is not values[key] and item != values[key]]
        return values

    def row_at(self, text: str, position: int) -> tuple[Any, int]:
        """The row that starts at `position`, or the ValueError that makes it a broken one; and where it ends."""
        self.spelt, self.repeated = False, []
        row, end = self._decoder.raw_decode(text, position)
        if self.repeated:
            row = ValueError(f"the key {self.repeated[0][:40]!r} is given twice, with different values; remove one")
        elif self.spelt and isinstance(row, dict):
            row = {name: spelt_cell(name, cell) for name, cell in row.items()}
        elif self.spelt:
            row = _spelt_in_text(row, True)
        return row, end

    def row(self, text: str) -> Any:
        """Here a syntax error too makes a broken row."""
        try:
            row, end = self.row_at(text := text.strip(" \t\r\n"), 0)
            if end < len(text):
                raise json.JSONDecodeError("Extra data", text, end)
        except (ValueError, RecursionError) as error:
            return ValueError(json_problem(error))
        return row


def with_exact_chats(row: dict[str, Any]) -> Any:
    """A chat may be JSON inside a cell. It stays text, unless Python's parser would lose something of it."""
    for name, cell in row.items():
        if isinstance(cell, str) and MESSAGES_AS_TEXT.match(cell) and column_name(name) not in TEXT:
            parser = Parser(2)
            chat = parser.row(cell)
            if parser.repeated:
                return chat
            if parser.spelt and isinstance(chat, list):
                row = row | {name: chat}
    return row


def json_problem(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
    return "not valid JSON (nested too deeply)" if isinstance(error, RecursionError) else f"not valid JSON ({error})"


def is_bare_message(value: Any) -> bool:
    """A message with no column beside it, as a label would be."""
    if not isinstance(value, dict) or any(column_name(key) in LABEL for key in value):
        return False
    return ("role" in value and ("content" in value or "tool_calls" in value)) or ("from" in value and "value" in value)


def named_chat(row: Any) -> Any:
    """A row that is only a list of messages gets a column for them."""
    return {"messages": row} if isinstance(row, list) and any(map(is_bare_message, row)) else row
