"""What every back end of paged attention is given, and the rule for which places a query sees."""

from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jaxtyping import Float

from .pages import Pages, PerRow, Table

UNLIMITED = 2**30  # A window beyond any length, to which a place can still be added in 32 bits.
FLOOR = -3e38  # Where a running maximum starts. Being finite, it keeps a query that sees nothing from NaN.

Result = Float[Array, "rows kv_heads queries value_dim"]


@dataclass(frozen=True)
class Options:
    """The settings that are fixed when a call is traced."""

    group: int
    value_dim: int
    window: int
    scale: float
    softcap: float | None
    precision: PrecisionLike
    interpret: bool


class Operands(NamedTuple):
    """The queries that share a key head lie along one axis: query `i` belongs to token `i // group` of its row."""

    q: Float[Array, "rows kv_heads queries key_dim"]
    pages: Pages
    table: Table
    held: PerRow
    counts: PerRow
    sinks: Float[Array, "#rows kv_heads queries"] | None


def span(held: Array, counts: Array, window: int) -> tuple[Array, Array]:
    """Start and stop of the places that any of `counts` tokens sees. All others may hold anything."""
    return jnp.where(counts > 0, jnp.maximum(held - window + 1, 0), 0), jnp.where(counts > 0, held + counts, 0)


def visible(tokens: Array, places: Array, held: Array, counts: Array, window: int) -> Array:
    """Whether these tokens of a row see these places. The arguments broadcast."""
    return (tokens < counts) & (places <= held + tokens) & (held + tokens - window < places)
