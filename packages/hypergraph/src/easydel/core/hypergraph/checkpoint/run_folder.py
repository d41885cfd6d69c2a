"""A run's numbered checkpoints: which one to load, and whether a run may go on from it."""

import contextlib
import itertools
import logging
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from ..arguments import PathLike
from .description import refuse_changes
from .index import INDEX, Content, DamagedCheckpoint, read_index, read_verified

logger = logging.getLogger(__name__)


class MissingCheckpoint(FileNotFoundError, ValueError):
    """Nothing is at the path to load."""


def check_resume(out_dir: PathLike, fingerprint: Mapping[str, Any] | None) -> int | None:
    """The step of the folder's newest checkpoint, or None. Raises ValueError if its fingerprint differs."""
    for folder in checkpoints(Path(out_dir).expanduser()):
        with contextlib.suppress(DamagedCheckpoint):
            refuse_changes(folder, (read_index(folder).get("run") or {}).get("fingerprint"), fingerprint)
            return int(folder.name)
    return None


def read_fingerprint(path: PathLike) -> Any:
    """The fingerprint that a checkpoint, or a run folder's newest, was saved with. None if there is none."""
    return found.fingerprint if (found := find_checkpoint(path)) else None


class SavedRun(NamedTuple):
    folder: Path
    step: int
    fingerprint: Any
    finished: bool  # whether all its tasks were done


def find_checkpoint(path: PathLike) -> SavedRun | None:
    """What a checkpoint, or a run folder's newest, says of its run. No array is read."""
    path = Path(path).expanduser()
    for folder in [path] if (path / INDEX).exists() else checkpoints(path):
        with contextlib.suppress(DamagedCheckpoint):
            run = (content := read_index(folder)).get("run") or {}
            finished = bool(run) and run["tasks"]["index"] == len(run["tasks"]["tasks"])
            return SavedRun(folder, content["counters"]["steps"]["train"], run.get("fingerprint"), finished)
    return None


def checkpoints(out_dir: Path) -> list[Path]:
    """Newest first."""
    found = [path for path in (out_dir / "checkpoints").glob("*") if path.name.isdecimal() and path.is_dir()]
    return sorted(found, key=lambda path: int(path.name), reverse=True)


def load(path: Path, restore: Callable[[Path, Content], None]) -> tuple[Path, Content]:
    """Restores the checkpoint at `path`, or the newest whole one if that is a run folder or its `checkpoints`."""
    if not path.exists():
        raise MissingCheckpoint(f"there is no checkpoint at {path}")
    candidates = [] if (path / INDEX).exists() else checkpoints(path.parent if path.name == "checkpoints" else path)
    for folder in candidates or [path]:
        try:
            restore(folder, content := read_verified(folder))
            break
        except DamagedCheckpoint as error:
            if not candidates:
                raise
            if folder == candidates[-1]:
                cure = f"to start again, move {folder.parent} away"
                raise DamagedCheckpoint(f"{error}, and none is older; {cure}") from None
            logger.warning("%s; trying the one before it", error)
    return folder, content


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
