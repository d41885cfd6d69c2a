"""What validation finds, and how it is worded."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from typing import Any

KeyPath = tuple[str | int, ...]

# A search costs a few milliseconds, and a file that isn't a config at all can have thousands of keys.
MAX_SUGGESTIONS = 50


@dataclass(frozen=True)
class Problem:
    """One mistake. `origin` is `file:line`, an override, or empty for a config that came from Python."""

    path: KeyPath
    message: str
    origin: str = ""

    def __str__(self) -> str:
        return ": ".join(filter(None, (self.origin, dotted(self.path), self.message)))


class ConfigError(ValueError):
    """A config that can't be used. `problems` lists every mistake found, and the message has a line for each."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__(list(problems))
        self.problems = list(problems)

    def __str__(self) -> str:
        heading = [f"the config has {len(self.problems)} problems:"] if len(self.problems) > 1 else []
        return "\n  ".join([*heading, *map(str, self.problems)])


@dataclass
class Findings:
    """Gathers what the checks find, so that one pass reports everything.

    `obstacles` stop only training. They are errors to `validate` and `train`, and warnings to the other commands.
    `deferred` problems stop only what scores or generates, and are warnings to the rest.
    """

    errors: list[Problem] = field(default_factory=list)
    unknown: list[Problem] = field(default_factory=list)
    no_effect: list[KeyPath] = field(default_factory=list)
    obstacles: list[Problem] = field(default_factory=list)
    cautions: list[Problem] = field(default_factory=list)
    deferred: list[Problem] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def error(self, path: KeyPath | str, message: str) -> None:
        self.errors.append(Problem(split(path), message))

    def obstacle(self, path: KeyPath | str, message: str) -> None:
        self.obstacles.append(Problem(split(path), message))

    def caution(self, path: KeyPath | str, message: str) -> None:
        self.cautions.append(Problem(split(path), message))

    def defer(self, section: str) -> None:
        """Defers the errors in a section's keys."""
        spared = [problem for problem in self.errors if problem.path[1:] and problem.path[0] == section]
        self.errors = [problem for problem in self.errors if problem not in spared]
        self.deferred += spared

    def sound(self, *paths: str) -> bool:
        """Whether no error touches these keys, so that a rule about them would report no mere echo."""
        pairs = ((split(path), problem.path) for path in paths for problem in self.errors)
        return not any(ours[: len(theirs)] == theirs[: len(ours)] for ours, theirs in pairs)


def split(path: KeyPath | str) -> KeyPath:
    return tuple(path.split(".")) if isinstance(path, str) else path


def dotted(path: KeyPath) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).removeprefix(".")


def schema_path(path: KeyPath) -> str:
    """A path as the schema names it: `mixture.informs.split`, with no list indices."""
    return ".".join(part for part in path if isinstance(part, str))


def shown(value: Any) -> str:
    """A value as a message quotes it. Containers are only named: they may be large, or hold a token."""
    if isinstance(value, dict | list | tuple):
        return "a mapping" if isinstance(value, dict) else "a list"
    text = {None: "null", True: "true", False: "false"}[value] if isinstance(value, bool | None) else repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def regex_fault(pattern: str) -> str | None:
    """Why some text is not a regular expression, if it isn't."""
    try:
        re.compile(pattern)
    except (re.error, OverflowError) as error:
        return str(error)
    except RecursionError:
        return "it nests too deeply"
    return None


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    word = word[:80].lower().replace("-", "_")

    def likeness(name: str) -> float:
        name = name.lower().replace("-", "_")
        # difflib takes two swapped letters, the commonest slip, for two separate edits.
        return 1.0 if sorted(name) == sorted(word) else SequenceMatcher(None, word, name).ratio()

    best = max(known, key=likeness, default=None)
    return best if best is not None and likeness(best) >= cutoff else None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    match = nearest(word, known)
    return f"; did you mean {match!r}?" if match else ""
