"""A row's columns: the names that we know, and what their cells hold."""

import ast
import json
import math
import re
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import Any

Columns = dict[str, Any]

# Where a row has several columns of one group, the first one wins.
CHAT = ("messages", "conversations", "conversation")
PROMPT = ("prompt", "instruction", "question", "problem", "query", "input")
REPLY = ("completion", "output", "answer", "response", "solution", "target")
TEXT = ("text", "content", "sentence", "caption", "transcription", "transcript")
LABEL = ("label", "labels")
IMAGE = ("image", "images", "img", "image_path", "file_name")
AUDIO = ("audio", "audio_path", "file_name", "path")
MASK = ("loss_mask", "completion_mask", "assistant_masks")
SIDES = ("chosen", "rejected")  # of a pair, which needs both
MEDIA = frozenset(
    medium + ending
    for medium in ("image", "img", "audio", "video")
    for ending in ("", "s", "_path", "_paths", "_file", "_files")
)
UNUSED = "unused"  # the name for any column that the user leaves out on purpose
_OPTIONAL = ("system", "system_prompt", "input", "context", "history", "tools", "language")
KNOWN_COLUMNS = frozenset(
    (*CHAT, *PROMPT, *REPLY, *TEXT, *LABEL, *IMAGE, *AUDIO, *MASK, *_OPTIONAL, *SIDES, "input_ids")
)
MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content|value)["']\s*:""")
_STRING_OR_GAP = re.compile(r"""('(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)|\}\s+\{""", re.DOTALL)


@lru_cache(maxsize=4096)
def column_name(name: Any) -> str:
    return re.sub(r"[\s_-]+", "_", str(name).strip(" \t\r\n\xa0\ufeff\u200b").lower())


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def columns_of(values: Any, renames: Mapping[str, str]) -> Columns:
    """A row under its canonical column names. `renames` may give each pair as old: new or as new: old."""
    if isinstance(values, ValueError):
        raise values
    if isinstance(values, str):
        values = {"text": values}
    if not isinstance(values, dict | Mapping):
        raise ValueError(f"a row must be an object with named columns, not {describe(values)}")
    row = {column_name(name): value for name, value in values.items()}
    moved = {}
    for old, new in renames.items():
        if old in KNOWN_COLUMNS and new in row and new != UNUSED and (old not in row or new not in KNOWN_COLUMNS):
            old, new = new, old
        if old in row:
            moved[new] = row.pop(old)
        elif new not in row and new not in (*_OPTIONAL, UNUSED) and old not in _OPTIONAL:
            raise ValueError(f"format_fields renames {old!r}, but the row's columns are {listed(values)}")
    # A renamed column is the user's choice, and must not lose to another column of its group.
    for group in (CHAT, PROMPT[:-1], REPLY, TEXT) if moved else ():
        if any(name in moved for name in group):
            row = {name: value for name, value in row.items() if name not in group}
    return row | moved if moved else row


def find(row: Columns, names: Iterable[str]) -> str | None:
    """The first of `names` that the row has a value for, else the first that it has at all."""
    empty = None
    for name in names:
        if name in row:
            if not is_blank(row[name]):
                return name
            empty = empty or name
    return empty


def filled(row: Columns, name: str) -> Any:
    if is_blank(row[name]):
        raise ValueError(f"{name!r} is empty")
    return row[name]


def lacking(row: Columns, problem: str, keys: str = "format_fields") -> ValueError:
    return ValueError(f"found the columns {listed(row)}, but {problem}; name your own columns with {keys}")


def unknown_columns(row: Columns, accepted: str, keys: str = "format_fields or content_field") -> ValueError:
    return lacking(row, f"this kind of training needs {accepted}", keys)


def listed(names: Iterable[str]) -> str:
    return ", ".join(repr(str(name)[:40]) for name in names) or "(none)"


def describe(value: Any) -> str:
    return "null" if value is None else f"{type(value).__name__} {str(value)[:40]!r}"


def structured(value: Any, name: str) -> Any:
    """A list or an object, which a table's cell holds as JSON, or as pandas prints a list of dicts."""
    if isinstance(value, str):
        try:
            if re.match(r"\s*\[\s*\{\s*'", value):
                # An array of dicts is printed with no commas between them.
                return ast.literal_eval(_STRING_OR_GAP.sub(lambda match: match[1] or "}, {", value.strip()))
            return json.loads(value)
        except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            raise ValueError(f"{name!r} must be a list or hold one as JSON, not {describe(value)}") from None
    return value.tolist() if hasattr(value, "tolist") else value


def as_text(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if is_blank(value):
        raise ValueError(f"{name!r} is missing")
    if isinstance(value, list | tuple):
        # These may be alternative answers, words, or a whole column, and none of those can be run together.
        if len(value) > 1 and not any(isinstance(part, dict) for part in value):
            raise ValueError(f"{name!r} must be one text, not a list of {len(value)} values; join them or choose one")
        return "".join(as_text(part, name) for part in value)
    if isinstance(value, dict) and value.get("text") is not None:
        return as_text(value["text"], name)
    if isinstance(value, dict) and "image" in str(value.get("type")):
        raise ValueError(f"{name!r} holds an image, which this model can't read")
    if isinstance(value, dict | bytes):
        raise ValueError(f"{name!r} must be text, not {describe(value)}")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def without_nulls(value: Any) -> Any:
    """Arrow gives each object in a column every key that any of them has, with null where it had none."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return [without_nulls(item) for item in value] if nested else value


def objects(value: Any, name: str) -> list[dict[str, Any]]:
    value = structured(value, name)
    items = [structured(item, name) for item in (value if isinstance(value, list | tuple) else [value])]
    if not all(isinstance(item, dict) for item in items):
        raise ValueError(f"{name!r} must be a list of objects, not {describe(value)}")
    return items
