"""The schema for editors, as JSON Schema, and for people, as Markdown."""

import json
from typing import Any

from . import upstream
from .rules import MODEL_SECTIONS
from .schema import Field, Section, sections_in
from .types import SCHEMA


def json_schema() -> dict[str, Any]:
    """Types, ranges and names. The rules that span keys are left to `easydel validate`."""
    schema = SCHEMA.json_schema("")
    paths = {"type": ["string", "array"], "items": {"type": "string"}}
    schema["properties"]["extends"] = paths | {"description": "Files that this one is layered on."}
    schema["properties"]["$schema"] = {"type": "string", "description": "Where an editor finds this schema."}
    schema["properties"] |= {wrapper: {"$ref": "#"} for wrapper in upstream.WRAPPERS}
    named = {"required": ["model"], "properties": {"model": {"required": ["name_or_path"]}}}
    schema["anyOf"] = [named, *({"required": [key]} for key in ("extends", *upstream.WRAPPERS))]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "ELM config", **schema}


def markdown() -> str:
    parts = ["## Keys", _table(SCHEMA)]
    for path, field in SCHEMA.walk():
        if path not in MODEL_SECTIONS[1:]:
            parts += [text for section in sections_in(field.kind) for text in (f"### `{path}`", _table(section))]
        if path == "model":
            parts.append(f"{_names(MODEL_SECTIONS[1:])} take the same keys.")
    idle = [(section or "top level", _names(names)) for section, names in upstream.NO_EFFECT.items()]
    idle.append(("actions", f"{_names(upstream.NO_EFFECT_ACTIONS)}, and `eval` with options"))
    refused: dict[tuple[str, str, str], list[str]] = {}
    for section, refusals in upstream.REFUSED.items():
        for name, (advice, harmless) in refusals.items():
            refused.setdefault((section, _names(map(json.dumps, harmless)), advice), []).append(name)
    parts += [
        "## EasyDeL keys with no effect",
        "These are accepted and named in one warning.",
        _rows(("section", "keys"), idle),
        "## EasyDeL keys that are refused",
        "Ignoring these would change the result. Each may be null, or have a value that asks for what happens anyway.",
        _rows(
            ("section", "keys", "accepted values", "instead"),
            [(section, _names(names), values, advice) for (section, values, advice), names in refused.items()],
        ),
        *(f"Refused values of `{path}`: {_names(values)}." for path, values in upstream.LACKING.items()),
    ]
    return "\n\n".join(parts) + "\n"


def _table(section: Section) -> str:
    rows = [(f"`{name}`", field.kind.noun, _default(field), _meaning(field)) for name, field in section.fields.items()]
    return _rows(("key", "value", "default", "meaning"), rows)


def _default(field: Field) -> str:
    if field.required:
        return "required"
    return "" if field.key.default is None else f"`{json.dumps(field.key.default)}`"


def _meaning(field: Field) -> str:
    key = field.key
    notes = (
        key.no_effect and "No effect.",
        key.doc,
        key.read_as and f"Used as `{key.read_as}` when that is unset.",
        key.methods and f"For {', '.join(key.methods)}.",
        key.aliases and f"Also spelled {_names(key.aliases)}.",
    )
    return " ".join(note for note in notes if isinstance(note, str) and note)


def _names(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _rows(header: tuple[str, ...], rows: list[Any]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ("---",) * len(header), *rows))
