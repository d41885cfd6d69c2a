"""A config as text, with no secrets in it."""

import json
import re
from collections.abc import Mapping
from typing import Any

from .document import unwrap
from .methods import schema_for
from .problems import KeyPath, dotted, schema_path
from .syntax import MAX_BYTES, NULLS
from .types import SCHEMA
from .values import Bare

_SECRET = re.compile(r"((hf|hub|access|api|(\w+_)?auth)_)?token", re.IGNORECASE)
# Under these keys, `token` is the name of a column or a label.
_USER_NAMES = ("data_files", "eval_files", "format_fields", "label2id")


def to_jsonable(config: Mapping[str, Any]) -> dict[str, Any]:
    """A copy that `json.dumps` takes, with no token. Functions and data set objects become their names."""
    return _exported(_tidy(config), (), strict=False)


def dumps(config: Any, syntax: str) -> str:
    """Text that loads to the same config. Raises `ValueError` for a value that no file can hold."""
    data = _exported(_tidy(config), (), strict=True)
    text = {"json": _json, "yaml": _yaml, "toml": _toml}[syntax](data)
    if len(text.encode()) > MAX_BYTES:
        raise ValueError(f"The config would pass the limit of {MAX_BYTES:,} bytes; keep its rows in a data file")
    return text


def _tidy(config: Any) -> Any:
    document = unwrap(config)
    if document.repeats:
        raise ValueError(str(document.repeats[0]))
    return schema_for(document.data).tidy(document.data)


def _exported(value: Any, path: KeyPath, strict: bool) -> Any:
    if isinstance(value, Mapping):
        named_by_user = any(part in _USER_NAMES for part in path)
        kept = (key for key in value if named_by_user or not _SECRET.fullmatch(str(key)))
        return {str(key): _exported(value[key], (*path, str(key)), strict) for key in kept}
    if isinstance(value, list | tuple):
        return [_exported(item, (*path, index), strict) for index, item in enumerate(value)]
    if isinstance(value, str | int | float | None):
        return value
    name = getattr(value, "__qualname__", type(value).__qualname__)
    if strict:
        raise ValueError(f"{dotted(path)}: a file can't hold the Python object {name}; pass it in from Python")
    return f"<{name}>"


def _json(data: dict[str, Any]) -> str:
    return json.dumps(data, indent=2, ensure_ascii=False) + "\n"


def _yaml(data: dict[str, Any]) -> str:
    import yaml

    class Dumper(yaml.SafeDumper):
        pass

    def text(dumper: Any, value: str) -> Any:
        # PyYAML writes `1e5` with no quotes, since YAML 1.1 takes it for text.
        needs_quotes = value in NULLS or Bare(value).guess() != value or not value.isprintable()
        return dumper.represent_scalar("tag:yaml.org,2002:str", value, style='"' if needs_quotes else None)

    Dumper.add_representer(str, text)
    return yaml.dump(data, Dumper=Dumper, sort_keys=False, allow_unicode=True)


def _toml(data: dict[str, Any]) -> str:
    """TOML has no null, so a null key is left out where that means the same."""
    unset_by_default = {path for path, field in SCHEMA.walk() if field.key.default is None}

    def pairs(mapping: dict[str, Any], path: KeyPath) -> list[str]:
        if path == ("trainer",) and mapping.get("clip_grad", 0) is None:
            mapping = mapping | {"clip_grad": 0.0}
        return [
            f"{name(key)} = {inline(value, (*path, key))}"
            for key, value in mapping.items()
            if value is not None or schema_path((*path, key)) not in unset_by_default
        ]

    def name(key: str) -> str:
        return key if re.fullmatch(r"[\w-]+", key, re.ASCII) else inline(key, ())

    def inline(value: Any, path: KeyPath) -> str:
        if value is None:
            raise ValueError(f"{dotted(path)}: TOML has no null; save as JSON or YAML")
        if isinstance(value, dict):
            return "{" + ", ".join(pairs(value, path)) + "}"
        if isinstance(value, list):
            return "[" + ", ".join(inline(item, (*path, index)) for index, item in enumerate(value)) + "]"
        return (
            repr(value)
            if isinstance(value, float)
            else json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")
        )

    tables = {key: value for key, value in data.items() if isinstance(value, dict)}
    blocks = [pairs({key: value for key, value in data.items() if key not in tables}, ())]
    blocks += [[f"[{name(key)}]", *pairs(table, (key,))] for key, table in tables.items()]
    return "\n\n".join("\n".join(block) for block in blocks if block) + "\n"
