"""What people see of a run: progress, `metrics.jsonl`, and the TensorBoard events and plot made from it."""

from __future__ import annotations

import dataclasses
import datetime
import json
import math
import os
import re
import sys
import time
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from .arguments import selects
from .cluster import this_worker

if TYPE_CHECKING:
    from .nodes import Scope
    from .tasks import Task

_BAR = "{desc} {percentage:3.0f}% {bar} {n_fmt}/{total_fmt}, {remaining} left{postfix}"
_SECONDS_BETWEEN_LINES = 1.0
_SECONDS_BETWEEN_FLUSHES = 5.0


def _format(line: Mapping[str, Any]) -> str:
    figures = {key: format(value, ".0f" if 1e3 <= value < 1e9 else ".4g") for key, value in line.items()}
    return "  ".join(f"{key} {figure}" for key, figure in figures.items() if key != "step")


def _has_room_for_a_bar() -> bool:
    """A terminal with no size, as some containers give, would show nothing of one."""
    try:
        return sys.stderr.isatty() and min(os.get_terminal_size(sys.stderr.fileno())) > 0
    except OSError:  # A console that is no file, such as an IDE's.
        return True


class Progress:
    """One task's progress on standard error: a bar on a terminal, and at most a line a second elsewhere."""

    def __init__(self, task: Task, shown: bool) -> None:
        self._task, self._label, self._shown = task, task.name or task.mode, shown
        self._bar: Any = None
        self._unprinted: str | None = None
        self._printed_at = -math.inf
        self._first: tuple[int, float] | None = None
        self._draws = shown and _has_room_for_a_bar()

    def update(self, done: int, line: Mapping[str, Any] | None) -> None:
        if self._draws:
            self._draw(done, line)
        elif self._shown and line:
            total = self._total()
            last = "" if not total else f"/{total}" if done == line["step"] else f" ({done}/{total})"
            self._unprinted = f"{self._label} step {line['step']}{last}  {_format(line)}{self._time_left(done)}"
            if time.monotonic() - self._printed_at >= _SECONDS_BETWEEN_LINES:
                self.flush()

    def _draw(self, done: int, line: Mapping[str, Any] | None) -> None:
        """The bar starts after the first step, so that compiling neither logs into it nor counts in its pace."""
        from tqdm import tqdm

        if self._bar is None:
            options: dict[str, Any] = {"leave": self._task.train, "dynamic_ncols": True, "bar_format": _BAR}
            self._bar = tqdm(desc=self._label, initial=done, total=self._total(), **options)
        self._bar.total = self._total()
        if line:  # Only what fits 80 columns; metrics.jsonl has the rest.
            shown = {
                key.replace("_per_second", "/s"): v for key, v in line.items() if re.match("loss$|.*_per_second", key)
            }
            self._bar.set_postfix_str(_format(shown), refresh=done == self._bar.n)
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
            self._print(self._unprinted)
            self._unprinted, self._printed_at = None, time.monotonic()

    def close(self, results: Mapping[str, Any] | None = None) -> None:
        self.flush()
        if self._bar is not None:
            self._bar.close()
        if self._shown and results:
            text = f"{self._label} at step {results['step']}  {_format(results)}"
            self._bar.write(text, sys.stderr) if self._bar is not None else self._print(text)

    @staticmethod
    def _print(text: str) -> None:
        # By default a launcher shows only a worker's standard output.
        print(text, file=sys.stdout if this_worker() else sys.stderr, flush=True)

    def _total(self) -> int | None:
        task = self._task
        by_epochs = task.total_epochs * task.epoch_size if task.total_epochs and task.epoch_size else None
        return min(filter(None, (task.total_steps, by_epochs)), default=None)


