"""Checks that several constructors share, and the grammar of tags and uids."""

import numbers
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

PathLike = str | os.PathLike[str]
Tags = str | Iterable[str]
EVERY = ("*",)


def whole_number(name: str, value: Any, minimum: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {value!r}")
    return int(value)


def local_path(name: str, value: Any) -> Path:
    """`Path` would take a URL for a relative path, and so make a folder named `gs:`."""
    if not isinstance(value, str | os.PathLike) or "://" in os.fspath(value):
        raise ValueError(f"{name} must be a path on a local or mounted file system, not {value!r}")
    return Path(value).expanduser()


def parse_tags(tags: Tags) -> tuple[str, ...]:
    """`"a"`, `"a,b"` or `["a", "b"]` as a tuple, in the order given."""
    parts = tags.split(",") if isinstance(tags, str) else list(tags) if isinstance(tags, Iterable) else []
    if not parts or not all(isinstance(part, str) and part.strip() and not set(part) & set("/,") for part in parts):
        raise ValueError(f"tags must be '*', a name or a list of names with no '/' or ',' in them, not {tags!r}")
    names = tuple(dict.fromkeys(part.strip() for part in parts))
    return EVERY if "*" in names else names


def parse_uid(uid: str) -> tuple[frozenset[str], str]:
    """The tags and the name in `"tag1,tag2/name"`."""
    if not isinstance(uid, str) or uid.count("/") != 1:
        raise ValueError(f"a uid looks like '*/name' or 'tag1,tag2/name', not {uid!r}")
    tags, name = uid.split("/")
    return frozenset(parse_tags(tags)), name


def selects(query: Tags, uid: str) -> bool:
    """Whether a tag, a list of tags or a uid selects the node `uid`."""
    if isinstance(query, str) and "/" in query:
        return parse_uid(query) == parse_uid(uid)
    wanted, (tags, _) = parse_tags(query), parse_uid(uid)
    return wanted == EVERY or "*" in tags or tags <= set(wanted)
