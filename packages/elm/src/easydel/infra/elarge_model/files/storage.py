"""Reads and writes the text of a config, wherever it lives."""

import errno
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from easydel.infra.etils.text import detect_encoding

from .syntax import MAX_BYTES, Malformed

_REMOTE_SCHEMES = ("gs", "gcs", "s3", "memory")


def syntax_of(location: Any, text: str = "{") -> str:
    """The syntax that a file's suffix names, else the one that its text starts in."""
    suffix = os.path.splitext(str(location))[1].lower()
    known = {".json": "json", ".jsonc": "json", ".yaml": "yaml", ".yml": "yaml", ".toml": "toml"}
    if suffix in known:
        return known[suffix]
    first = next((line for line in map(str.strip, text.split("\n")) if line and not line.startswith("#")), "")
    return "json" if first.startswith(("{", "/")) else "toml" if re.match(r"\[|[\w.]+\s*=", first) else "yaml"


def read_text(location: Any) -> str:
    """The file's text, from any Unicode encoding or Windows-1252, with `\\n` for line ends."""
    if path := _local(location):
        with path.open("rb") as file:
            raw = file.read(MAX_BYTES + 1)
    elif isinstance(location, str):
        with _store(location) as store, store.open(location, "rb") as file:
            raw = file.read(MAX_BYTES + 1)
    else:
        raw = location.read_bytes() if hasattr(location, "read_bytes") else location.read_text().encode()
    if len(raw) > MAX_BYTES:
        raise Malformed(f"the file is larger than the limit of {MAX_BYTES:,} bytes")
    try:
        text = raw.decode(detect_encoding(raw, location, "save it as UTF-8"))
    except ValueError:
        raise Malformed("the file is not text; save it as UTF-8") from None
    return re.sub(r"\r\n?", "\n", text)


def write_text(location: Any, text: str) -> None:
    """Replaces the file in one step: a failure leaves the old one whole. Object stores do that themselves."""
    path = _local(location)
    if path is None:
        if isinstance(location, str):
            with _store(location) as store:
                store.pipe_file(location, text.encode())
        else:
            location.write_text(text)
        return
    if path.exists() and not path.is_file():  # A pipe or a device must stay what it is, and a folder is refused.
        path.write_bytes(text.encode())
        return
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


def beside(location: Any, name: str) -> str:
    """Where `name` points when the file at `location` mentions it."""
    if "://" in name or name.startswith("~"):
        return name
    scheme, separator, rest = str(location).rpartition("://")
    joined = os.path.join(os.path.dirname(rest), name)
    return scheme + separator + os.path.normpath(joined) if separator else joined


def identity(location: Any) -> str:
    """Equal for two names of one file."""
    return os.path.realpath(path) if (path := _local(location)) else str(location)


def _local(location: Any) -> Path | None:
    if isinstance(location, str | os.PathLike):
        return None if "://" in os.fspath(location) else Path(location).expanduser()
    if not hasattr(location, "read_text"):
        raise TypeError(f"Expected a path, got {type(location).__name__}")
    wrapped = getattr(location, "path", None)  # eformer's local paths wrap one of pathlib's
    return wrapped if isinstance(wrapped, Path) else None


@contextmanager
def _store(url: str) -> Iterator[Any]:
    scheme = url.partition("://")[0]
    if scheme not in _REMOTE_SCHEMES:
        raise ValueError(f"{url}: a config lives in a local file, or at a gs:// or s3:// URL")
    try:
        import fsspec

        yield fsspec.filesystem(scheme)
    except ImportError as error:
        raise ImportError(f"{url}: install easydel-elm[remote] to use {scheme}:// URLs") from error
    except FileNotFoundError as error:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), url) from error
    except Exception as error:  # each store's client has error classes of its own
        raise OSError(f"{url}: {error}") from error
