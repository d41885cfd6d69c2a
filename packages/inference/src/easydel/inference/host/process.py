"""The settings that make this process faster."""

import ctypes
import functools
import os
import platform
from importlib.util import find_spec

import jax

from .cache import cache_folder
from .compile_cache import keep_compilations

# No atomic sums, and no product chosen by its timing.
DETERMINISTIC_FLAGS = ("xla_gpu_deterministic_ops", "xla_gpu_exclude_nondeterministic_ops")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8  # from glibc's malloc.h
_MADV_HUGEPAGE = 14  # from Linux's mman-common.h


def tune_process(deterministic: bool = False) -> None:
    """Call it before JAX starts its devices. What the user has chosen stays."""
    if deterministic:  # A step is given these as options. This is for the other programs, such as sampling.
        flags = os.environ.get("XLA_FLAGS", "").split()
        ours = [f"--{flag}=true" for flag in DETERMINISTIC_FLAGS if not any(flag in given for given in flags)]
        os.environ["XLA_FLAGS"] = " ".join([*flags, *ours])
    keep_compilations(cache_folder() / "compilations")
    tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if not tuned and _has_only_cpus() and platform.libc_ver()[0] == "glibc":
        _reuse_freed_memory()


def _has_only_cpus() -> bool:
    """Asking JAX would start its threads."""
    return jax.config.values["jax_platforms"] == "cpu" or not (find_spec("jax_plugins") or find_spec("libtpu"))


@functools.cache
def _reuse_freed_memory() -> None:
    """XLA allocates a step's working memory afresh each time, and glibc would have the kernel map and zero it anew.

    Only the main arena can keep a block that large. The limit bounds what a fragmented heap can waste.
    """
    limit = min(2**31 - 1, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 8)
    libc = ctypes.CDLL(None)
    for option, value in ((_M_ARENA_MAX, 1), (_M_MMAP_THRESHOLD, limit), (_M_TRIM_THRESHOLD, 2**31 - 1)):
        libc.mallopt(option, value)
    # The heap's next addresses get huge pages, so that loading takes few faults. They cost no memory until used.
    libc.valloc.restype, size = ctypes.c_void_p, ctypes.c_size_t(limit * 15 // 16)
    if block := ctypes.c_void_p(libc.valloc(size)):
        libc.madvise(block, size, _MADV_HUGEPAGE)
        libc.free(block)
