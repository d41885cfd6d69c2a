"""What a back end of the grouped product provides, and the tiles of rows that most of them work in."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.typing import DTypeLike
from jaxtyping import Float, Int

Rows = Float[Array, "rows k"]
Weights = Float[Array, "groups _ _"]
Products = Float[Array, "rows n"]
Sizes = Int[Array, "groups"]


@dataclass(frozen=True)
class Options:
    """The settings that are fixed when a call is traced."""

    dtype: DTypeLike  # of results, since operands may be float8
    precision: PrecisionLike
    interpret: bool
    float8: bool


class Kernel(Protocol):
    """Rows past the sum of `sizes` may hold anything, and count for nothing."""

    def by_row(self, x: Rows, weights: Weights, sizes: Sizes, options: Options, transposed: bool) -> Products:
        """`weights` are [groups, k, n], or [groups, n, k] if `transposed`. Spare rows give zeros."""

    def by_group(self, x: Rows, d_out: Products, sizes: Sizes, options: Options) -> Weights:
        """The sum of the outer products of each group's rows."""


def zero_spare_rows(x: Float[Array, "rows _"], sizes: Sizes) -> Array:
    """JAX's kernels leave them unwritten."""
    return jnp.where(jnp.arange(len(x))[:, None] < sizes.sum(), x, 0)


class Tiles(NamedTuple):
    """Runs of rows, each within one group. Those that the sizes don't need come last, and are empty."""

    group: Int[Array, "tiles"]
    start: Int[Array, "tiles"]
    stop: Int[Array, "tiles"]


def tile_rows(rows: int, groups: int, least: int, most: int) -> int:
    """A quarter of the mean group, as a power of two. A group's last tile is half empty, so that wastes an eighth."""
    return min(max(1 << max(-(-rows // (4 * groups)) - 1, 0).bit_length(), least), most)


def most_tiles(rows: int, groups: int, size: int) -> int:
    return min(rows, (rows + groups * (size - 1)) // size)


def expected_tiles(rows: int, groups: int, size: int) -> float:
    """With groups of any size, the last tile of each has (size - 1) / 2 spare rows on average."""
    return min(rows, (rows + groups * (size - 1) / 2) / size)


def cut(sizes: Sizes, size: int, count: int) -> Tiles:
    """The first `count` tiles of at most `size` rows."""
    per_group, index = -(-sizes // size), jnp.arange(count, dtype=jnp.int32)
    ends, tile_ends = jnp.cumsum(sizes), jnp.cumsum(per_group)
    group = (tile_ends[:-1] <= index[:, None]).sum(1, dtype=jnp.int32)
    start = jnp.minimum((ends - sizes)[group] + (index - (tile_ends - per_group)[group]) * size, ends[-1])
    return Tiles(group, start, jnp.minimum(start + size, ends[group]))
