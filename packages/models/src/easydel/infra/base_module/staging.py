"""Writing into a folder so that a failure leaves its files as they were."""

import os
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path


def local_folder(folder: str | os.PathLike[str]) -> Path:
    """Where a user asks to save. `Path` would make a relative folder of a URL."""
    if "://" in os.fspath(folder):
        raise ValueError(f"{folder} is a URL: save to a local or mounted folder, and copy it from there")
    return Path(folder).expanduser()


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """Gives a place to write, whose files move into `folder` once all are whole. A failure names `folder`."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=folder) as staging:
            yield Path(staging)
            written = [path for path in Path(staging).rglob("*") if path.is_file()]
            # Weights go first, so that a new config or index never describes files that are yet to come.
            for path in sorted(written, key=lambda path: path.suffix != ".safetensors"):
                target = folder / path.relative_to(staging)
                target.parent.mkdir(exist_ok=True)
                path.replace(target)
    except OSError as error:
        raise OSError(error.errno, f"Can't write to {folder}: {error.strerror or error}") from error


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
