"""Marks go into a chat to learn where, and whether, a template writes each part of it."""

import re
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

Message = dict[str, Any]

# Plain letters and digits, so that they pass through a template's trimming and JSON escaping unchanged.
OPEN, CLOSE = "zq7mark{}open", "zq7mark{}shut"
MARK = re.compile(r"zq7mark(\d+)(open|shut)")


def with_marks(message: Message, index: int) -> Message:
    """Marks go inside any outer white space, which a template may trim."""

    def mark(text: str) -> str:
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        return text[:start] + OPEN.format(index) + text[start:end] + CLOSE.format(index) + text[max(start, end) :]

    content = message.get("content")
    if isinstance(content, str):
        return message | {"content": mark(content)}
    if isinstance(content, list) and content and "text" in content[-1]:
        return message | {
            "content": [part | {"text": mark(part["text"])} if "text" in part else part for part in content]
        }
    return message


def positions(marked: str, text: str) -> list[tuple[int, str, int]]:
    """Each mark's message, edge, and position in `text`; none if marking changed anything else."""
    parts = MARK.split(marked)
    if "".join(parts[::3]) != text:
        return []
    return list(zip(map(int, parts[1::3]), parts[2::3], accumulate(map(len, parts[::3])), strict=False))


def shown(marked: str) -> set[int]:
    return {int(number) for number, _ in MARK.findall(marked)}


def shared_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the start that both have."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
