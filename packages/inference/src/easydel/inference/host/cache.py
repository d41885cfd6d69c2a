"""Folders of derived files, named by a digest of what they were made from."""

import errno
import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

# Reading a larger file only to hash it would slow every start, so its digest is kept until the file is touched.
_ALWAYS_HASHED_BYTES = 64 * 2**20


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "easydel"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:32]


def file_stamp(path: str | Path) -> list[int] | None:
    """Differs after any write to the file."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return [status.st_size, status.st_ino, status.st_mtime_ns, status.st_ctime_ns]


def file_digest(path: Path, memory: Path | None = None) -> str:
    """The digest of a file's bytes. `memory` is a folder in which to remember those of large files."""
    if memory and path.stat().st_size > _ALWAYS_HASHED_BYTES:
        entry = memory / digest([str(path.resolve()), file_stamp(path)])
        return (cached(entry, lambda folder: (folder / "digest").write_text(file_digest(path))) / "digest").read_text()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


@contextmanager
def naming_full_disk(folder: Path, cure: str) -> Iterator[None]:
    """A failed write names no file, or one that is deleted by the time that the user reads of it."""
    try:
        yield
    except Exception as error:  # A library may wrap the system's error in its own.
        causes = (getattr(one, "errno", None) for one in (error, error.__cause__))
        if code := next((code for code in causes if code in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)), None):
            raise OSError(f"{folder} is full ({os.strerror(code)}); make room there, or {cure}") from None
        raise


def cached(folder: Path, build: Callable[[Path], object], usable: Callable[[Path], bool] = Path.is_dir) -> Path:
    """Return `folder`, built first if need be. It appears whole or not at all, and one process builds it for all."""
    if usable(folder):
        return folder
    with naming_full_disk(folder.parent, "move the cache with mixture.cache_dir or XDG_CACHE_HOME"):
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if usable(folder):
                return folder
            partial = folder.with_suffix(".partial")
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                build(partial)
                shutil.rmtree(folder, ignore_errors=True)
                partial.rename(folder)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    return folder
