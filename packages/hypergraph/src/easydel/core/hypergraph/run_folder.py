"""A run's folder: its lock, its numbered checkpoints, and whether a run may continue it."""

from __future__ import annotations

import contextlib
import itertools
import json
import logging
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from .arguments import local_path
from .checkpoint import INDEX, DamagedCheckpoint, read_index, read_verified
from .cluster import owns_run_folder
from .snapshot import listed

logger = logging.getLogger(__name__)
_locks: dict[Path, filelock.BaseFileLock] = {}


@contextlib.contextmanager
def lock_run_folder(out_dir: str | os.PathLike[str]) -> Iterator[Path]:
    """Creates the folder and keeps other runs out of it. The same thread may lock it again.

    The operating system holds the lock, so it ends with the process, however that ends.
    """
    folder = local_path("a run folder", out_dir).resolve()
    if folder.is_file():
        raise NotADirectoryError(f"the run folder {folder} is a file; choose another path")
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        if owns_run_folder():
            lock = _locks.setdefault(folder, filelock.FileLock(folder / ".lock"))
            try:
                stack.enter_context(lock.acquire(timeout=0))
            except filelock.Timeout:
                raise OSError(f"{folder} is locked: another run is using it; wait, or choose another folder") from None
        yield folder


def check_resume(out_dir: str | os.PathLike[str], fingerprint: Mapping[str, Any] | None) -> int | None:
    """The step of the folder's newest checkpoint, or None. Raises ValueError if its fingerprint differs."""
    for folder in checkpoints(Path(out_dir).expanduser()):
        with contextlib.suppress(DamagedCheckpoint):
            run = read_index(folder).get("run") or {}
            refuse_changes(folder, run.get("fingerprint"), fingerprint)
            return int(folder.name)
    return None


def read_fingerprint(path: str | os.PathLike[str]) -> Any:
    """The fingerprint that a checkpoint, or a run folder's newest, was saved with. None if there is none."""
    path = Path(path).expanduser()
    for folder in [path] if (path / INDEX).exists() else checkpoints(path):
        with contextlib.suppress(DamagedCheckpoint):
            return (read_index(folder).get("run") or {}).get("fingerprint")
    return None


def refuse_changes(folder: Path, saved: Any, current: Any) -> None:
    if changes := list(differences(saved or {}, as_json(current or {}), "")):
        raise ValueError(
            f"can't resume from {folder}, because the run has changed: {listed(changes)}. "
            "Undo the change, or start afresh in another folder."
        )


def as_json(fingerprint: Any) -> Any:
    try:
        return json.loads(json.dumps(fingerprint))
    except TypeError as error:
        raise ValueError(f"a fingerprint must hold only JSON values: {error}") from None


def differences(saved: Any, current: Any, path: str) -> Iterator[str]:
    if isinstance(saved, list) and isinstance(current, list) and len(saved) == len(current):
        saved, current = dict(enumerate(saved)), dict(enumerate(current))
    if isinstance(saved, dict) and isinstance(current, dict):
        for key in {**saved, **current}:
            yield from differences(saved.get(key), current.get(key), f"{path}.{key}" if path else str(key))
    elif saved != current:
        before, now = (
            "absent" if v is None else "present" if isinstance(v, dict) else repr(v) for v in (saved, current)
        )
        yield f"{path} was {before} and is now {now}"


def checkpoints(out_dir: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in (out_dir / "checkpoints").glob("*") if path.name.isdecimal() and path.is_dir()]
    return sorted(found, key=lambda path: int(path.name), reverse=True)


def open_checkpoint(path: Path) -> tuple[Path, dict[str, Any]]:
    """The checkpoint at `path`, or the newest whole one if that is a run folder or its `checkpoints`."""
    if not path.exists():
        raise MissingCheckpoint(f"there is no checkpoint at {path}")
    candidates = [] if (path / INDEX).exists() else checkpoints(path.parent if path.name == "checkpoints" else path)
    *newer, oldest = candidates or [path]
    for folder in newer:
        try:
            return folder, read_verified(folder)
        except DamagedCheckpoint as error:
            logger.warning("%s; trying the one before it", error)
    try:
        return oldest, read_verified(oldest)
    except DamagedCheckpoint as error:
        if not candidates:
            raise
        raise DamagedCheckpoint(f"{error}, and none is older; to start again, move {oldest.parent} away") from None


class MissingCheckpoint(FileNotFoundError, ValueError):
    """Nothing is at the path to load."""


def tidy(out_dir: Path, step: int) -> None:
    """Clears the way for a run that goes on from `step`. Later checkpoints are moved, never deleted."""
    for leftover in (out_dir / "checkpoints").glob(".*.partial"):
        shutil.rmtree(leftover, ignore_errors=True)
    for folder in checkpoints(out_dir):
        if int(folder.name) > step:
            names = (f"{folder.name}.{n}" if n else folder.name for n in itertools.count())
            target = next(path for name in names if not (path := out_dir / "set_aside" / name).exists())
            target.parent.mkdir(exist_ok=True)
            logger.warning("moved checkpoint %s to %s", folder.name, folder.rename(target))


def prune(out_dir: Path, limit: int | None) -> None:
    for folder in checkpoints(out_dir)[limit:] if limit else ():
        # Renamed first, so that a kill leaves no half-deleted checkpoint among the whole ones.
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.old.partial")))


def copy_sources(entrypoints: Iterable[Path], target: Path) -> None:
    """Copies each entry point, the Python files beside it, and the imported ones below it."""
    imported = [Path(file) for module in list(sys.modules.values()) if (file := vars(module or sys).get("__file__"))]
    for entrypoint in entrypoints:
        root = entrypoint.parent
        below = [path for path in imported if path.is_relative_to(root) and "site-packages" not in path.parts]
        for path in {entrypoint, *root.glob("*.py"), *below}:
            if path.is_file():
                (target / path.relative_to(root)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, target / path.relative_to(root))
