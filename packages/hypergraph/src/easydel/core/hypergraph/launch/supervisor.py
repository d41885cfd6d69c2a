"""Starts a node's workers, passes on signals and events, and restarts them all when one fails."""

import contextlib
import dataclasses
import io
import json
import logging
import os
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import IO, Any

from ..signals import STOP_SIGNALS, catching_signals, global_shared_events
from .cluster import WORKER_VARIABLE, Worker
from .lock import lock_run_folder
from .options import LaunchOptions

logger = logging.getLogger(__name__)

RESULT_VARIABLE = "EASYDEL_WORKER_RESULT"
_STOPPED = [128 + number for number in STOP_SIGNALS]


class Supervisor:
    """With a `payload`, each worker reads it from standard input and the node's first sends back a `result`."""

    def __init__(
        self, launcher: LaunchOptions, command: Sequence[str], out_dir: Path | None, payload: bytes | None = None
    ) -> None:
        self.launcher, self.command, self.out_dir, self.payload = launcher, list(command), out_dir, payload
        self.result = b""
        self._workers: dict[int, subprocess.Popen[bytes]] = {}
        self._threads: list[threading.Thread] = []
        self._senders: list[threading.Thread] = []
        self._signal = 0
        self._paused = False

    def run(self) -> int:
        launcher = self.launcher
        with contextlib.ExitStack() as stack:
            if self.out_dir and launcher.node_rank == 0:
                stack.enter_context(lock_run_folder(self.out_dir))
            self._logs = (self.out_dir or Path(stack.enter_context(tempfile.TemporaryDirectory()))) / "logs"
            self._logs.mkdir(parents=True, exist_ok=True)
            stack.enter_context(catching_signals(self._on_signal))
            for restarts in range(launcher.max_restarts + 1):
                try:
                    self._start(restarts)
                    failure = self._watch()
                finally:
                    self._end()
                codes = [worker.returncode for worker in self._workers.values()]
                if failure is None:
                    return max(codes)
                if self._signal and failure[1] == -self._signal:  # It had not yet begun to train.
                    return 128 + self._signal
                if self._signal or restarts == launcher.max_restarts:
                    break
                logger.warning("%s; restart %d of %d", self._describe(*failure), restarts + 1, launcher.max_restarts)
                if launcher.node_count > 1:  # Workers elsewhere must notice, and leave, before the new ones meet.
                    deadline = time.monotonic() + launcher.timeouts["heartbeat_timeout"] + 5
                    while time.monotonic() < deadline and not self._signal:
                        time.sleep(0.1)
                if self._signal:
                    return 128 + self._signal
            assert failure is not None
            tail = self._log(failure[0]).read_text(errors="replace").splitlines()[-12:]
            where = f"Its log, {self._log(failure[0])}," if self.out_dir else "Its log"
            raise ChildProcessError("\n".join([f"{self._describe(*failure)}. {where} ends:", *tail]))

    def _start(self, restarts: int) -> None:
        launcher, count = self.launcher, self.launcher.process_count()
        address = f"{launcher.master_addr}:{launcher.master_port or _free_port()}"
        self._workers, self._senders, self._paused = {}, [], False
        for local_rank in range(count):
            rank = launcher.node_rank * count + local_rank
            devices = launcher.device_ids(local_rank)
            worker = Worker(address, rank, launcher.node_count * count, devices, restarts, **launcher.timeouts)
            env = {
                **os.environ,
                WORKER_VARIABLE: json.dumps(dataclasses.asdict(worker)),
                "OMP_NUM_THREADS": str(launcher.omp_num_threads),
                "PYTHONUNBUFFERED": "1",
            }
            result: tuple[int, ...] = os.pipe() if self.payload is not None and local_rank == 0 else ()
            if result:
                env[RESULT_VARIABLE] = str(result[1])
                self._background(self._receive, result[0])
            pipe = subprocess.PIPE
            try:
                # In a session of its own, a worker gets Ctrl-C once, from here, and not from the terminal too.
                self._workers[rank] = process = subprocess.Popen(
                    self.command, 0, None, pipe, pipe, pipe, env=env, pass_fds=result[1:], start_new_session=True
                )
            finally:
                for descriptor in result[1:]:
                    os.close(descriptor)
            with self._log(rank).open("a") as log:
                place = f"rank {rank} of {worker.count}"
                log.write(f"[run {launcher.run_id}: {place}, pid {process.pid}, restart {restarts}]\n")
            for bit, source, console in ((1, process.stdout, sys.stdout), (2, process.stderr, sys.stderr)):
                tee, redirect = int(launcher.tee) & bit, int(launcher.redirects) & bit
                shown = rank == 0 and (tee or not redirect)
                file = self._log(rank) if tee or not shown else None
                self._background(_copy, source, file, console if shown else None)
            if self.payload is not None:
                self._senders.append(self._background(_send, process, self.payload, True))

    def _watch(self) -> tuple[int, int] | None:
        """Waits until all have ended well (None), or one has not: its rank and exit code."""
        while True:
            codes = {rank: worker.poll() for rank, worker in self._workers.items()}
            failures = [(rank, code) for rank, code in codes.items() if code and code not in _STOPPED]
            if failures:  # A kill from outside makes the other workers fail, never the reverse.
                return min(failures, key=lambda failure: failure[1] != -signal.SIGKILL)
            if None not in codes.values():
                return None
            if not any(sender.is_alive() for sender in self._senders):
                self._pass_events()
            time.sleep(min(self.launcher.monitor_interval, 0.05))

    def _pass_events(self) -> None:
        events = global_shared_events
        if events["resume"].is_set():
            events["pause"].clear()
        pause, changed = events["pause"].is_set(), events["pause"].is_set() != self._paused
        due = {"pause": changed and pause, "resume": changed and not pause}
        self._paused = pause
        for index, (name, event) in enumerate(events.items()):
            was_set = event.is_set()
            if was_set and name != "pause":
                event.clear()
            if due.get(name, was_set):
                for worker in self._workers.values():
                    _send(worker, bytes([index]))

    def _end(self) -> None:
        """Checkpoints survive a kill at any moment, so nothing is gained by asking."""
        for worker in self._workers.values():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(worker.pid, signal.SIGKILL)  # With whatever it started, such as data loaders.
            worker.wait()
        while self._threads:
            self._threads.pop().join(timeout=5)
        for worker in self._workers.values():
            assert worker.stdin is not None
            worker.stdin.close()

    def _on_signal(self, number: int) -> None:
        self._signal = number
        for worker in self._workers.values():
            worker.send_signal(number)

    def _receive(self, descriptor: int) -> None:
        with open(descriptor, "rb") as pipe:
            self.result = pipe.read()

    def _background(self, function: Callable[..., None], *arguments: Any) -> threading.Thread:
        self._threads.append(threading.Thread(target=function, args=arguments, daemon=True))
        self._threads[-1].start()
        return self._threads[-1]

    def _log(self, rank: int) -> Path:
        return self._logs / f"{self.launcher.role}-{rank}.log"

    @staticmethod
    def _describe(rank: int, code: int) -> str:
        ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return f"worker {rank} {ending}"


def _free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _send(worker: subprocess.Popen[bytes], message: bytes, framed: bool = False) -> None:
    assert worker.stdin is not None
    with contextlib.suppress(OSError, ValueError):  # It has died, which the watch will see.
        (Connection(os.dup(worker.stdin.fileno())).send_bytes if framed else worker.stdin.write)(message)


def _copy(source: io.RawIOBase, log: Path | None, console: IO[str] | None) -> None:
    with source, open(log or os.devnull, "ab", buffering=0) as file:
        for line in io.BufferedReader(source):
            with contextlib.suppress(OSError):  # A full disk or a closed terminal must not block the worker.
                file.write(line)
                if console:
                    print(line.decode(errors="replace"), end="", file=console, flush=True)
