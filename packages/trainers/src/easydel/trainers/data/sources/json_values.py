"""Parses a row's JSON without losing a repeated key or the spelling of a number."""

import json
from typing import Any, Self

from easydel.trainers.data.sources.columns import LABEL, column_name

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
        self._spelt, self._repeated = False, list[str]()

    def _float(self, spelling: str) -> float:
        if repr(number := float(spelling)) == spelling:
            return number
        self._spelt = True
        return Number(spelling)

    def _object(self, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        values = dict(pairs)
        if len(values) < len(pairs):
            self._repeated += [key for key, item in pairs if item is not values[key] and item != values[key]]
        return values

    def row_at(self, text: str, position: int) -> tuple[Any, int]:
        """The row that starts at `position`, or the ValueError that makes it a broken one; and where it ends."""
        self._spelt, self._repeated = False, []
        row, end = self._decoder.raw_decode(text, position)
        if self._repeated:
            row = ValueError(f"the key {self._repeated[0][:40]!r} is given twice, with different values; remove one")
        elif self._spelt and isinstance(row, dict):
            row = {name: spelt_cell(name, cell) for name, cell in row.items()}
        elif self._spelt:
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
