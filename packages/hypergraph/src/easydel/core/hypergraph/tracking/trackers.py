"""Where a run's figures go: the protocol, and the trackers that come with it."""

import contextlib
import json
import math
import os
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, runtime_checkable

Line = Mapping[str, float]  # `step`, and the figures of a training step or of an evaluation.

_SECONDS_BETWEEN_FLUSHES = 5.0
_LINES_IN_A_SEND = 32  # Much cheaper than one at a time, and still few enough to hide behind the running step.
_LARGEST_FLOAT32 = 3.4e38


@runtime_checkable
class Tracker(Protocol):
    """Takes a run's figures, in its first process. A subclass needs only `log`."""

    def start(self, history: Sequence[Line]) -> None:
        """Called before the first step, with the lines that a resumed run keeps. Later steps will be logged again."""
        return

    def log(self, line: Line) -> None:
        """Called while the next step runs on the device. A value may be non-finite."""

    def finish(self) -> None:
        """Called when the run ends, however it ends."""
        return


class MetricsFile(Tracker):
    """Appends to `metrics.jsonl`, from which a resumed run has its history."""

    def __init__(self, out_dir: Path) -> None:
        self._file = open(out_dir / "metrics.jsonl", "a+b", buffering=0)  # noqa: SIM115

    def rewind(self, size: int) -> Sequence[Line]:
        """Cuts off what a resumed run is about to write again, and gives the rest."""
        self._file.seek(0)
        kept, lines = self._file.read(size), []
        self._file.truncate(kept.rfind(b"\n") + 1)
        for text in kept.splitlines():
            with contextlib.suppress(ValueError):  # Cut short by a crash, or edited: the curves do without it.
                if isinstance(line := json.loads(text), dict) and "step" in line:
                    lines.append({key: math.nan if value is None else value for key, value in line.items()})
        return lines

    def log(self, line: Line) -> None:
        strict = {key: value if math.isfinite(value) else None for key, value in line.items()}  # JSON has no NaN.
        self._file.write(json.dumps(strict).encode() + b"\n")

    def sync(self) -> int:
        """Puts the lines on disk and gives their size, for a checkpoint to record."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def finish(self) -> None:
        self._file.close()


class TensorBoard(Tracker):
    """Writes one event file, which repeats the history and replaces the last run's, so each step appears once."""

    def __init__(self, out_dir: Path) -> None:
        self._folder = out_dir / "tensorboard"
        self._events: Any = None

    def start(self, history: Sequence[Line]) -> None:
        self._unsent = [(time.time(), line) for line in history]
        self._flush_at = time.monotonic() + _SECONDS_BETWEEN_FLUSHES  # Also puts off a slow import.

    def log(self, line: Line) -> None:
        self._unsent.append((time.time(), line))
        if time.monotonic() >= self._flush_at:
            self._send()
            self._events.flush()
            self._flush_at = time.monotonic() + _SECONDS_BETWEEN_FLUSHES
        elif self._events and len(self._unsent) >= _LINES_IN_A_SEND:
            self._send()

    def finish(self) -> None:
        if self._unsent or self._events:
            self._send()
            self._events.close()

    def _send(self) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.proto.summary_pb2 import Summary

        if self._events is None:
            self._folder.mkdir(exist_ok=True)
            for old in self._folder.glob("events.out.tfevents.*.hypergraph"):
                old.unlink()
            self._events = EventsWriter(str(self._folder / "events"), ".hypergraph")
        for moment, line in self._unsent:
            shown = {name: value for name, value in line.items() if name != "step" and abs(value) <= _LARGEST_FLOAT32}
            values = [Summary.Value(tag=name, simple_value=value) for name, value in shown.items()]
            self._events.write_event(Event(wall_time=moment, step=line["step"], summary=Summary(value=values)))
        self._unsent = []


class LossPlot(Tracker):
    """Draws `loss.png` at the end."""

    def __init__(self, out_dir: Path) -> None:
        self._path = out_dir / "loss.png"

    def start(self, history: Sequence[Line]) -> None:
        self._lines = list(history)

    def log(self, line: Line) -> None:
        self._lines.append(line)

    def finish(self) -> None:
        if not self._lines:
            return
        from matplotlib.figure import Figure

        figure = Figure(figsize=(7, 4))
        axes = figure.subplots()
        for key, label, marker in (("loss", "training", ""), ("eval_loss", "evaluation", "o")):
            if points := [(line["step"], line[key]) for line in self._lines if math.isfinite(line.get(key, math.nan))]:
                axes.plot(*zip(*points, strict=True), label=label, marker=marker if points[1:] else "o", markersize=4)
                axes.legend(loc="upper right")
        axes.set(xlabel="step", ylabel="loss")
        axes.grid(alpha=0.3)
        figure.subplots_adjust(left=0.11, right=0.97, bottom=0.12, top=0.96)
        figure.savefig(self._path, dpi=110)


class WeightsAndBiases(Tracker):
    """Keeps its run's id in the run folder, so a resumed run continues it."""

    exit_code = 0  # It shows 255 as killed, and any other but 0 as failed.

    def __init__(self, options: bool | Mapping[str, Any], out_dir: Path | None) -> None:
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
            self._run = wandb.init(**{**defaults, **(options if isinstance(options, Mapping) else {})})
        except wandb.Error as error:
            raise OSError(f"Weights & Biases did not start: {error} (WANDB_MODE=offline needs no account)") from error
        self._run.define_metric("*", step_metric="step")

    def log(self, line: Line) -> None:
        self._run.log(dict(line))

    def finish(self) -> None:
        self._run.finish(exit_code=self.exit_code)
