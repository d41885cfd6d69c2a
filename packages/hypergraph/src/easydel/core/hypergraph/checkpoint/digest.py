"""An array's digest is the sum of its shards', however it is split, so each process needs only its own.

It adds up the elements' bits modulo 2**64, each times one odd pseudo-random number for its index along each axis. So
a change to one element always shows.
"""

import hashlib
from collections.abc import Iterable

import jax
import numpy as np

Shard = tuple[tuple[slice, ...], np.ndarray]  # Its place in the array, and its values.


def own_shards(array: jax.Array) -> list[Shard]:
    """In host memory. Over all processes, each element is in exactly one."""
    if array.is_fully_addressable and jax.process_index() > 0:
        return []
    return [(shard.index, np.asarray(shard.data)) for shard in array.addressable_shards if shard.replica_id == 0]


def digest(shards: Iterable[Shard]) -> int:
    total = 0
    for place, values in shards:
        words = values[..., None].view(f"<u{min(values.itemsize, 4)}")
        starts = [*(part.start or 0 for part in place), 0]
        axes = sorted(range(words.ndim), key=words.shape.__getitem__)
        words = words.transpose(axes)
        for axis in reversed(axes):  # The longest first, which leaves the least to keep.
            stream = hashlib.shake_128(bytes([axis])).digest(8 * (starts[axis] + words.shape[-1]))
            words = np.einsum("...i,i", words, np.frombuffer(stream, "<u8")[starts[axis] :] | 1)
        total += int(words)
    return total % 2**64
