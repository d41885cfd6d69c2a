"""One run to a folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock
import jax

from ..arguments import PathLike, local_path
from .cluster import this_worker

_locks: dict[Path, filelock.BaseFileLock] = {}


@contextlib.contextmanager
def lock_run_folder(out_dir: PathLike) -> Iterator[Path]:
    """Creates the folder and keeps other runs out of it. The same thread may lock it again.

    The operating system holds the lock, so it ends with the process, however that ends.
    """
    folder = local_path("a run folder", out_dir).resolve()
    if folder.is_file():
        raise NotADirectoryError(f"the run folder {folder} is a file; choose another path")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        # A launcher locks the folder for its workers; without one, the first process does.
        if this_worker() is None and (not jax.distributed.is_initialized() or jax.process_index() == 0):
            lock = _locks.setdefault(folder, filelock.FileLock(folder / ".lock"))
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except filelock.Timeout:
                raise OSError(f"{folder} is locked: another run is using it; wait, or choose another folder") from None
        yield folder
