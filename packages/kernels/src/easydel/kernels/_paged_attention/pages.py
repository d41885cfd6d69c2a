"""One layer's cache of keys and values, and writing to it."""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike
from jaxtyping import Float, Int

from easydel.infra.etils.axes import DEFAULT_RULES, Rules

from .. import _mesh

Table = Int[Array, "rows max_pages"]
PerRow = Int[Array, "rows"]


class Pages(NamedTuple):
    """A pool of pages. Place `i` of a row is slot `i % page_size` of page `table[row, i // page_size]`."""

    keys: Float[Array, "pages kv_heads page_size key_dim"]
    values: Float[Array, "pages kv_heads page_size value_dim"] | None
    """None in a latent cache, whose values are the first channels of its keys."""

    @classmethod
    def empty(
        cls, count: int, page_size: int, heads: int, key_dim: int, value_dim: int | None, dtype: DTypeLike
    ) -> Self:
        """`count` pages of zeros. Without `value_dim`, the cache is latent."""
        if page_size < 1 or page_size & (page_size - 1):
            raise ValueError(f"page_size must be a power of two, not {page_size}.")
        if not 0 < count * heads * page_size < 2**31:
            raise ValueError(
                f"A cache has from 1 to 2**31 - 1 slots, not {count} pages x {heads} heads x {page_size} tokens."
            )
        shape = count, heads, page_size
        values = None if value_dim is None else jnp.zeros((*shape, value_dim), dtype)
        return cls(jnp.zeros((*shape, key_dim), dtype), values)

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
        """The cache with the first `counts` tokens of each row at the places from `held` on. In place, if donated."""
        new = Pages(keys, values)
        given = [None if x is None else x.shape for x in new]
        if given != (expected := [None if x is None else (*keys.shape[:2], *x.shape[1::2]) for x in self]):
            raise ValueError(f"This cache takes keys and values of shapes {expected}, not {given}.")
        check_rows(len(keys), table, held, counts)
        heads = _mesh.split(self.keys.shape[1], rules, "kv_heads")
        specs = P(None, heads), P(None, None, heads), P(), P(), P()
        return _mesh.on_shards(_write, specs, P(None, heads))(self, new, table, held, counts)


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
    (count, heads, size, _), tokens = pages.keys.shape, jnp.arange(new.keys.shape[1])
    places = held[:, None] + tokens
    page = jnp.where(tokens < counts[:, None], jnp.take_along_axis(table, places // size, 1, mode="clip"), count)
    slots = ((page[..., None] * heads + jnp.arange(heads)) * size + places[..., None] % size).ravel()

    def scatter(pool: Array, x: Array) -> Array:
        # XLA transposes an array whose scattered axes are not its first.
        flat = pool.reshape(-1, pool.shape[3])
        return flat.at[slots].set(x.reshape(len(slots), -1).astype(pool.dtype), mode="drop").reshape(pool.shape)

    return jax.tree.map(scatter, pages, new)
