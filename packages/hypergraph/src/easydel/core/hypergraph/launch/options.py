"""A launcher's arguments, checked, and the nodes, processes and devices that they come to."""

import dataclasses
import re
from typing import Any

import jax

from ..arguments import whole_number
from . import cluster, schedulers

_DEVICES = re.compile(r"(auto|cpu|gpu|cuda|tpu)(?::(\d+(?:-\d+)?(?:,\d+(?:-\d+)?)*))?")
_STREAMS = ("0", "1", "2", "3")
_BACKENDS = {"gloo": "cpu", "nccl": "gpu"}


@dataclasses.dataclass(eq=False)
class LaunchOptions:
    """`docs/hypergraph.md` describes each argument."""

    devices: Any = "auto"
    run_id: str = "none"
    _: dataclasses.KW_ONLY
    nnodes: int | str = "1:1"
    nproc_per_node: int | None = None
    dist_backend: str = "auto"
    monitor_interval: float = 5
    node_rank: int = 0
    master_addr: str = "127.0.0.1"
    master_port: int | None = None
    rdzv_endpoint: str = ""
    rdzv_backend: str = "static"
    rdzv_configs: str = ""
    standalone: bool = False
    redirects: int | str = "2"
    tee: int | str = "1"
    role: str = "default"
    max_restarts: int = 0
    omp_num_threads: int = 1
    start_method: str = "spawn"

    def __post_init__(self) -> None:
        self._platform, self._indices = _parse_devices(self.devices)
        for name, minimum in (("node_rank", 0), ("max_restarts", 0), ("omp_num_threads", 1), ("nproc_per_node", 1)):
            if name != "nproc_per_node" or self.nproc_per_node is not None:
                whole_number(name, getattr(self, name), minimum)
        self._take_rendezvous()
        refusals = [
            (self.start_method != "spawn", "start_method", "JAX's threads don't survive a fork, so use 'spawn'"),
            (self.rdzv_backend != "static", "rdzv_backend", "JAX's ranks are fixed at the start, so use 'static'"),
            (self.dist_backend not in ("auto", *_BACKENDS), "dist_backend", "use 'auto', 'gloo' (CPU) or 'nccl' (GPU)"),
            (not self.monitor_interval > 0, "monitor_interval", "it is a time in seconds, above 0"),
            (not re.fullmatch(r"[\w.-]+", self.role), "role", "it names log files, so use letters and digits"),
            (str(self.redirects) not in _STREAMS, "redirects", "use 0 (none), 1 (stdout), 2 (stderr) or 3"),
            (str(self.tee) not in _STREAMS, "tee", "use 0 (none), 1 (stdout), 2 (stderr) or 3"),
        ]
        for refused, name, reason in refusals:
            if refused:
                raise ValueError(f"{name}={getattr(self, name)!r} is not supported: {reason}")
        self.node_count = self._count_nodes()
        if self.node_rank >= self.node_count:
            raise ValueError(f"node_rank={self.node_rank} needs more nodes than the {self.node_count} of nnodes")
        if self.node_count > 1 and self.standalone:
            raise ValueError(f"standalone means one node, but nnodes={self.nnodes!r} gives {self.node_count}")
        if self.node_count > 1 and self.master_port is None and not self.scheduler() and not cluster.this_worker():
            raise ValueError("several nodes need master_addr and master_port, or rdzv_endpoint, to find each other")
        if self.max_restarts and self.scheduler():
            raise ValueError("the scheduler started these processes, so only it can restart them; drop max_restarts")

    def select_devices(self) -> list[Any]:
        """The run's devices, over all processes."""
        if self._indices is None and not isinstance(self.devices, str):
            found = [self.devices] if isinstance(self.devices, jax.Device) else list(self.devices)
        else:
            try:
                found = jax.devices(self._platform)
            except RuntimeError:
                raise ValueError(f"devices={self.devices!r}, but JAX has only {jax.devices()}") from None
        if _BACKENDS.get(self.dist_backend, found[0].platform) != found[0].platform:
            raise ValueError(
                f"dist_backend={self.dist_backend!r} can't connect {found[0].platform} devices; use 'auto'"
            )
        if self._indices is None or cluster.this_worker():  # A worker sees only the devices that it was given.
            return found
        if jax.process_count() > 1:
            raise ValueError(f"devices={self.devices!r} would leave some of the {jax.process_count()} processes idle")
        if max(self._indices) >= len(found):
            raise ValueError(f"devices={self.devices!r}, but JAX has only {found}")
        return [found[index] for index in self._indices]

    def scheduler(self) -> str | None:
        """Devices, a process count or an address of one's own mean that the scheduler only starts launchers."""
        by_hand = self._indices is not None or self.nproc_per_node or self.master_port or self.standalone
        return None if by_hand or cluster.this_worker() else schedulers.scheduler(self._platform)

    def process_count(self) -> int:
        if self.nproc_per_node is None and self._platform == "cpu" and self._indices:
            return len(self._indices) if len(self._indices) > len(jax.devices("cpu")) else 1
        return self.nproc_per_node or 1

    def device_ids(self, local_rank: int) -> list[int] | None:
        """A worker's GPUs. Other platforms ignore this."""
        count = self.process_count()
        if self._indices is None:
            return [local_rank] if count > 1 else None
        if len(self._indices) % count:
            raise ValueError(f"devices={self.devices!r} can't be shared equally by {count} processes")
        share = len(self._indices) // count
        return self._indices[local_rank * share : (local_rank + 1) * share]

    def _take_rendezvous(self) -> None:
        if self.rdzv_endpoint:
            host, _, port = self.rdzv_endpoint.rpartition(":")
            if not host or not port.isdecimal():
                raise ValueError(f"rdzv_endpoint must look like 'host:29500', not {self.rdzv_endpoint!r}")
            if self.master_port not in (None, int(port)) or self.master_addr not in ("127.0.0.1", host):
                raise ValueError("rdzv_endpoint contradicts master_addr and master_port; give one or the other")
            self.master_addr, self.master_port = host, int(port)
        if self.master_port is not None and not (str(self.master_port).isdecimal() and int(self.master_port) < 65536):
            raise ValueError(f"master_port must be a port number, not {self.master_port!r}")
        self.timeouts = {"timeout": 300, "heartbeat_timeout": 20}
        for setting in filter(None, self.rdzv_configs.split(",")):
            key, _, seconds = (part.strip() for part in setting.partition("="))
            if key not in self.timeouts or not seconds.isdecimal():
                raise ValueError(f"rdzv_configs takes timeout=SECONDS and heartbeat_timeout=SECONDS, not {setting!r}")
            self.timeouts[key] = int(seconds)

    def _count_nodes(self) -> int:
        match = re.fullmatch(r"([1-9]\d*)(?::([1-9]\d*))?", str(self.nnodes))
        if not match or (least := int(match[1])) > (most := int(match[2] or match[1])):
            raise ValueError(f"nnodes must be a number or a range such as '2:4', not {self.nnodes!r}")
        if self.nnodes == "1:1" or (least == most and not self.scheduler()):
            return least
        if (given := schedulers.scheduled_nodes(self._platform)) is None:
            return least
        if not least <= given <= most:
            raise ValueError(f"the scheduler gave this job {given} nodes, outside nnodes={self.nnodes!r}")
        return given


def _parse_devices(devices: Any) -> tuple[str | None, list[int] | None]:
    """The platform and the indices that `devices` names; None for any and for all."""
    if isinstance(devices, int):
        return None, list(range(whole_number("devices", devices)))
    listed = devices if isinstance(devices, list | tuple) else [devices]
    if listed and all(isinstance(device, jax.Device) for device in listed):
        return None, None
    if not isinstance(devices, str) or not (match := _DEVICES.fullmatch(devices.replace(" ", ""))):
        raise ValueError(
            f"devices must be 'auto', 'cpu', 'cuda:0,1', 'tpu:0-3', a count or JAX devices, not {devices!r}"
        )
    spans = [[int(end) for end in span.split("-")] for span in (match[2] or "").split(",") if span]
    indices = sorted({index for span in spans for index in range(min(span), max(span) + 1)})
    return None if match[1] == "auto" else match[1], indices or None
