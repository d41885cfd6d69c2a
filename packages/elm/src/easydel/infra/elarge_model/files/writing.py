"""A config as text, with no secrets in it."""

import json
import re
from collections.abc import Mapping
from typing import Any

from ..functions import import_path, placeholder
from ..problems import KeyPath, dotted, schema_path
from ..schema.registry import catalog
from ..types import Config
from ..values import Bare, lookup
from .document import parse_override, tidied
from .storage import syntax_of
from .syntax import MAX_BYTES, NULLS

_SECRET = re.compile(r"((hf|hub|access|api|(\w+_)?auth)_)?token", re.IGNORECASE)
# Under these keys, `token` is the name of a column or a label.
_USER_NAMES = ("data_files", "eval_files", "format_fields", "label2id")


def to_jsonable(config: Config, *, import_paths: bool = True) -> dict[str, Any]:
    """A copy that `json.dumps` takes, with no token, and that is a valid config again.

    A reward function or a callback's class that can be imported becomes `package.module:name`. Any other object becomes
    `<NAME>`, with its qualified name or its class's: a lambda, a local function, one of `__main__`, a partial, a
    callable object, a data set. To train, such an object must be passed in from Python again.

    Without `import_paths` every function becomes `<NAME>`, as in the fingerprints of the first release's runs.
    """
    data = tidied(config)
    for key in ("reward_funcs", "tools", "callbacks") if import_paths else ():
        if isinstance(functions := lookup(data, f"trainer.{key}"), list):
            data["trainer"][key] = [import_path(one) or one for one in functions]
    return _exported(data, (), strict=False)


def dumps(config: Config, syntax: str) -> str:
    """Text that loads to the same config. Raises `ValueError` for a value that no file can hold."""
    data = _exported(tidied(config), (), strict=True)
    text = {"json": _json, "yaml": _yaml, "toml": _toml}[syntax](data)
    if len(text.encode()) > MAX_BYTES:
        raise ValueError(f"The config would pass the limit of {MAX_BYTES:,} bytes; keep its rows in a data file")
    return text


def dumps_for(location: object, config: Config, syntax: str) -> str:
    """`dumps`, for a file whose name doesn't make it one of another syntax."""
    text = dumps(config, syntax)
    if (implied := syntax_of(location, text)) != syntax:
        raise ValueError(f"{location} would be read as {implied.upper()}; end its name with .{syntax}")
    return text


def has_secret(override: str) -> bool:
    """Whether a `section.key=value` sets a token."""

    def within(path: KeyPath, value: Any) -> bool:
        items = (
            value.items() if isinstance(value, Mapping) else enumerate(value) if isinstance(value, list | tuple) else ()
        )
        return _is_secret(path) or any(within((*path, key), item) for key, item in items)

    return within(*parse_override(override))


def _is_secret(path: KeyPath) -> bool:
    return bool(_SECRET.fullmatch(str(path[-1]))) and not any(part in _USER_NAMES for part in path)


def _exported(value: Any, path: KeyPath, strict: bool) -> Any:
    if isinstance(value, Mapping):
        kept = (key for key in value if not _is_secret((*path, key)))
        return {str(key): _exported(value[key], (*path, str(key)), strict) for key in kept}
    if isinstance(value, list | tuple):
        return [_exported(item, (*path, index), strict) for index, item in enumerate(value)]
    if isinstance(value, str | int | float | None):
        return value
    if strict:
        name = placeholder(value)[1:-1]
        raise ValueError(f"{dotted(path)}: a file can't hold the Python object {name}; pass it in from Python")
    return placeholder(value)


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
    import tomli_w

    for name in "clip_grad", "save_interval_minutes":  # Null and 0 both switch these off.
        if isinstance(trainer := data.get("trainer"), dict) and trainer.get(name, 0) is None:
            trainer[name] = 0.0
    return tomli_w.dumps(_without_nulls(data, ()))


def _without_nulls(value: Any, path: KeyPath) -> Any:
    """TOML has no null, so a null key is left out where that means the same."""

    def unset_by_default(name: str) -> bool:
        return (one := catalog().get(schema_path((*path, name)))) is not None and one.key.default is None

    if value is None:
        raise ValueError(f"{dotted(path)}: TOML has no null; save as JSON or YAML")
    if isinstance(value, dict):
        kept = (name for name in value if value[name] is not None or not unset_by_default(name))
        return {name: _without_nulls(value[name], (*path, name)) for name in kept}
    return [_without_nulls(item, (*path, at)) for at, item in enumerate(value)] if isinstance(value, list) else value
