"""Devices that this machine can compile for and need not have: `easydel plan --target`."""

import importlib.metadata
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

MOST_DEVICES = 16_384
_LARGEST_DESCRIPTION = 1 << 20
_GPUS_PER_HOST = 8


class _Gpu(NamedTuple):
    name: str
    generation: int
    cores: int
    clock_ghz: float
    memory: int
    bandwidth: int
    cache: int


# The SXM boards. All but the H200's figures are those that XLA lists; it is an H100 with NVIDIA's 141 GB at 4.8 TB/s.
_GPUS = {
    "a100": _Gpu("NVIDIA A100-SXM4-80GB", 8, 108, 1.41, 85_100_068_864, 2_039_040_000_000, 41_943_040),
    "h100": _Gpu("NVIDIA H100 80GB HBM3", 9, 132, 1.98, 84_942_979_072, 3_352_320_000_000, 52_428_800),
    "h200": _Gpu("NVIDIA H200", 9, 132, 1.98, 150_000_000_000, 4_800_000_000_000, 52_428_800),
    "b200": _Gpu("NVIDIA B200", 10, 148, 1.965, 191_502_876_672, 7_672_320_000_000, 132_644_864),
}


@dataclass(frozen=True)
class Target:
    name: str
    devices: tuple[Any, ...]

    @property
    def backend(self) -> str:
        return self.devices[0].platform

    @property
    def compiler_options(self) -> dict[str, Any]:
        # CUB's sort asks the card how much scratch memory it needs.
        return {"xla_gpu_enable_cub_radix_sort": False} if self.backend == "gpu" else {}


def find_target(name: str, slices: int = 1) -> Target:
    """For `h100:8`, `FILE:8` or `v6e:4x4`. A number of GPUs is the total, and a TPU topology is one of `slices`."""
    chip, shape = re.fullmatch(r"(?s)(.*?)(?::(\d+(?:x\d+)*))?", name).groups("")  # type: ignore[union-attr]
    sizes = [int(size) for size in shape.split("x")] if shape else [1]
    is_tpu = re.fullmatch(r"(v\d|tpu\d)\w*", chip.lower()) and len(sizes) > 1
    if not is_tpu and (len(sizes) > 1 or not (chip.lower() in _GPUS or Path(chip).expanduser().is_file())):
        raise ValueError(
            f"--target takes {', '.join(_GPUS)} or XLA's description file of a GPU, with a count as in h100:8, "
            f"or a TPU topology such as v6e:4x4. It was given {name!r}."
        )
    if not 1 <= math.prod(sizes) * (slices if is_tpu else 1) <= MOST_DEVICES:
        raise ValueError(f"--target {name} must have from 1 to {MOST_DEVICES:,} devices.")
    try:
        return Target(name, tuple(_tpus(name.lower(), sizes, slices) if is_tpu else _gpus(chip, sizes[0])))
    except RuntimeError as error:
        raise ValueError(
            f"--target {name}: the compiler doesn't know it. {str(error).strip().splitlines()[0]}"
        ) from None


def _installed(distribution: str) -> bool:
    return any(importlib.metadata.distributions(name=distribution))


def _tpus(name: str, sizes: list[int], slices: int) -> list[Any]:
    from jax.experimental import topologies

    if not _installed("libtpu"):
        raise ImportError(f"--target {name} needs the TPU compiler: install easydel-trainers[tpu].")
    # libtpu would otherwise ask a cloud's metadata address about this host, and lock out other processes.
    os.environ.update(TPU_SKIP_MDS_QUERY="1", ALLOW_MULTIPLE_LIBTPU_LOAD="1")
    os.environ.setdefault("TPU_WORKER_HOSTNAMES", "localhost")
    os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5litepod-4")
    options: dict[str, Any] = {"num_slices": slices} if slices > 1 else {}
    if math.prod(sizes) < 4:  # less than a whole host
        options["chips_per_host_bounds"] = (*sizes, 1)[:3]
    return topologies.get_topology_desc(name, "tpu", **options).devices


def _gpus(chip: str, count: int) -> list[Any]:
    from jax.experimental import topologies

    cuda = next((version for version in ("13.0", "12.8") if _installed(f"jax-cuda{version[:2]}-plugin")), None)
    if cuda is None:
        raise ImportError(f"--target {chip} needs XLA's GPU compiler: install easydel-trainers[cuda] or [cuda13].")
    if chip.lower() in _GPUS:
        description = _text(_describe(_GPUS[chip.lower()], f"{cuda}.0"))
    elif (path := Path(chip).expanduser()).stat().st_size > _LARGEST_DESCRIPTION:
        raise ValueError(f"--target: {path} is larger than 1 MiB, so it is not XLA's description of a GPU.")
    else:
        description = path.read_text("utf-8-sig", "replace")
    per_host = max(size for size in range(1, _GPUS_PER_HOST + 1) if count % size == 0)
    layout = f"1x{count // per_host}x{per_host}"
    return topologies.get_topology_desc("target", "cuda", target_config=description, topology=layout).devices


def _describe(gpu: _Gpu, cuda: str) -> dict[str, Any]:
    """The fields of XLA's GpuTargetConfigProto."""
    ampere = gpu.generation == 8
    shared = (164 if ampere else 228) * 1024
    limits = {"block": (2**31 - 1, 65535, 65535), "thread": (1024, 1024, 64)}
    device = {
        "name": f'"{gpu.name}"',
        "cuda_compute_capability": {
            "major": gpu.generation,
            "feature_extension": "NONE" if ampere else "ACCELERATED_FEATURES",
        },
        "core_count": gpu.cores,
        "fpus_per_core": 64 if ampere else 128,
        "clock_rate_ghz": gpu.clock_ghz,
        "device_memory_size": gpu.memory,
        "memory_bandwidth": gpu.bandwidth,
        "l2_cache_size": gpu.cache,
        "shared_memory_per_core": shared,
        "shared_memory_per_block_optin": shared - 1024,
        "shared_memory_per_block": 48 * 1024,
        "threads_per_warp": 32,
        "threads_per_block_limit": 1024,
        "threads_per_core_limit": 2048,
        **{f"registers_per_{unit}_limit": 65536 for unit in ("block", "core")},
        **{f"{unit}_dim_limit_{axis}": sizes[i] for unit, sizes in limits.items() for i, axis in enumerate("xyz")},
        **{f"{part}_version": f'"{cuda}"' for part in ("driver", "runtime", "compile_time_toolkit")},
        "dnn_version": '"9.17.0"',
    }
    whole = {
        "platform_name": '"CUDA"',
        "device_description_str": device["name"],
        "dnn_version_info": {"major": 9, "minor": 17},
    }
    return whole | {"gpu_device_info": device}


def _text(message: Mapping[str, Any]) -> str:
    return " ".join(f"{key} {{ {_text(x)} }}" if isinstance(x, dict) else f"{key}: {x}" for key, x in message.items())
