"""Requests from outside a run: events that any thread may set, and the signals that ask a process to end."""

import atexit
import contextlib
import ctypes
import os
import select
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator

global_shared_events: dict[str, threading.Event] = {
    name: threading.Event() for name in ("pause", "resume", "save", "stop")
}

# A closed terminal sends the third, and schedulers warn of a time limit with the rest.
_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU")
STOP_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]


@contextlib.contextmanager
def catching_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Sends the stop signals to `handler`. Only the main thread can; elsewhere this does nothing.

    But for SIGINT and SIGTERM, one that is ignored, as under nohup, or that the program handles is left as it is.
    """
    last = 0

    def handle(number: int, frame: object) -> None:
        nonlocal last
        if last == number == signal.SIGINT:
            raise KeyboardInterrupt  # The second Ctrl-C doesn't wait.
        if number == getattr(signal, "SIGHUP", None):
            _discard_output_if_closed()
        handler(last := number)

    free = [*STOP_SIGNALS[:2], *(number for number in STOP_SIGNALS[2:] if signal.getsignal(number) == signal.SIG_DFL)]
    numbers = free if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, old in previous.items():
            signal.signal(number, signal.SIG_DFL if old is None else old)


@contextlib.contextmanager
def acknowledging_ctrl_c(acknowledge: Callable[[], None]) -> Iterator[None]:
    """Calls `acknowledge` at the first Ctrl-C, on a thread: a handler would wait for a compilation or a step to end."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def listen() -> None:
        heard = False
        while (number := reader.recv(1)) != b"\0":
            if previous >= 0:  # An event loop, as in a notebook, learns of its signals the same way.
                with contextlib.suppress(OSError):
                    os.write(previous, number)
            if number[0] == signal.SIGINT and not heard:
                heard = True
                acknowledge()

    reader, writer = socket.socketpair()
    with reader, writer:
        writer.setblocking(False)
        previous = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
        listener = threading.Thread(target=listen, name="hypergraph-ctrl-c", daemon=True)
        try:
            listener.start()
            yield
        finally:
            signal.set_wakeup_fd(previous)
            writer.send(b"\0")
            listener.join()


def spare_compiler_at_exit(client: object) -> None:
    """XLA goes on with a compilation that Ctrl-C has left, and crashes if the process is taken apart around it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(client))  # Python would free it.
    if sys.platform == "linux":
        # Python still ends in full. C's last handler runs first, so this one leaves before LLVM's globals are freed.
        libc = ctypes.CDLL(None)
        atexit.register(libc.on_exit, libc["_exit"], None)


def _discard_output_if_closed() -> None:
    """Every write to a closed terminal raises, be it ours, a log handler's or the program's own."""
    streams = select.poll()
    for descriptor in 1, 2:
        streams.register(descriptor, select.POLLOUT)
    for descriptor, events in streams.poll(0):
        if events & (select.POLLHUP | select.POLLERR):
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), descriptor)