class MetricsLog:
    """Appends to `metrics.jsonl`, first cutting off what a resumed run is about to write again."""

    def __init__(self, out_dir: Path, keep_bytes: int) -> None:
        self._folder = out_dir
        self._file = open(out_dir / "metrics.jsonl", "a+b", buffering=0)  # noqa: SIM115
        self._file.seek(0)
        kept = self._file.read(keep_bytes) if keep_bytes else b""
        self._file.truncate(kept.rfind(b"\n") + 1)
        self._unsent = [(time.time(), line) for line in _parse(kept)]
        self._events: Any = None
        self._flush_at = time.monotonic() + _SECONDS_BETWEEN_FLUSHES  # Also puts off a slow import.

    def write(self, line: Mapping[str, Any]) -> None:
        strict = {key: value if math.isfinite(value) else None for key, value in line.items()}  # JSON has no NaN.
        self._file.write(json.dumps(strict).encode() + b"\n")
        self._unsent.append((time.time(), strict))
        if time.monotonic() >= self._flush_at:
            self._send_events()
            self._events.flush()
            self._flush_at = time.monotonic() + _SECONDS_BETWEEN_FLUSHES
        elif self._events:  # One line at a time hides behind the running step; a backlog would stall it.
            self._send_events()

    def sync(self) -> int:
        """Puts the lines on disk and gives their size, for a checkpoint to record."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        with self._file:
            self._file.seek(0)
            lines = _parse(self._file.readall())
        if lines:
            self._send_events()
            self._events.close()
            _plot(lines, self._folder / "loss.png")

    def _send_events(self) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary

        if self._events is None:  # The new file repeats the kept lines, so each step appears once.
            folder = self._folder / "tensorboard"
            folder.mkdir(exist_ok=True)
            for old in folder.glob("events.out.tfevents.*.hypergraph"):
                old.unlink()
            self._events = EventsWriter(str(folder / "events"), ".hypergraph")
        for moment, line in self._unsent:
            values = [Summary.Value(tag=k, simple_value=v) for k, v in line.items() if k != "step" and v is not None]
            self._events.write_event(Event(wall_time=moment, step=line["step"], summary=Summary(value=values)))
        self._unsent = []


def _parse(data: bytes) -> list[dict[str, Any]]:
    lines = []
    for text in data.splitlines():
        try:
            lines.append(json.loads(text))
        except ValueError:  # Cut short by a crash, or edited: the curves do without it.
            continue
    return [line for line in lines if isinstance(line, dict) and "step" in line]


def _plot(lines: list[dict[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4))
    axes = figure.subplots()
    for key, label, marker in (("loss", "training", ""), ("eval_loss", "evaluation", "o")):
        if points := [(line["step"], line[key]) for line in lines if line.get(key) is not None]:
            axes.plot(*zip(*points, strict=True), label=label, marker=marker if len(points) > 1 else "o", markersize=4)
            axes.legend(loc="upper right")
    axes.set(xlabel="step", ylabel="loss")
    axes.grid(alpha=0.3)
    figure.subplots_adjust(left=0.11, right=0.97, bottom=0.12, top=0.96)
    figure.savefig(path, dpi=110)


def start_wandb(options: bool | Mapping[str, Any], out_dir: Path | None) -> Any:
    """A Weights & Biases run whose id is kept in the run folder, so a resumed run continues it."""
    try:
        import wandb
    except ImportError:
        raise ImportError("Weights & Biases is not installed: pip install 'easydel-hypergraph[wandb]'") from None
    defaults: dict[str, Any] = {}
    if out_dir:
        if not (id_file := out_dir / "wandb_id").exists():
            id_file.write_text(uuid.uuid4().hex[:12])
        defaults = {"dir": str(out_dir), "id": id_file.read_text().strip(), "resume": "allow"}
    try:
        run = wandb.init(**{**defaults, **(options if isinstance(options, Mapping) else {})})
    except wandb.Error as error:
        raise OSError(f"Weights & Biases did not start: {error} (WANDB_MODE=offline needs no account)") from error
    run.define_metric("*", step_metric="step")
    return run


@dataclasses.dataclass
class Watch:
    """A request of `HyperGraph.print_forward_output`."""

    name: str
    every: int
    total: int | None
    tags: tuple[str, ...]
    train_only: bool
    first_process_only: bool
    seen: int = 0

    def applies_to(self, task: Task) -> bool:
        return (task.train or not self.train_only) and selects(task.tags, f"{','.join(self.tags)}/{self.name}")

    def show(self, scope: Scope) -> None:
        self.seen += 1
        if self.seen % self.every or (self.total is not None and self.seen // self.every > self.total):
            return
        value = scope[self.name]
        if jax.process_index() == 0 or not self.first_process_only:
            with np.printoptions(threshold=64, precision=6):
                print(f"step {scope.clock[2]} {self.name}: {jax.device_get(value)}", flush=True)
