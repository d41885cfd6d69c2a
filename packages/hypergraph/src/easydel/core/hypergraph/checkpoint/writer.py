"""Saving in the background, so that a kill at any moment leaves either the old checkpoint or the new one."""

import itertools
import logging
import shutil
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

import jax

from ..launch.cluster import exchange
from .index import INDEX, Content, read_index, sync, write_index


class Writer:
    """Writes one checkpoint at a time. Every process must make the same calls."""

    def __init__(self) -> None:
        self.has_failed = False
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="hypergraph-save")
        self._pending: Future[None] | None = None
        self._last: tuple[Path, dict[str, weakref.ref[jax.Array]]] | None = None

    def write(self, folder: Path, content: Content, arrays: dict[str, jax.Array], numbered: bool = False) -> None:
        """Returns once the arrays are safe from donation. A `numbered` folder is named after its step."""
        from . import storage  # Orbax takes a second to import.

        self.wait()
        folder, leads = folder.resolve(), jax.process_index() == 0
        if folder.exists() and not (folder / INDEX).is_file() and (folder.is_file() or any(folder.iterdir())):
            raise ValueError(f"{folder} exists and is not a checkpoint; save to another path")
        staging = folder.with_name(f".{folder.name}.partial")
        if leads:
            shutil.rmtree(staging, ignore_errors=True)
        free = next(n for n in itertools.count() if not (folder / f"arrays.{n}".removesuffix(".0")).exists())
        views = exchange([folder.exists(), free, self._holds(folder, arrays)])()
        exists, name, reuse = views[0, 0], f"arrays.{views[0, 1]:.0f}".removesuffix(".0"), views[:, 2].all()
        self._last = folder, {key: weakref.ref(array) for key, array in arrays.items()}
        # Orbax deletes a checkpoint before it replaces it, so only a new step goes straight to its place.
        direct = numbered and not exists
        logging.getLogger("absl").addFilter(_is_no_traceback)
        try:
            manager = storage.open_manager(folder.parent if direct else staging, name, content)
            if not reuse:
                storage.start_saving(manager, int(folder.name) if direct else 0, name, arrays)
        except Exception as error:
            raise self._failure(folder, staging, error) from error

        def finish() -> None:
            try:
                manager.close()
                logging.getLogger("absl").removeFilter(_is_no_traceback)
                if not leads:
                    return
                if reuse:
                    write_index(staging, read_index(folder) | content)
                if not direct:
                    _move_in(staging if reuse else staging / "0", folder)
                sync(folder, folder.parent)
                shutil.rmtree(staging, ignore_errors=True)
            except Exception as error:
                raise self._failure(folder, staging, error) from error

        self._pending = self._thread.submit(finish)

    def afterwards(self, function: Callable[[], None]) -> None:
        """Calls it in the background once the write in hand is on disk, and not if that fails."""
        earlier = self._pending

        def call() -> None:
            if earlier:
                earlier.result()
            function()

        self._pending = self._thread.submit(call)

    def check(self) -> None:
        """Raises the error of a write that has failed."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def _holds(self, folder: Path, arrays: dict[str, jax.Array]) -> bool:
        """Whether the last write put these very arrays there, as when only an evaluation has run since."""
        if self._last is None or self._last[0] != folder or self._last[1].keys() != arrays.keys():
            return False
        same = all(self._last[1][key]() is array for key, array in arrays.items())
        return same and (jax.process_index() > 0 or (folder / INDEX).is_file())

    def _failure(self, folder: Path, staging: Path, error: Exception) -> OSError:
        self._last, self.has_failed = None, True
        shutil.rmtree(staging, ignore_errors=True)
        reason = str(error).split(" [source locations")[0]
        return OSError(f"could not write checkpoint {folder}; earlier checkpoints are whole. The cause: {reason}")


def _is_no_traceback(record: logging.LogRecord) -> bool:
    """Each of Orbax's threads logs a failed write at length. The one error that we raise says it all."""
    return not record.exc_info


def _move_in(new: Path, folder: Path) -> None:
    """Over an old checkpoint, the arrays go in under another name, and the index's rename changes to them."""
    if not (folder / INDEX).is_file():
        new.replace(folder)
        return
    old = list(folder.glob("arrays*"))
    moved = [path.rename(folder / path.name) for path in new.glob("arrays*")]
    (new / INDEX).replace(folder / INDEX)
    sync(folder)
    for path in old if moved else ():
        shutil.rmtree(path)
