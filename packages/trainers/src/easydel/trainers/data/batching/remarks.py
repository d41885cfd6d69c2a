"""What a source's rows lose, or hold by mistake: counted as they are read, and worded as warnings."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from easydel.infra.etils import notices
from easydel.trainers.data.sources.columns import UNUSED, listed

_MOST_COLUMNS = 40  # that are named: every row may have new ones


class Remark(NamedTuple):
    topic: str  # "unused", "prompt" (in a row with `input`), "control", "dropped" or "truncated"
    detail: str  # the column, the token, or the cause with its cure
    length: int = 0  # in tokens, of a row that is too long


@contextmanager
def overheard() -> Iterator[list[str]]:
    """What `warn_once` says meanwhile, to be said again when the work comes from the cache."""
    logger, said = logging.getLogger(notices.__name__), []

    def listen(record: logging.LogRecord) -> bool:
        if record.levelno >= logging.WARNING:
            said.append(record.getMessage())
        return True

    logger.addFilter(listen)
    try:
        yield said
    finally:
        logger.removeFilter(listen)


@dataclass
class Remarks:
    """As JSON, so that a store keeps them."""

    rows: int = 0
    found: dict[str, dict[str, Any]] = field(default_factory=dict)  # topic: detail: [rows, the first, the longest]

    def add(self, where: str, remarks: Iterable[Remark]) -> None:
        self.rows += 1
        for topic, detail, length in remarks:
            details = self.found.setdefault(topic, {})
            if topic != "unused" or detail in details or len(details) < _MOST_COLUMNS:
                count, first, longest = details.get(detail, (0, where, 0))
                details[detail] = [count + 1, first, max(longest, length)]

    def warnings(self, name: str, whole: bool = True) -> Iterator[tuple[str, str]]:
        """Each warning, after what it is about. `whole` is false for a stretch of a stream."""

        def share(count: int) -> str:
            return f"{name}: {count} of {self.rows} rows{'' if whole else ' just read'} ({count / self.rows:.1%})"

        if columns := self.found.get("unused"):
            one, (_, first, _) = next(iter(columns.items()))
            yield (
                listed(sorted(columns)),
                f"{name}: training doesn't use the column{'s' * (len(columns) > 1)} {listed(columns)} (first in "
                f"{first}). To train on one, give it a known name with format_fields, or choose it with "
                f"content_field. format_fields: {{{one[:40]}: {UNUSED}}} says that it is left out on purpose.",
            )
        if {"instruction", "input"} <= (prompts := self.found.get("prompt", {})).keys():
            count, first, _ = prompts["input"]
            yield (
                "prompt",
                f"{share(count)} have no 'instruction', unlike others, so their 'input' alone is the prompt. The first "
                f"is {first}. Give them one, or put them in a file of their own.",
            )
        if tokens := self.found.get("control"):
            token, (_, first, _) = next(iter(tokens.items()))
            yield (
                "control",
                f"{share(sum(count for count, _, _ in tokens.values()))} have control tokens in their text. The first "
                f"is {first}, with {token}. The model reads each as that token, not as words, so an end token "
                "teaches it to stop in mid-reply. Remove or respell those that aren't meant.",
            )
        for fate in ("dropped", "truncated"):
            for cause, (count, first, longest) in self.found.get(fate, {}).items():
                size = f", and the longest has {longest} tokens" if longest else ""
                yield (
                    fate + cause,
                    f"{share(count)} are {fate}, since {cause}. The first is {first}{size}. "
                    f"`easydel data CONFIG --only {fate}` shows them.",
                )
