"""Reads a peer's file, within the limits of our own configs."""

from typing import Any

from ..files import storage
from ..files.syntax import Malformed, Parsed, parse
from ..problems import ConfigError, Problem
from ..values import plain


def read_mapping(location: str) -> tuple[dict[str, Any], Parsed]:
    """Of a repeated key the last value counts, as it does for the peers."""
    try:
        text = storage.read_text(location)
        parsed = parse(text, storage.syntax_of(location, text))
        if not isinstance(parsed.data, dict):
            raise Malformed("the file is empty" if parsed.data is None else "the file holds no mapping")
    except Malformed as error:
        raise ConfigError([Problem((), str(error), f"{location}:{error.line or ''}".rstrip(":"))]) from None
    return plain(parsed.data), parsed
