"""A task's progress on the console."""

import contextlib
import datetime
import math
import os
import re
import sys
import time
from collections.abc import Mapping
from typing import Any

from ..graph.tasks import Task
from ..launch.cluster import this_worker

_BAR = "{desc} {percentage:3.0f}% {bar} {n_fmt}/{total_fmt}, {remaining} left{postfix}"
_SECONDS_BETWEEN_LINES = 1.0
_WIDE = 100  # Columns in which a bar has room for both its task's name and the epoch.


def _format(line: Mapping[str, Any]) -> str:
    """Details, whose names have a slash, are left to the trackers."""
    figures = {key: format(value, ".0f" if 1e3 <= value < 1e9 else ".4g") for key, value in line.items()}
    return "  ".join(f"{key} {figure}" for key, figure in figures.items() if key != "step" and "/" not in key)


def _has_room_for_a_bar() -> bool:
    """A terminal with no size, as some containers give, would show nothing of one."""
    try:
        return sys.stderr.isatty() and min(os.get_terminal_size(sys.stderr.fileno())) > 0
    except OSError:  # A console that is no file, such as an IDE's.
        return True


def notify(text: str) -> None:
    """Prints a line, above any bar."""
    with contextlib.suppress(OSError):  # A run outlives its terminal, at least until it has saved.
        if _has_room_for_a_bar():
            from tqdm import tqdm

            tqdm.write(text, sys.stderr)
        else:  # By default a launcher shows only a worker's standard output.
            print(text, file=sys.stdout if this_worker() else sys.stderr, flush=True)


class Progress:
    """One task's progress on standard error: a bar on a terminal, and at most a line a second elsewhere."""

    def __init__(self, task: Task, shown: bool) -> None:
        self._task, self._label, self._shown = task, task.name or task.mode, shown
        self._bar: Any = None
        self._unprinted: str | None = None
        self._printed_at = -math.inf
        self._first: tuple[int, float] | None = None
        self._draws = shown and _has_room_for_a_bar()

    def compiling(self, again: bool) -> None:
        if self._shown:
            self.flush()
            notify(f"Compiling the {self._label} step{' for another shape of batch' * again}.")

    def update(self, done: int, line: Mapping[str, Any] | None, epochs: float | None = None) -> None:
        epoch = f"epoch {epochs:.2f}" if epochs and self._task.train else ""
        if self._draws:
            self._draw(done, line, epoch)
        elif self._shown and line:
            total = self._total()
            last = "" if not total else f"/{total}" if done == line["step"] else f" ({done}/{total})"
            figures = "  ".join(filter(None, (_format(line), epoch)))
            self._unprinted = f"{self._label} step {line['step']}{last}  {figures}{self._time_left(done)}"
            if time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LINES:
                self.flush()

    def _draw(self, done: int, line: Mapping[str, Any] | None, epoch: str) -> None:
        """The bar starts after the first step, so that compiling neither logs into it nor counts in its pace."""
        from tqdm import tqdm

        if self._bar is None:
            options: dict[str, Any] = {"leave": self._task.train, "dynamic_ncols": True, "bar_format": _BAR}
            self._bar = tqdm(desc=self._label, initial=done, total=self._total(), **options)
        self._bar.total = self._total()
        if epoch:
            wide = (self._bar.ncols or _WIDE) >= _WIDE
            self._bar.set_description_str(f"{self._label}, {epoch}" if wide else epoch, refresh=False)
        if line:  # Only what fits 80 columns; metrics.jsonl has the rest.
            shown = {k.replace("_per_second", "/s"): v for k, v in line.items() if re.match("loss$|.*_per_second", k)}
            rate = f"  lr {line['learning_rate']:.2g}" if "learning_rate" in line else ""
            self._bar.set_postfix_str(_format(shown) + rate, refresh=done == self._bar.n)
        self._bar.update(done - self._bar.n)

    def _time_left(self, done: int) -> str:
        """By the pace since the first line, whose step may have compiled."""
        self._first = self._first or (done, time.monotonic())
        total, (steps, since) = self._total(), self._first
        if not total or not steps < done < total:
            return ""
        seconds = round((time.monotonic() - since) / (done - steps) * (total - done))
        return f"  left {datetime.timedelta(seconds=seconds)}"

    def flush(self) -> None:
        if self._unprinted:
            notify(self._unprinted)
            self._unprinted, self._printed_at = None, time.monotonic()

    def close(self, results: Mapping[str, Any] | None = None) -> None:
        self.flush()
        if self._bar is not None:
            self._bar.close()
        if self._shown and results:
            notify(f"{self._label} at step {results['step']}  {_format(results)}")

    def _total(self) -> int | None:
        task = self._task
        by_epochs = task.total_epochs * task.epoch_size if task.total_epochs and task.epoch_size else None
        return min(filter(None, (task.total_steps, by_epochs)), default=None)
