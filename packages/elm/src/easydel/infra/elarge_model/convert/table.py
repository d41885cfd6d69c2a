"""The tables of docs/switching.md, made from the rules that convert."""

import json
from collections.abc import Iterable

from . import arguments
from .conversion import DIALECTS
from .rules import Rule


def markdown() -> str:
    parts = ["## Keys", "`easydel convert --table` prints this section. A `*` stands for any text."]
    parts += ["### In all three", _table(arguments.RULES)]
    for dialect in DIALECTS.values():
        defaults = ", ".join(f"`{key}: {json.dumps(value).strip(chr(34))}`" for key, value in dialect.defaults.items())
        own = [rule for rule in dialect.rules if rule not in arguments.RULES]
        parts += [f"### {dialect.name}", f"Unless the file sets them: {defaults}.", _table(own)]
    return "\n\n".join(parts) + "\n"


def _table(rules: Iterable[Rule]) -> str:
    rows: dict[str, list[str]] = {}
    for rule in rules:
        rows.setdefault(rule.meaning, []).extend(f"`{key}`" for key in rule.keys.split())
    lines = (f"| {', '.join(keys)} | {meaning} |" for meaning, keys in rows.items())
    return "\n".join(["| key | becomes |", "| --- | --- |", *lines])
