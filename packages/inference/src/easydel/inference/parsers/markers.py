"""Finds tags and special tokens in text that arrives in pieces."""

import re
from collections.abc import Collection, Iterable


class Markers:
    """`hidden` are those that a user never sees."""

    def __init__(self, tags: Iterable[str], hidden: Collection[str]):
        self.hidden = frozenset(hidden)
        self._all = self.hidden.union(tags) - {""}
        self._prefixes = {marker[:end] for marker in self._all for end in range(1, len(marker))}
        self._initial = re.compile("|".join({re.escape(marker[0]) for marker in self._all}) or "(?!)")

    def __contains__(self, text: str) -> bool:
        return text in self._all

    def split(self, text: str, final: bool) -> tuple[list[str], str]:
        """Markers and the stretches between them, and the end of `text` that may yet grow into a marker."""
        parts, done, undecided = [], 0, len(text)
        for initial in self._initial.finditer(text):
            if (start := initial.start()) < done:
                continue
            end = start + 1
            while end <= len(text) and text[start:end] in self._prefixes:
                end += 1
            if end > len(text) and not final:
                undecided = start
                break
            if marker := next((text[start:n] for n in range(end, start, -1) if text[start:n] in self._all), None):
                parts += [text[done:start], marker]
                done = start + len(marker)
        return [part for part in (*parts, text[done:undecided]) if part], text[undecided:]

    def visible(self, text: str) -> str:
        return "".join(part for part in self.split(text, final=True)[0] if part not in self.hidden)
