"""What every attention back end is given, and the rule for which keys a query sees."""

from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import PrecisionLike
from jaxtyping import Bool, Float, Int

from .._arrays import UNLIMITED, Index, pad_to

SAVED = "attn_context"  # A `jax.checkpoint` policy that saves this name doesn't run the forward kernel twice.

Queries = Float[Array, "batch queries heads dim"]
Keys = Float[Array, "batch keys kv_heads dim"]
Values = Float[Array, "batch keys kv_heads value_dim"]
Result = Float[Array, "batch queries heads value_dim"]
PerQuery = Float[Array, "batch heads queries"]
Bias = Float[Array, "#batch #heads #queries #keys"]
QuerySegments = Int[Array, "batch queries"]
KeySegments = Int[Array, "batch keys"]


@dataclass(frozen=True)
class Options:
    """The settings that are fixed when a call is traced."""

    scale: float
    softcap: float | None
    precision: PrecisionLike
    backend: str
    interpret: bool
    band: tuple[int, int]
    """Query i sees at most the keys from i + band[0] to i + band[1], as far as is known while tracing."""

    def tiles(self, queries: int, keys: int, q_block: int, k_block: int) -> int:
        """How many blocks of scores one head visits in a row that is a single document."""
        starts = np.arange(0, queries, q_block)
        first, last = np.maximum(starts + self.band[0], 0), np.minimum(starts + q_block - 1 + self.band[1], keys - 1)
        return int(np.where(first <= last, last // k_block - first // k_block + 1, 0).sum())


class Operands(NamedTuple):
    """Everything that has a gradient. `sinks` is at least float32."""

    q: Queries
    k: Keys
    v: Values
    bias: Bias | None
    sinks: Float[Array, "heads"] | None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Mask:
    """Query i sits at key index `offset + i`. The two segment arrays are given together or not at all."""

    q_segments: QuerySegments | None
    kv_segments: KeySegments | None
    offset: Index | int
    window: Index | int
    causal: bool = field(metadata={"static": True})

    @property
    def is_static(self) -> bool:
        return isinstance(self.offset, int) and isinstance(self.window, int)

    def reach(self, queries: Int[Array, "*queries"]) -> tuple[Array, Array]:
        """The first and the last key index that position allows to each of these queries."""
        own = queries + self.offset
        return own - (self.window - 1), own if self.causal else own + (self.window - 1)

    def band(self, offset: int) -> tuple[int, int]:
        """`Options.band`. A traced window is taken to hide nothing, and a traced offset to be the one given."""
        own = self.offset if isinstance(self.offset, int) else offset
        side = (self.window if isinstance(self.window, int) else UNLIMITED) - 1
        return own - side, own if self.causal else own + side

    def visible(
        self,
        queries: Int[Array, "*queries"],
        keys: Int[Array, "keys"],
        q_segments: QuerySegments | None,
        kv_segments: KeySegments | None,
    ) -> Array:
        """[batch or 1, queries, keys], for the given indices and their segments."""
        first, last = self.reach(queries[None, :, None])
        allowed = (first <= keys) & (keys <= last)
        if q_segments is not None and kv_segments is not None:
            allowed &= (q_segments[:, :, None] == kv_segments[:, None]) & (kv_segments[:, None] != 0)
        return allowed

    def dense(self, q: Queries, k: Keys) -> Array:
        """`visible` for all queries and keys."""
        return self.visible(jnp.arange(q.shape[1]), jnp.arange(k.shape[1]), self.q_segments, self.kv_segments)

    def padded_segments(self, q: Queries, k: Keys, q_block: int, k_block: int) -> tuple[Array, Array]:
        """Both segment arrays, made up if absent, with padding up to whole blocks."""
        q_segments = jnp.ones(q.shape[:2], jnp.int32) if self.q_segments is None else self.q_segments
        kv_segments = jnp.ones(k.shape[:2], jnp.int32) if self.kv_segments is None else self.kv_segments
        return pad_to(q_segments, q_block, 1), pad_to(kv_segments, k_block, 1)

    def rules(self, q_segments: QuerySegments) -> Array:
        """[batch, 3, queries]: each query's first key, last key and segment. Padding's range is empty."""
        first, last = self.reach(jnp.arange(q_segments.shape[1], dtype=jnp.int32))
        return jnp.stack(jnp.broadcast_arrays(first, jnp.where(q_segments == 0, -1, last), q_segments), 1)

    def live_blocks(self, q_segments: QuerySegments, kv_segments: KeySegments, q_block: int, k_block: int) -> Array:
        """[batch, query blocks, key blocks]: False only where a whole block is masked."""

        def id_range(segments: Int[Array, "batch length"], block: int) -> tuple[Array, Array]:
            ids, limits = segments.reshape(len(segments), -1, block), jnp.iinfo(segments.dtype)
            return jnp.where(ids == 0, limits.max, ids).min(-1), jnp.where(ids == 0, limits.min, ids).max(-1)

        (q_low, q_high), (k_low, k_high) = id_range(q_segments, q_block), id_range(kv_segments, k_block)
        shared = (q_low[:, :, None] <= k_high[:, None]) & (k_low[:, None] <= q_high[:, :, None])
        queries, keys = (
            jnp.arange(0, q_segments.shape[1], q_block)[:, None],
            jnp.arange(0, kv_segments.shape[1], k_block),
        )
        return shared & (self.reach(queries)[0] < keys + k_block) & (keys <= self.reach(queries + q_block - 1)[1])


def live_span(live: Bool[Array, "*rows blocks"]) -> tuple[Array, Array]:
    """Start and stop of the shortest range that holds every True along the last axis; empty if there is none."""
    index = jnp.arange(live.shape[-1], dtype=jnp.int32)
    return jnp.where(live, index, len(index)).min(-1), jnp.where(live, index + 1, 0).max(-1)


def pad_bias(bias: Bias, q_block: int, k_block: int) -> Array:
    """Extend to whole blocks the axes that aren't broadcast."""
    return pad_to(pad_to(bias, q_block if bias.shape[2] > 1 else 1, 2), k_block if bias.shape[3] > 1 else 1, 3)


def broadcast_axes(bias: Bias) -> list[int]:
    return [axis for axis, size in enumerate(bias.shape) if size == 1]
