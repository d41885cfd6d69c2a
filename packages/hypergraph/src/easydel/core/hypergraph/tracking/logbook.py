"""All of a run's trackers, from their start to their finish."""

import contextlib
import functools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from .trackers import Line, LossPlot, MetricsFile, TensorBoard, Tracker, WeightsAndBiases


class Logbook:
    """Only the first process opens it. In the others it has no tracker."""

    def __init__(self, out_dir: Path | None, wandb: bool | Mapping[str, Any] | None, extra: Sequence[Tracker]) -> None:
        self._out_dir, self._wandb_options, self._extra = out_dir, wandb, extra
        self._file: MetricsFile | None = None
        self._wandb: WeightsAndBiases | None = None
        self._others: list[Tracker] = []

    def open(self, stack: contextlib.ExitStack, kept_bytes: int, was_stopped: Callable[[], bool]) -> None:
        """Starts the trackers, with the lines in the metrics file's first `kept_bytes`. `stack` finishes them."""

        def finish(tracker: Tracker, failure: type[BaseException] | None, *_: object) -> None:
            """A second failure, as on a full disk, must not hide the first."""
            if self._wandb:
                self._wandb.exit_code = 1 if failure else 255 if was_stopped() else 0
            with contextlib.suppress(OSError) if failure else contextlib.nullcontext():
                tracker.finish()

        history: Sequence[Line] = ()
        if self._out_dir:
            self._file = MetricsFile(self._out_dir)
            stack.push(functools.partial(finish, self._file))
            history = self._file.rewind(kept_bytes)
            self._others += [LossPlot(self._out_dir), TensorBoard(self._out_dir)]
        if self._wandb_options:
            self._wandb = WeightsAndBiases(self._wandb_options, self._out_dir)
            self._others.append(self._wandb)
        self._others += self._extra
        for tracker in self._others:
            tracker.start(history)
            stack.push(functools.partial(finish, tracker))

    def record(self, line: Line, call: Callable[[Callable[[Line], None], Line], None]) -> None:
        """`call` may put off a tracker's error. It doesn't get the file's, since a checkpoint counts on its lines."""
        if self._file:
            self._file.log(line)
        for tracker in self._others:
            call(tracker.log, line)

    def sync(self) -> int:
        """Puts the metrics file on disk, and gives its size."""
        return self._file.sync() if self._file else 0
