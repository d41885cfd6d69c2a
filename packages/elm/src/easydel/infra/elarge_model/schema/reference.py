"""The schema for editors, as JSON Schema, and for people, as Markdown."""

import json
from dataclasses import replace
from typing import Annotated, Any

from pydantic import TypeAdapter

from ..compat import upstream
from ..values import TASK_NAMES, plain
from .checking import noun
from .keys import Declared, Key, declared
from .limits import LIMITS
from .registry import built_in_methods, catalog, model_for
from .sections import TrainerSettings
from .settings import MODEL_SECTIONS
from .sources import MOST_ROWS


def json_schema() -> dict[str, Any]:
    """Types, ranges and names. The rules that span keys are left to `easydel validate`."""
    generated = model_for({}).model_json_schema()
    schema = _as_written(generated, "", generated.pop("$defs"))
    for section in MODEL_SECTIONS:
        model = schema["properties"][section]
        names = model.get("anyOf", [model])[0]["properties"]["task"]["anyOf"][0]["enum"]
        names += [name for name in (one.replace("_", "-") for one in TASK_NAMES) if name not in names]
    paths = {"type": ["string", "array"], "items": {"type": "string"}}
    schema["properties"]["extends"] = paths | {"description": "Files that this one is layered on."}
    schema["properties"]["$schema"] = {"type": "string", "description": "Where an editor finds this schema."}
    schema["properties"] |= {wrapper: {"$ref": "#"} for wrapper in upstream.WRAPPERS}
    named = {"required": ["model"], "properties": {"model": {"required": ["name_or_path"]}}}
    schema["anyOf"] = [named, *({"required": [key]} for key in ("extends", *upstream.WRAPPERS))]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "ELM config", **schema}


def _as_written(node: dict[str, Any], path: str, models: dict[str, Any]) -> dict[str, Any]:
    """pydantic's schema, with what else a file may say: aliases, lone items and EasyDeL's keys."""
    node = models[node["$ref"].rpartition("/")[2]] if "$ref" in node else node
    node = {name: value for name, value in node.items() if name not in ("title", "default", "required", "description")}
    if "anyOf" in node:
        return {"anyOf": [_as_written(option, path, models) for option in node["anyOf"]]}
    if "items" in node:
        item = _as_written(node["items"], path, models)
        return {"anyOf": [{"type": "array", "items": item}, item]}
    if "properties" not in node:
        return node
    properties: dict[str, Any] = {}
    for name, inner in node["properties"].items():
        key = catalog()[within := f"{path}.{name}".lstrip(".")].key
        if len(forms := _forms(within)) > 1:
            annotations: list[Any] = [Annotated[one.annotation, one.key] for one in forms]
            options = [TypeAdapter(annotation).json_schema() for annotation in annotations]
            options += [{"type": "null"}] * any(one.key.default is None for one in forms)
            entry = _as_written({"anyOf": options}, within, models)
            entry["description"] = "\n".join(_meaning(one.key) for one in forms)
        else:
            entry = _as_written(inner, within, models) | {"description": key.doc}
            entry |= {} if key.default in (None, ...) else {"default": plain(key.default)}
        properties |= dict.fromkeys((name, *key.aliases), entry)
    for name, refusal in upstream.REFUSED.get(path, {}).items():
        properties[name] = {"enum": [None, *refusal.harmless], "description": f"Not supported: {refusal.advice}."}
    idle = {f"^{name.replace('*', '.*')}$": {"description": "No effect."} for name in upstream.NO_EFFECT.get(path, ())}
    return node | {"properties": properties, "patternProperties": idle}


def _forms(path: str) -> list[Declared]:
    """A key as each method declares it: several may give one name their own values, default or meaning."""
    section, _, name = path.rpartition(".")
    if section != "trainer":
        return [catalog()[path]]
    shared = declared(TrainerSettings).get(name)
    forms: dict[tuple[str, ...], Declared] = {(): catalog()[path]} if shared else {}
    for method, settings in built_in_methods().items():
        if (one := declared(settings).get(name)) and not (shared and one.key is shared.key):
            form = noun(one.kind), _default(one), one.key.doc
            others = forms[form].key.methods if form in forms else ()
            forms[form] = one._replace(key=replace(one.key, methods=(*others, method)))
    return list(forms.values())


def markdown() -> str:
    parts = ["## Keys", _table("")]
    for path, one in catalog().items():
        if one.kind.sections() and path not in MODEL_SECTIONS[1:]:
            parts += [f"### `{path}`", _table(path)]
        if path == "model":
            unread = (path for path, one in catalog().items() if one.key.no_effect and path.startswith(MODEL_SECTIONS))
            parts.append(f"{_names(MODEL_SECTIONS[1:])} take the same keys. No effect: {_names(unread)}.")
    limits = [(f"`{path}`", f"{most:,}") for path, most in (LIMITS | {"mixture.informs.num_rows": MOST_ROWS}).items()]
    parts += ["## Upper limits", _rows(("key", "at most"), limits)]
    idle = [(section or "top level", _names(names)) for section, names in upstream.NO_EFFECT.items()]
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


def _table(section: str) -> str:
    rows = [
        (f"`{path.rpartition('.')[2]}`", noun(one.kind), _default(one), _meaning(one.key))
        for path in catalog()
        if path.rpartition(".")[0] == section
        for one in _forms(path)
    ]
    return _rows(("key", "value", "default", "meaning"), rows)


def _default(one: Declared) -> str:
    if one.required:
        return "required"
    # Where a key's meaning says what unset stands for, its usual value is only the last resort.
    default = one.key.default if one.key.usual is None or "Unset:" in one.key.doc else one.key.usual
    return "" if default is None else f"`{json.dumps(default)}`"


def _meaning(key: Key) -> str:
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
