"""How much memory the cache may take."""

import math
from typing import Any

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils

from easydel.infra.base_module import Runtime

_ON_A_CPU = 2 * 2**30  # Other programs need the memory too, and few cores can't run many long sequences at once.


def room_for_cache(runtime: Runtime, share: float, needed: int) -> int:
    """Bytes on each device, if weights and cache together take `share` of it. One sequence takes `needed`."""
    room = _room(runtime, share, needed)
    if runtime.mesh and runtime.mesh.is_multi_process:  # All must lay the cache out alike.
        return int(multihost_utils.process_allgather(np.int32(room >> 10)).min()) << 10
    return room


def _room(runtime: Runtime, share: float, needed: int) -> int:
    devices = runtime.mesh.local_devices if runtime.mesh else jax.local_devices()[:1]
    if runtime.on_cpu:
        return min(int(share * psutil.virtual_memory().available) // len(devices), max(_ON_A_CPU, needed))
    figures = [device.memory_stats() or {} for device in devices]
    if not all("bytes_limit" in one for one in figures):
        raise ValueError("This device doesn't say how much memory it has, so pass num_pages.")
    return min(int(share * one["bytes_limit"]) - one["bytes_in_use"] for one in figures)


def bytes_of(shapes: Any) -> int:
    """On one device."""
    return sum(
        math.prod(x.sharding.shard_shape(x.shape) if x.sharding else x.shape) * x.dtype.itemsize
        for x in jax.tree.leaves(shapes)
    )
