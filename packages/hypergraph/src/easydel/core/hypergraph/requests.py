"""What a run is asked to do between two steps, and how its processes agree on it."""

import contextlib
import functools
import math
import signal
import time
from collections.abc import Callable, Iterator

import jax

from .checkpoint.keeper import Keeper
from .launch.cluster import exchange
from .signals import acknowledging_ctrl_c, catching_signals, global_shared_events
from .tracking.progress import notify

# These stand beside signal numbers when processes compare reasons to stop.
_STOP_EVENT, _STOP_CALL, _STOP_TIME = 1000, 1001, 1002


class Requests:
    """`stop`, `save`, `pause` and `overdue` are as all processes have agreed. The rest is this process's own."""

    def __init__(self, keeper: Keeper | None, time_limit: float | None) -> None:
        self.stop, self.save, self.pause, self.overdue = 0, False, False, False
        self.cause = ""  # Why `graph.stop` was called, if it was.
        self.error: Exception | None = None  # An observer's, to raise once the run has stopped and saved.
        self.has_trained = False
        self._keeper = keeper
        self._signal, self._late = 0, False
        self._deadline = time.monotonic() + (math.inf if time_limit is None else time_limit)

    @contextlib.contextmanager
    def hearing_signals(self) -> Iterator[None]:
        saving = " and saving it" if self._keeper else ""
        notice = f"Ctrl-C: finishing the step in hand{saving}. A second Ctrl-C gives that up."
        with (
            catching_signals(functools.partial(setattr, self, "_signal")),
            acknowledging_ctrl_c(lambda: notify(notice)) if jax.process_index() == 0 else contextlib.nullcontext(),
        ):
            yield

    def call(self, observer: Callable[..., object], *arguments: object) -> None:
        """An observer that fails asks to stop, so that the run saves before it fails too."""
        try:
            observer(*arguments)
        except Exception as error:
            if not self._keeper:
                raise
            self.error = self.error or error

    def take(self) -> list[float]:
        """This process's requests. `agree` takes the largest of each over all processes."""
        events = global_shared_events
        if events["resume"].is_set():
            events["pause"].clear()
            events["resume"].clear()
        if save := events["save"].is_set():
            events["save"].clear()
        overdue = bool(self._keeper and self._keeper.is_due())
        late = self.has_trained and time.monotonic() >= self._deadline
        stop = events["stop"].is_set() or self.error is not None
        reason = self._signal or stop * _STOP_EVENT or bool(self.cause) * _STOP_CALL
        return [reason, save, events["pause"].is_set(), overdue, late]

    def agree(self, stop: float, save: float, pause: float, overdue: float, late: float) -> None:
        self.overdue, self._late = bool(overdue), self._late or bool(late)
        self.stop, self.save, self.pause = self.stop or int(stop), self.save or bool(save), bool(pause)

    def confer(self) -> None:
        self.agree(*exchange(self.take())().max(axis=0))

    def stop_if_late(self) -> None:
        """Called before a step, since the time limit stops only a run that has steps left."""
        self.stop = self.stop or self._late * _STOP_TIME

    def settle_stop(self) -> tuple[str, int | bool | str]:
        """Clears the stop event. Gives the cause in words, and as `graph.interrupted` shows it."""
        global_shared_events["stop"].clear()
        if self.stop == _STOP_EVENT:
            return "the stop event", True
        if cause := {_STOP_CALL: self.cause or "another process", _STOP_TIME: "the time limit"}.get(self.stop):
            return cause, cause
        return signal.Signals(self.stop).name, self.stop
