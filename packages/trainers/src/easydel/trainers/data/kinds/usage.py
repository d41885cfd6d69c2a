"""Which of a row's columns training reads, and what they say."""

import hashlib
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from easydel.trainers.data.chat.messages import holds_messages
from easydel.trainers.data.sources.columns import (
    CHAT,
    MEDIA,
    PROMPT,
    REPLY,
    SIDES,
    TEXT,
    UNUSED,
    Columns,
    column_name,
    find,
    is_blank,
    listed,
    structured,
)

# Where two columns say the same, the earlier one here is the one that is read.
_SPOKEN = (*CHAT, *PROMPT, *REPLY, *TEXT, "context", "history", "system", "system_prompt")
_RANKS = {name: rank for rank, name in enumerate(_SPOKEN)}
FOR_TEMPLATE = ("tools", "chat_template_kwargs")
_MEDIA_FILE = re.compile(r"\.(png|jpe?g|webp|bmp|gif|tiff?|wav|flac|ogg|mp3|mp4|avi|mov|mkv|webm)\s*$", re.IGNORECASE)


def holds(value: Any) -> bool:
    """Whether a cell has anything to lose."""
    if isinstance(value, str):
        return not is_blank(value) and value not in ("[]", "{}")
    return len(value) > 0 if isinstance(value, list | tuple | dict) else not is_blank(value)


def needed(read: Callable[[Columns], Any], columns: Columns, sure: Collection[str] = ()) -> set[str]:
    """The columns of a conversation: `sure`, and those without which `read` finds something else."""
    doubtful = [name for name in columns if name in _RANKS and name not in sure and holds(columns[name])]
    doubtful.sort(key=_RANKS.__getitem__, reverse=True)
    used = {*sure, *doubtful, *FOR_TEMPLATE}
    if doubtful and (sure or not _is_usual(doubtful, columns)):
        whole = read(columns)
        for name in doubtful:
            rest = {other: value for other, value in columns.items() if other != name}
            with suppress(ValueError):
                if read(rest) == whole:
                    columns = rest
                    used.remove(name)
    return used


def _is_usual(names: list[str], columns: Columns) -> bool:
    """Whether a row is of a common shape that has no column to spare, which saves reading it again."""
    if names == ["output", "input", "instruction"]:
        return not holds_messages(columns["instruction"])
    return len(names) == 1 or (len(names) == 2 and names[0] in REPLY and names[1] in PROMPT)


def unused(values: Any, columns: Columns, used: Collection[str], renames: Mapping[str, str]) -> Iterator[str]:
    """The names, as the file spells them, of the cells that aren't read."""
    for spelt, value in values.items() if isinstance(values, Mapping) else ():
        name = column_name(spelt)
        # The cell may have been renamed, or have lost its name to another.
        places = [name] if name in columns and columns[name] is value else [n for n in columns if columns[n] is value]
        places += [side for side in SIDES if name == f"{side}_messages" and columns.get(side) is value]
        if not any(place in used for place in places) and renames.get(name) != UNUSED and holds(value):
            yield str(spelt)


def repeats(name: str, columns: Columns, cells: Collection[list[str]]) -> bool:
    """Whether a column only says again what `cells` do, as UltraFeedback's `prompt` and `messages`."""
    if name not in (*CHAT, *PROMPT) or name not in columns:
        return False
    texts = texts_of(columns[name], name)
    return any(all(text in said for text in texts) for said in cells)


def check_media(columns: Columns, readable: Collection[str]) -> None:
    for name, value in columns.items():
        is_file = name in ("file_name", "path") and isinstance(value, str) and _MEDIA_FILE.search(value)
        is_media = name in MEDIA and holds(value) and not isinstance(value, int | float)
        if (is_media or is_file) and name not in readable:
            raise ValueError(
                f"{name!r} holds media that this model can't read in this training; choose a model that can, or "
                f"leave it out with format_fields: {{{name}: {UNUSED}}}"
            )


def check_choice(values: Any, chosen: str) -> None:
    """Names that differ only in case or spacing are one name."""
    names = [name for name in values if column_name(name) == chosen] if isinstance(values, Mapping) else []
    if len(names) > 1:
        raise ValueError(f"content_field may mean any of the columns {listed(names)}; rename all but one in the file")


def check_prompt(columns: Columns, used: Collection[str]) -> None:
    """Beside an instruction, `input` is only its detail, and can't stand in for one that is missing."""
    if "input" in used and find(columns, PROMPT) == "input" and (name := find(columns, PROMPT[:-1])):
        # A table that mixes shapes leaves another shape's reply empty along with its prompt.
        mixed = name != "instruction" and any(reply in columns and is_blank(columns[reply]) for reply in REPLY)
        if not mixed:
            raise ValueError(f"{name!r} is empty; to make 'input' the prompt, set format_fields: {{input: prompt}}")


def texts_of(value: Any, name: str) -> list[str]:
    """What a cell says, the same in every file format."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError):
            value = structured(value, name)
    return list(_leaves(value))


def _leaves(value: Any) -> Iterator[str]:
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), str):
            yield value
        elif isinstance(value, dict):
            waiting += [value[key] for key in sorted(value, key=str)]
        elif isinstance(value, list | tuple):
            waiting += reversed(value)
        elif isinstance(value, int | float):
            yield str(value).lower() if isinstance(value, bool) else str(value)


def content_key(cells: Collection[list[str]], *data: bytes) -> int:
    """64 evenly spread bits from a row's texts and bytes, whatever its columns are called."""
    text = "\1".join(sorted("\0".join(texts) for texts in cells if texts))
    return int.from_bytes(hashlib.sha256(b"".join([text.encode(errors="replace"), *data])).digest()[:8])
