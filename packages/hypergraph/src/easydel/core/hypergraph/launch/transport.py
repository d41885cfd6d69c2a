"""Calls a function in fresh workers: it travels to them through a pipe, and what came of it travels back."""

import os
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import cloudpickle

from . import cluster
from .options import LaunchOptions
from .supervisor import RESULT_VARIABLE, Supervisor


def call_in_workers(
    launcher: LaunchOptions, out_dir: Path | None, work: Callable[[], None], outcome: Callable[[], Any]
) -> tuple[int, Any]:
    """Every worker calls `work`, and the node's first then `outcome`. Gives the exit code, and that value or None."""
    try:
        payload = cloudpickle.dumps((work, outcome))
    except Exception as error:
        raise ValueError(f"the graph can't be sent to workers: {error}; open such things in Node.prepare") from error
    start = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve()"
    supervisor = Supervisor(launcher, [sys.executable, "-c", start], out_dir, payload)
    code = supervisor.run()
    return code, cloudpickle.loads(supervisor.result) if supervisor.result else None


def serve() -> None:
    worker = cluster.this_worker()
    assert worker is not None
    with Connection(os.dup(0)) as pipe:  # Unbuffered, so it leaves the events that follow.
        payload = pipe.recv_bytes()
    cluster.join_launcher(worker)  # First, since unpickling an array starts JAX.
    work, outcome = cloudpickle.loads(payload)
    del payload
    work()
    if RESULT_VARIABLE in os.environ:
        with open(int(os.environ[RESULT_VARIABLE]), "wb") as pipe:
            cloudpickle.dump(outcome(), pipe)
