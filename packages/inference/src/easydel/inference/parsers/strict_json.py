"""JSON that any client can read and any template can write."""

import json
from typing import Any

MAX_DEPTH = 100

_DECODER = json.JSONDecoder(strict=False)  # Models write bare line breaks in strings.
_TOO_DEEP = f"it is nested more than {MAX_DEPTH} deep"


def read(text: str, start: int = 0) -> tuple[Any, int]:
    """The value that begins at `start`, and where it ends."""
    try:
        return _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError(_TOO_DEEP) from None


def loads(text: str) -> Any:
    value, end = read(text := text.strip())
    if end < len(text):
        raise ValueError("it has more text after its end")
    return value


def dumps(value: Any) -> str:
    """Refuses deep nesting, NaN, infinities, lone surrogates and Python's other objects."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        # By identity, or a Python caller's list that holds itself twice would double at each level.
        nested = {id(item): item for item in level if isinstance(item, dict | list | tuple)}.values()
        level = [inner for item in nested for inner in (item.values() if isinstance(item, dict) else item)]
    if nested:
        raise ValueError(_TOO_DEEP)
    try:
        (text := json.dumps(value, ensure_ascii=False, allow_nan=False)).encode()
    except TypeError as error:
        raise ValueError(str(error)) from None
    except UnicodeEncodeError:
        raise ValueError("it has a lone surrogate, which is not a character") from None
    return text
