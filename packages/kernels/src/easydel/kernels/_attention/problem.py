"""What every attention back end is given, and the rule for which keys a query sees."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike

from .._arrays import pad_to


def _static() -> Any:
    return field(metadata={"static": True})


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mask:
    """Query i sits at key index `offset + i`. The two segment arrays are given together or not at all."""

    q_segments: Array | None
    kv_segments: Array | None
    offset: Array | int
    window: Array | int | None
    causal: bool = _static()

    def in_reach(self, least: Array, greatest: Array) -> Array:
        """Whether position allows any pair whose query index minus key index lies in [least, greatest]."""
        least, greatest = least + self.offset, greatest + self.offset
        allowed = greatest >= 0 if self.causal else jnp.ones(least.shape, bool)
        if self.window is not None:
            allowed &= (least < self.window) & (greatest > -self.window)
        return allowed

    def visible(self, queries: Array, keys: Array, q_segments: Array | None, kv_segments: Array | None) -> Array:
        """[batch or 1, queries, keys], for the given indices and their segments."""
        distance = (queries[:, None] - keys)[None]
        allowed = self.in_reach(distance, distance)
        if q_segments is not None and kv_segments is not None:
            allowed &= (q_segments[:, :, None] == kv_segments[:, None]) & (kv_segments[:, None] != 0)
        return allowed

    def padded_segments(self, q: Array, k: Array, q_block: int, k_block: int) -> tuple[Array, Array]:
        """Both segment arrays, made up if absent, with padding up to whole blocks."""
        q_segments = jnp.ones(q.shape[:2], jnp.int32) if self.q_segments is None else self.q_segments
        kv_segments = jnp.ones(k.shape[:2], jnp.int32) if self.kv_segments is None else self.kv_segments
        return pad_to(q_segments, q_block, 1), pad_to(kv_segments, k_block, 1)

    def live_blocks(self, q_segments: Array, kv_segments: Array, q_block: int, k_block: int) -> Array:
        """[batch, query blocks, key blocks]: False only where a whole block is masked."""

        def id_range(segments: Array, block: int) -> tuple[Array, Array]:
            ids, limits = segments.reshape(len(segments), -1, block), jnp.iinfo(segments.dtype)
            return jnp.where(ids == 0, limits.max, ids).min(-1), jnp.where(ids == 0, limits.min, ids).max(-1)

        (q_low, q_high), (k_low, k_high) = id_range(q_segments, q_block), id_range(kv_segments, k_block)
        shared = (q_low[:, :, None] <= k_high[:, None]) & (k_low[:, None] <= q_high[:, :, None])
        corner = jnp.arange(q_low.shape[1])[:, None] * q_block - jnp.arange(k_low.shape[1]) * k_block
        return shared & self.in_reach(corner - (k_block - 1), corner + (q_block - 1))


def live_span(live: Array) -> tuple[Array, Array]:
    """Start and stop of the shortest range that holds every True along the last axis; empty if there is none."""
    index = jnp.arange(live.shape[-1], dtype=jnp.int32)
    return jnp.where(live, index, len(index)).min(-1), jnp.where(live, index + 1, 0).max(-1)


@dataclass(frozen=True)
class Options:
    """The settings that are fixed when a call is traced."""

    scale: float
    softcap: float | None
    precision: PrecisionLike
    backend: str
    interpret: bool
