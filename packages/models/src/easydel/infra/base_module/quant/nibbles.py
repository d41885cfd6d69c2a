"""Codes of four bits, two to a byte."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt8


def nibbles(codes: UInt8[Array, "blocks bytes outputs"], high_first: bool = False) -> UInt8[Array, "blocks _ outputs"]:
    shifts = np.array([[4], [0]] if high_first else [[0], [4]], np.uint8)
    return (codes[:, :, None] >> shifts & 15).reshape(len(codes), -1, codes.shape[-1])


def look_up(levels: Sequence[float], codes: UInt8[Array, "*shape"]) -> Float[Array, "*shape"]:
    """`levels[codes]`. Each bit halves the candidates, which unlike a gather is vector arithmetic on every device."""
    # The first choice is a blend, since a scan would hoist `where`'s broadcast levels and keep them in memory.
    odd = (codes & 1).astype(jnp.float32)
    values = [odd * high + (1 - odd) * low for low, high in zip(levels[::2], levels[1::2], strict=True)]
    for bit in (2, 4, 8):
        is_set = codes & bit != 0
        values = [jnp.where(is_set, high, low) for low, high in zip(values[::2], values[1::2], strict=True)]
    return values[0]


def split(words: np.ndarray) -> np.ndarray:
    """On the host, the codes in the integers along the last axis, from the lowest bits up."""
    pairs = np.ascontiguousarray(words).view(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], -1).reshape(*words.shape[:-1], -1)
