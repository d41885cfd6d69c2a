"""Timing calls on a device, and showing the times."""

import statistics
import time
from collections.abc import Callable
from typing import Any


def seconds(call: Callable[[], Any], wait: Callable[[Any], Any], repeats: int) -> float:
    """Per call: the median of three runs of `repeats` calls, with one wait after each run."""
    wait(call())
    runs = []
    for _ in range(3):
        started = time.perf_counter()
        for _ in range(repeats):
            result = call()
        wait(result)
        runs.append((time.perf_counter() - started) / repeats)
    return statistics.median(runs)


def random(*shape: int) -> Any:
    import jax

    return jax.random.normal(jax.random.key(shape[-1]), shape, "bfloat16")


def show(title: str, timings: dict[str, float | str]) -> None:
    """A table of times, and of speed relative to the first row."""
    print(f"\n{title}")
    peer = next(iter(timings.values()))
    for name, timing in timings.items():
        if isinstance(timing, str):
            print(f"  {name:<28}not run: {timing}", flush=True)
        else:
            ratio = "" if isinstance(peer, str) else f"{peer / timing:8.2f}x"
            print(f"  {name:<28}{timing * 1e3:9.3f} ms{ratio}", flush=True)
