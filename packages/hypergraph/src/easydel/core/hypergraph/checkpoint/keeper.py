"""Which of a run's numbered checkpoints stay, and when one is due by the clock."""

import contextlib
import shutil
import time
from pathlib import Path

import jax

from . import run_folder
from .index import Content, DamagedCheckpoint, read_index
from .writer import Writer

Capture = tuple[Content, dict[str, jax.Array]]


class Keeper:
    """Older checkpoints go only once a newer one is known to be sound, since one update can ruin the weights.

    A timed checkpoint doesn't count towards `limit`, and stays only while it is the newest.
    """

    def __init__(self, out_dir: Path, writer: Writer, limit: int | None, minutes: float | None) -> None:
        self._out_dir, self._writer, self._limit, self._minutes = out_dir, writer, limit, minutes
        self._timed: dict[Path, bool] = {}
        self.saved_step = self._sound_step = self._pruned_step = 0
        self._saved_at = time.monotonic()

    def start(self, saved_step: int, sound_step: int) -> None:
        self.saved_step = self._pruned_step = saved_step
        self._sound_step, self._saved_at = sound_step, time.monotonic()

    def is_due(self) -> bool:
        return bool(self._minutes and time.monotonic() - self._saved_at >= 60 * self._minutes)

    def folder_of(self, step: int) -> Path:
        return self._out_dir / "checkpoints" / str(step)

    def save(self, capture: Capture, timed: bool = False) -> None:
        content, arrays = capture
        step = content["counters"]["steps"]["train"]
        folder = self.folder_of(step)
        self._writer.write(folder, content | {"timed": timed}, arrays, numbered=True)
        self._timed[folder] = timed
        self.saved_step, self._saved_at = step, time.monotonic()

    def vouch_for(self, step: int) -> None:
        """Takes the weights after `step` to be sound, and with them every checkpoint up to there."""
        self._sound_step = step
        if self._pruned_step < self.saved_step <= step:
            self.prune()

    def prune(self) -> None:
        self._pruned_step = self.saved_step
        if jax.process_index() == 0:
            step = self._sound_step
            self._writer.afterwards(lambda: self._prune(step))

    def set_aside_the_unsound(self) -> None:
        with contextlib.suppress(OSError):
            self._writer.wait()
        if jax.process_index() == 0:
            run_folder.tidy(self._out_dir, self._sound_step)

    def _prune(self, step: int) -> None:
        sound = [folder for folder in run_folder.checkpoints(self._out_dir) if int(folder.name) <= step]
        regular = [folder for folder in sound if not self._is_timed(folder)]
        for folder in {*sound[1:]} - {*regular[: self._limit]}:
            # Hidden first, so that a kill leaves none half deleted among the whole ones.
            shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.old.partial")), ignore_errors=True)

    def _is_timed(self, folder: Path) -> bool:
        if folder not in self._timed:
            self._timed[folder] = False
            with contextlib.suppress(DamagedCheckpoint):
                self._timed[folder] = read_index(folder).get("timed", False)
        return self._timed[folder]
