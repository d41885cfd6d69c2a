"""A command's report, as one file. It appears whole, and replaces only an earlier report."""

import os
import tempfile
from pathlib import Path

_HEAD = 4096  # bytes in which a report says what it is


def check_report(path: Path, mark: str) -> None:
    """Call it before the work. `mark` is text that every such report has near its start."""
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. Name a file for the output.")
    if path.exists() and not (path.is_file() and _is_replaceable(path, mark)):
        raise FileExistsError(f"{path} exists, and is not an earlier output of this command. Move it, or name another.")
    nearest = next(folder for folder in path.absolute().parents if folder.exists())
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise OSError(f"Can't write {path}: {nearest}: {error.strerror}.") from None


def write_report(path: Path, mark: str, text: str) -> None:
    check_report(path, mark)
    target = path.resolve()  # A link stays a link.
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=target.parent) as staging:
            Path(staging, target.name).write_text(text, "utf-8", "backslashreplace")
            os.replace(Path(staging, target.name), target)
    except OSError as error:
        raise OSError(f"Can't write {path}: {error.strerror}.") from None


def _is_replaceable(path: Path, mark: str) -> bool:
    with path.open("rb") as file:
        head = file.read(_HEAD)
    return not head or mark.encode() in head
