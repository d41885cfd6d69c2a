"""Host work that a run's processes share. All must make the same calls, in the same order."""

import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

Item = TypeVar("Item")


def meet(point: str) -> None:
    """Waits until every process is here."""
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices(point)


def gathered(value: Any) -> list[Any]:
    """Each process's JSON value."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    padded = np.frombuffer(text.ljust(1 << longest.bit_length()), np.uint8)  # Each size compiles.
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def by_shard(value: Any, shard: tuple[int, int]) -> list[Any]:
    """The value of each share of the data. Processes that hold the same rows count once."""
    return [value] if shard[1] == 1 else [part for _, part in sorted(dict(gathered([shard[0], value])).items())]


def divided(work: Callable[[Sequence[Item]], list[Any]], items: Sequence[Item], what: str) -> list[Any]:
    """A JSON result for each of the `items` that all processes hold. Each process works on a part of them."""
    index, count = jax.process_index(), jax.process_count()
    part = items[index * len(items) // count : (index + 1) * len(items) // count]
    with failing_together(what):
        results = work(part) if part else []
    return [result for results in gathered(results) for result in results]


@contextlib.contextmanager
def failing_together(what: str) -> Iterator[None]:
    """If one process fails in here all do, since a checkpoint of the finished steps takes them all."""
    failed = True
    try:
        yield
        failed = False
    finally:
        if jax.process_count() > 1 and multihost_utils.process_allgather(np.int32(failed)).any() and not failed:
            raise ValueError(f"{what} has failed in another process.")
