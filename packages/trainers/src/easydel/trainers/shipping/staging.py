"""Writing a folder's files aside, and putting them in place so that no kill leaves a mix of old and new."""

import contextlib
import errno
import os
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

import filelock

from easydel.core.hypergraph.checkpoint.index import sync


@contextlib.contextmanager
def staging_for(folder: Path) -> Iterator[Path]:
    """An empty folder on the same file system. Whatever is still there at the end is removed."""
    scratch = folder.parent / f".{folder.name}.exporting" if _can_move(folder) else folder / ".exporting"
    try:
        scratch.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(scratch / "lock", timeout=0):
            try:
                for leftover in "new", "old":
                    shutil.rmtree(scratch / leftover, ignore_errors=True)
                (scratch / "new").mkdir()
                yield scratch / "new"
            finally:
                shutil.rmtree(scratch, ignore_errors=True)
    except filelock.Timeout:
        raise OSError(f"Another export is writing to {folder}: wait for it, or choose another folder.") from None
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise
        raise OSError(
            f"Can't write {folder}: {os.strerror(error.errno)}. It is as it was; make room and run the command again."
        ) from error


def swap(staging: Path, folder: Path, old: Collection[str]) -> bool:
    """Puts the staged folder in the place of one that holds nothing but `old`. False if it has to stay."""
    sync(*staging.rglob("*"), staging)
    if staging.is_relative_to(folder) or not all(name in old for name in files_in(folder)):
        return False
    if folder.exists():
        if any(path.is_dir() and not any(path.iterdir()) for path in folder.rglob("*")):
            return False
        try:
            shutil.copymode(folder, staging)
            folder.rename(staging.with_name("old"))
        except OSError:  # As for a folder of a container's image, or another user's in /tmp.
            return False
    staging.rename(folder)
    sync(folder.parent)
    return True


def move_files(staging: Path, folder: Path, old: Collection[str], main: Collection[str]) -> None:
    """One by one, among a user's own files. Meanwhile there is none of `main`, so nothing loads the folder."""
    new = list(files_in(staging))
    for name in new:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    for name in sorted(old, key=lambda name: name not in main):
        (folder / name).unlink(missing_ok=True)
    for name in sorted(new, key=lambda name: name in main):
        (staging / name).replace(folder / name)


def files_in(folder: Path) -> Iterator[str]:
    paths = (path for path in folder.rglob("*") if path.is_symlink() or not path.is_dir())
    return (path.relative_to(folder).as_posix() for path in paths)


def _can_move(folder: Path) -> bool:
    in_use = os.path.ismount(folder) or Path.cwd().is_relative_to(folder)
    return not folder.is_dir() or (not in_use and os.access(folder.parent, os.W_OK))
