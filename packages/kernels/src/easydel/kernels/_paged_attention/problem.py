"""What every back end of paged attention is given, and the rule for which places a query sees."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jaxtyping import Float, Int

from .._device import Device
from .pages import Pages, PerRow, Table

FLOOR = -3e38  # Where a running maximum starts. Being finite, it keeps a query that sees nothing from NaN.

Indices = Int[Array, "..."]


@dataclass(frozen=True)
class Options:
    """The settings that are fixed when a call is traced."""

    group: int
    value_dim: int
    window: int
    scale: float
    softcap: float | None
    precision: PrecisionLike
    device: Device
    interpret: bool


class Operands(NamedTuple):
    """The queries that share a key head lie along one axis: query `i` belongs to token `i // group` of its row."""

    q: Float[Array, "rows kv_heads queries channels"]
    pages: Pages
    table: Table
    held: PerRow
    counts: PerRow


class Result(NamedTuple):
    """Both are at least float32. A query that sees nothing has zeros, and `FLOOR`."""

    out: Float[Array, "rows kv_heads queries value_dim"]
    lse: Float[Array, "rows kv_heads queries"]

    @classmethod
    def of(cls, peak: Array, total: Array, weighted: Array) -> "Result":
        """From the largest score, and the sums of weights and of weighted values that are relative to it."""
        total = jnp.where(total == 0, 1, total)
        return cls(weighted / total[..., None], peak + jnp.log(total))


def visible(tokens: Indices, places: Indices, held: Indices, counts: Indices, window: int) -> Array:
    """Whether these tokens of a row see these places. The arguments broadcast."""
    return (tokens < counts) & (places <= held + tokens) & (held + tokens - window < places)


def span(held: Indices, counts: Indices, window: int) -> tuple[Array, Array]:
    """Start and stop of the places that any of `counts` tokens sees. All others may hold anything."""
    return jnp.where(counts > 0, jnp.maximum(held - window + 1, 0), 0), jnp.where(counts > 0, held + counts, 0)


def query_spans(operands: Operands, options: Options, block: int) -> tuple[Array, Array]:
    """[rows, blocks]: the `span` of each block of queries."""
    starts = jnp.arange(0, operands.q.shape[2], block, dtype=jnp.int32)
    first, stop = starts // options.group, (starts + block - 1) // options.group + 1
    return span(operands.held[:, None] + first, jnp.minimum(operands.counts[:, None], stop) - first, options.window)
