"""What a rule is, and the draft of our config that rules fill in."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from ..problems import KeyPath, Problem, shown
from ..values import Bare

_PROMPT_ROOM = 1024


class Unsupported(ValueError):
    """A key asks for what our config can't say."""


class NoEffect(Exception):
    """A key changes nothing in this config."""


@dataclass
class Draft:
    """`given` is the peer's config over its defaults, without nulls. `values` is ours, by dotted path."""

    given: dict[str, Any]
    location: str
    devices: int | None
    method: str = "sft"
    values: dict[str, Any] = field(default_factory=dict)
    sources: dict[str, KeyPath] = field(default_factory=dict)
    no_effect: list[KeyPath] = field(default_factory=list)
    unsupported: list[Problem] = field(default_factory=list)
    notes: list[Problem] = field(default_factory=list)
    seen: set[str] = field(default_factory=set)  # the kinds of column that the data is said to have
    key: KeyPath = ()

    @contextmanager
    def reading(self, *key: str | int) -> Iterator[None]:
        """What is set, noted or raised inside is put down to this key, within the one that is being read."""
        outer, self.key = self.key, (*self.key, *key)
        try:
            yield
        except Unsupported as error:
            self.unsupported.append(Problem(self.key, str(error)))
        except NoEffect:
            self.no_effect.append(self.key)
        finally:
            self.key = outer

    def put(self, path: str, value: Any) -> None:
        self.values[path], self.sources[path] = value, self.key

    def note(self, message: str) -> None:
        self.notes.append(Problem(self.key, message))

    def has(self, section: str) -> bool:
        return any(path == section or path.startswith(f"{section}.") for path in self.values)

    def on(self, key: str) -> bool:
        return key in self.given and not is_off(self.given[key])

    @property
    def informs(self) -> list[dict[str, Any]]:
        return self.values.get("mixture.informs", [])

    @property
    def holds_out(self) -> bool:
        return self.has("mixture.eval_fraction") or any({"eval_files", "eval_split"} & {*one} for one in self.informs)


Action = Callable[[Draft, Any], None]
Condition = Callable[[Draft], bool]


@dataclass(frozen=True)
class Rule:
    """`keys` are names or globs, with spaces between. Rules run in order. `meaning` is the cell of the manual."""

    keys: str
    meaning: str
    action: Action
    when: Condition | None = None

    def covers(self, key: str) -> bool:
        return any(fnmatchcase(key, pattern) for pattern in self.keys.split())


@dataclass(frozen=True)
class Dialect:
    """`defaults` are the peer's own, under its own keys, wherever ours would differ. `begin` runs before any rule."""

    name: str
    defaults: Mapping[str, Any]
    rules: Sequence[Rule]
    begin: Callable[[Draft], None] = lambda draft: None


def prompt_room(draft: Draft) -> int:
    """For a peer that sets a prompt no limit."""
    draft.note(f"a prompt may have {_PROMPT_ROOM} tokens; for longer ones, raise trainer.max_length")
    return _PROMPT_ROOM


def is_off(value: Any) -> bool:
    """The peers read YAML 1.1, in which `no` and `off` are false."""
    return not value or (isinstance(value, str) and value.lower() in ("no", "off", "none", "false"))


def flag(value: Any) -> bool:
    if not is_off(value) and str(value).lower() not in ("true", "yes", "on", "1"):
        raise Unsupported(f"expected true or false, got {shown(value)}")
    return not is_off(value)


def number(value: Any) -> int | float:
    read = Bare(value.strip()).guess() if isinstance(value, str) else value
    if isinstance(read, bool) or not isinstance(read, int | float) or not abs(read) < 2**63:
        raise Unsupported(f"expected a number, got {shown(value)}")
    return int(read) if read == int(read) else read


def count(value: Any) -> int:
    if not isinstance(read := number(value), int) or read < 1:
        raise Unsupported(f"expected a whole number above 0, got {shown(value)}")
    return read


def text(value: Any) -> str:
    if isinstance(value, dict | list | None):
        raise Unsupported(f"expected text, got {shown(value)}")
    return str(value)


def items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def numbers(value: Any) -> list[float]:
    return [number(one) for one in items(value)]


def names(value: Any) -> list[str]:
    """From a list, or from text with commas."""
    return [name.strip() for one in items(value) for name in text(one).split(",") if name.strip()]


def mapping(value: Any) -> dict[str, Any]:
    """Without its nulls, which stand for unset keys. transformers also takes one as JSON in a string."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, dict):
        raise Unsupported(f"expected a mapping, got {shown(value)}")
    return {key: item for key, item in value.items() if item is not None}


def choice(meanings: Mapping[str, Any]) -> Callable[[Any], Any]:
    def read(value: Any) -> Any:
        if (name := text(value).strip().lower()) not in meanings:
            raise Unsupported(f"{shown(value)} has no counterpart; these have: {', '.join(meanings)}")
        return meanings[name]

    return read


def method(*methods: str) -> Condition:
    return lambda draft: draft.method in methods


def carry(keys: str, path: str, read: Callable[[Any], Any] = number, when: Condition | None = None) -> Rule:
    """Where `when` doesn't hold, the key has no effect."""
    return Rule(keys, f"`{path}`", lambda draft, value: draft.put(path, read(value)), when)


def switch(keys: str, path: str, value: Any, when: Condition | None = None) -> Rule:
    def action(draft: Draft, given: Any) -> None:
        if is_off(given):
            raise NoEffect
        draft.put(path, value)

    return Rule(keys, f"`{path}: {str(value).lower()}`", action, when)


def consulted(keys: str, meaning: str, when: Condition | None = None) -> Rule:
    """For a key that the rule of another reads."""
    return Rule(keys, meaning, lambda draft, value: None, when)


def ignore(draft: Draft, value: Any) -> None:
    raise NoEffect


def idle(keys: str) -> Rule:
    return Rule(keys, "No effect", ignore)


def lacking(keys: str, why: str, unless: Any = False, when: Condition | None = None) -> Rule:
    """Unsupported, but for the value at which the key does what we do anyway."""

    def action(draft: Draft, value: Any) -> None:
        if is_off(value) if unless is False else not is_off(value) if unless is True else value == unless:
            raise NoEffect
        raise Unsupported(why)

    return Rule(keys, f"Unsupported unless {'off' if unless is False else f'`{str(unless).lower()}`'}", action, when)


def remark(keys: str, message: str) -> Rule:
    """No effect on what is learned, but a user who set it would miss something."""

    def action(draft: Draft, value: Any) -> None:
        if not is_off(value):
            draft.note(message)
        raise NoEffect

    return Rule(keys, f"No effect: {message}", action)
