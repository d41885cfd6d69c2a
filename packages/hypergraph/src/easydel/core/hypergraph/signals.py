"""Requests from outside a run: events that any thread may set, and the signals that ask a process to end."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator

global_shared_events: dict[str, threading.Event] = {
    name: threading.Event() for name in ("pause", "resume", "save", "stop")
}


@contextlib.contextmanager
def catching_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Sends SIGINT and SIGTERM to `handler`. Only the main thread can; elsewhere this does nothing."""
    last = 0

    def handle(number: int, frame: object) -> None:
        nonlocal last
        if last == number == signal.SIGINT:
            raise KeyboardInterrupt  # The second Ctrl-C doesn't wait.
        handler(last := number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)
