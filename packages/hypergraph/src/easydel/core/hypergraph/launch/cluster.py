"""This process's place among the processes of a run, how it joins them, and how they agree."""

import atexit
import dataclasses
import functools
import json
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental.compilation_cache import compilation_cache
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from ..signals import global_shared_events

WORKER_VARIABLE = "EASYDEL_WORKER"
LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
run_failed = threading.Event()


@dataclasses.dataclass
class Worker:
    """What a launcher tells each of its workers, as JSON in the environment."""

    address: str
    rank: int
    count: int
    device_ids: list[int] | None
    restarts: int
    timeout: int
    heartbeat_timeout: int


def this_worker() -> Worker | None:
    return Worker(**json.loads(os.environ[WORKER_VARIABLE])) if WORKER_VARIABLE in os.environ else None


def is_restart() -> bool:
    return bool((worker := this_worker()) and worker.restarts)


def join_launcher(worker: Worker) -> None:
    if not any(thread.name == "hypergraph-launcher" for thread in threading.enumerate()):
        threading.Thread(target=_obey_launcher, name="hypergraph-launcher", daemon=True).start()
    if jax.distributed.is_initialized():
        return
    if worker.count == 1:
        if worker.device_ids:
            jax.config.update("jax_cuda_visible_devices", ",".join(map(str, worker.device_ids)))
        return
    local = worker.address.rpartition(":")[0] in LOOPBACK
    if local:
        keep_gloo_on_loopback()
    initialize(
        coordinator_address=worker.address,
        coordinator_bind_address=worker.address if local else None,
        num_processes=worker.count,
        process_id=worker.rank,
        local_device_ids=worker.device_ids,
        cluster_detection_method="deactivate",
        initialization_timeout=worker.timeout,
        heartbeat_timeout_seconds=worker.heartbeat_timeout,
    )


def initialize(**arguments: Any) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # It would swallow SIGTERM.
    # JAX 0.12 matches Gloo's messages by a digest of the program, with the Python stack that traced it. Processes that
    # reach one collective by different lines, or from different install paths, would wait for each other for good.
    if "JAX_TRACEBACK_IN_LOCATIONS_LIMIT" not in os.environ:
        jax.config.update("jax_traceback_in_locations_limit", 0)
    # Only the first process keeps programs, and it must not find one with the stack of an earlier run.
    jax.config.update("jax_compilation_cache_include_metadata_in_key", True)
    try:
        # The others wait for the first process while it writes a run's last files, such as an export.
        jax.distributed.initialize(shutdown_timeout_seconds=3600, **arguments)
    except RuntimeError as error:
        if "must be called before" not in str(error):
            raise
        raise ValueError(
            "this process is one of several, but it has already used JAX alone; call ElasticLauncher().join() "
            "before building any model, or pass devices= to run by itself"
        ) from None
    atexit.register(_leave_at_once_if_failed)


def keep_collectives_in_order(mesh: Mesh) -> None:
    """A CPU program from JAX's cache may run a loop's collectives and those beside it in either order, and Gloo hangs.

    No time is lost: only the first process keeps programs, and it would wait for the others to compile theirs.
    """
    if mesh.is_multi_process and mesh.devices.flat[0].platform == "cpu":
        jax.config.update("jax_enable_compilation_cache", False)
        compilation_cache.reset_cache()  # JAX reads that setting once.


def _leave_at_once_if_failed() -> None:
    """JAX's own exit waits for the other processes, which are waiting for this one in a step that it won't take."""
    if run_failed.is_set() or hasattr(sys, "last_value"):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(1)


def _obey_launcher() -> None:
    """Standard input carries the launcher's events, a byte each, and closes when the launcher dies."""
    while byte := os.read(0, 1):
        list(global_shared_events.values())[byte[0]].set()
    os._exit(1)


def keep_gloo_on_loopback() -> None:
    """Gloo listens on the address of the machine's name, and JAX has no public setting for that."""
    from jax._src import distributed, xla_bridge
    from jax._src.lib import _jax

    def cpu_client() -> Any:
        client: Any = distributed.global_state.client
        return xla_bridge.make_cpu_client(_jax.make_gloo_tcp_collectives(client, hostname="127.0.0.1"))

    if not xla_bridge.backends_are_initialized():
        xla_bridge.register_backend_factory("cpu", cpu_client, priority=0, fail_quietly=False)


def exchange(values: list[float]) -> Callable[[], np.ndarray]:
    """Starts to gather `values` from every process. The result, called, waits and gives a row per process."""
    if jax.process_count() == 1:
        return lambda: np.array([values])
    rows, gather, first_devices = _gatherer()
    local = np.tile(np.asarray(values, np.float32), (jax.local_device_count(), 1))
    gathered = gather(jax.make_array_from_process_local_data(rows, local))
    return lambda: np.asarray(gathered)[first_devices]


@functools.cache
def _gatherer() -> tuple[NamedSharding, Callable[[jax.Array], jax.Array], np.ndarray]:
    mesh = Mesh(np.array(jax.devices()), ("devices",))
    _, first_devices = np.unique([device.process_index for device in jax.devices()], return_index=True)
    gather = jax.jit(lambda rows: rows, out_shardings=NamedSharding(mesh, PartitionSpec()))
    return NamedSharding(mesh, PartitionSpec("devices")), gather, first_devices
