"""One layer's cache of keys and values, and writing to it."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Float, Int, Shaped

from easydel.infra.etils.axes import DEFAULT_RULES, Rules

from .. import _mesh
from .._arrays import pad_to
from .._device import current_device

Table = Int[Array, "rows max_pages"]
PerRow = Int[Array, "rows"]
Pool = Shaped[Array, "pages kv_heads page_size channels"]

_LANES = 128


@jax.tree_util.register_static
@dataclass(frozen=True)
class Contents:
    """What a cache holds. Its arrays may have more channels than this, and may hold the bits as integers."""

    key_dim: int
    value_dim: int | None
    dtype: jnp.dtype


class Pages(NamedTuple):
    """A pool of pages. Place `i` of a row is slot `i % page_size` of page `table[row, i // page_size]`."""

    keys: Pool
    values: Pool | None
    """None in a latent cache, whose values are the first channels of its keys."""
    contents: Contents

    @classmethod
    def empty(
        cls, count: int, page_size: int, heads: int, key_dim: int, value_dim: int | None, dtype: DTypeLike
    ) -> Self:
        """`count` pages of zeros, laid out for the current device. Without `value_dim`, the cache is latent."""
        dtype, backend = jnp.dtype(dtype), current_device().backend
        if not jnp.issubdtype(dtype, jnp.floating):
            raise ValueError(f"A cache must be floating-point, not {dtype}.")
        if page_size < 1 or page_size & (page_size - 1):
            raise ValueError(f"page_size must be a power of two, not {page_size}.")
        if not 0 < count * heads * page_size <= 2**30:
            raise ValueError(f"A cache has 1 to 2**30 slots, not {count} pages x {heads} heads x {page_size} tokens.")
        # To update a few narrow floats, XLA on a CPU would widen the whole array.
        stored = f"uint{8 * dtype.itemsize}" if backend == "cpu" and dtype.itemsize < 4 else dtype
        # A TPU would keep a ragged last axis transposed, and copy the array for each kernel.
        whole = _LANES if backend == "tpu" else 1

        def pool(dim: int) -> Array:
            return jnp.zeros((count, heads, page_size, dim + -dim % whole), stored)

        return cls(pool(key_dim), None if value_dim is None else pool(value_dim), Contents(key_dim, value_dim, dtype))

    def write(
        self,
        keys: Float[Array, "rows length kv_heads key_dim"],
        values: Float[Array, "rows length kv_heads value_dim"] | None,
        table: Table,
        held: PerRow,
        counts: PerRow,
        *,
        rules: Rules = DEFAULT_RULES,
    ) -> "Pages":
        """The cache with the first `counts` tokens of each row at the places from `held` on. In place, if donated.

        Tokens beyond the table's end are dropped too. A value too large for the cache's type becomes its largest.
        """
        heads, dims = self.keys.shape[1], (self.contents.key_dim, self.contents.value_dim)
        given = [None if x is None else x.shape for x in (keys, values)]
        if given != (expected := [dim and (*keys.shape[:2], heads, dim) for dim in dims]):
            raise ValueError(f"This cache takes keys and values of shapes {expected}, not {given}.")
        check_rows(len(keys), table, held, counts)
        if not keys.size or not table.size:
            return self
        axes = _mesh.split(heads, rules, "kv_heads")
        mapped = _mesh.on_shards(_write, (P(None, axes), P(None, None, axes), P(), P(), P()), P(None, axes))
        return mapped(self, Pages(keys, values, self.contents), table, held, counts)

    def decode(self, part: Shaped[Array, "..."], dtype: DTypeLike) -> Array:
        """A part of `keys` or `values`, as numbers of that type."""
        return part.view(self.contents.dtype).astype(dtype)


def check_rows(rows: int, table: Table, held: PerRow, counts: PerRow) -> None:
    if table.ndim != 2 or not table.shape[:1] == held.shape == counts.shape == (rows,):
        raise ValueError(
            f"With {rows} rows, table must be [{rows}, max_pages], and held and counts [{rows}], "
            f"but they are {table.shape}, {held.shape} and {counts.shape}."
        )
    if not all(jnp.issubdtype(x.dtype, jnp.integer) for x in (table, held, counts)):
        raise ValueError(f"table, held and counts must be integers, not {table.dtype}, {held.dtype}, {counts.dtype}.")


@jax.jit
def _write(pages: Pages, new: Pages, table: Table, held: PerRow, counts: PerRow) -> Pages:
    (count, heads, size, _), dtype = pages.keys.shape, pages.contents.dtype
    tokens = jnp.arange(new.keys.shape[1])
    places = held[:, None] + tokens
    page = jnp.take_along_axis(table.astype(jnp.int32), places // size, 1, fill_value=count)
    page = jnp.where(tokens < counts[:, None], page, count)  # There is no such page, so these are dropped.
    slots = ((page[..., None] * heads + jnp.arange(heads)) * size + places[..., None] % size).ravel()
    # JAX 0.10.0 on a CPU would make a lone update a slice, and copy the pool for it. The second is dropped.
    if len(slots) == 1:
        slots = jnp.append(slots, count * heads * size)

    def scatter(pool: Pool, x: Float[Array, "rows length kv_heads _"]) -> Array:
        if (largest := float(jnp.finfo(dtype).max)) < float(jnp.finfo(x.dtype).max):
            x = x.clip(-largest, largest)
        x = pad_to(pad_to(x.reshape(-1, x.shape[3]), len(slots), 0), pool.shape[3], 1).astype(dtype).view(pool.dtype)
        # XLA would transpose an array whose scattered axes were not its first.
        return pool.reshape(-1, pool.shape[3]).at[slots].set(x, mode="drop").reshape(pool.shape)

    return jax.tree.map(scatter, pages, new)
