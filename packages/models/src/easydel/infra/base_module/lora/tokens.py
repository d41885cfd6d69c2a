"""Training the rows of a few tokens in the embedding and the head, as PEFT's `trainable_token_indices` does."""

import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from ..embed import Embed
from ..hf.loading import place
from ..hf.table import Entry, NamedWeights, entries
from ..linear import einsum_float32
from ..params import Buffer

Table = Float[Array, "vocab embed"]

_TOKEN_TABLES = ("embed_tokens", "shared", "tokens")  # our names for them, as opposed to tables of positions
_TILE = 16  # Matrix units want a width that is a multiple of it.


class Tables(NamedTuple):
    """The weights that have a row for each token."""

    embedding: Entry | None
    head: Entry | None
    tied: bool  # whether the embedding serves as the head

    @property
    def held(self) -> list[Entry]:
        return [entry for entry in (self.embedding, self.head) if entry]


def token_tables(model: NamedWeights) -> Tables:
    owners = [m for path, m in nnx.iter_modules(model) if isinstance(m, Embed) and path[-1] in _TOKEN_TABLES]
    plain = [entry for entry in entries(model) if entry.variable is not None]
    embedding = next((entry for entry in plain if entry.owner in owners), None)
    head = next((entry for entry in plain if entry.linear and entry.variable.kind == "embedding"), None)
    return Tables(embedding, head, bool(embedding and not head and hasattr(model, "generate")))


def table_shape(entry: Entry) -> tuple[int, ...]:
    """[tokens, width]. A head's kernel lies the other way."""
    return entry.variable.shape[:: -1 if entry.linear else 1]


def rows_of(entry: Entry) -> "TokenRows | None":
    return getattr(entry.owner, "rows", None)


class TokenRows(nnx.Module):
    """Float32 `values` that stand in for the rows `ids` of a frozen table. With none given, they start as those."""

    def __init__(self, model: NamedWeights, entry: Entry, ids: Sequence[int], values: np.ndarray | None = None) -> None:
        self.runtime, (self.count, width) = model.runtime, table_shape(entry)
        table, indices = entry.variable.get_value(), np.array(ids, np.int32)
        abstract = not isinstance(table, jax.Array)
        sharding = self.runtime.weight_sharding((len(ids), width), (None, "embed"))
        if abstract:
            placed: Any = jax.ShapeDtypeStruct((len(ids), width), np.float32, sharding=sharding)
        elif values is None:
            take = jax.jit(lambda t: (t.T if entry.linear else t)[indices].astype(np.float32), out_shardings=sharding)
            placed = take(table)
        else:
            placed = place(values, sharding)
        metadata: dict[str, Any] = {"stacked": 0, "head": False, "in_adapter": True}
        self.values = nnx.Param(placed, axes=(None, "embed"), kind="embedding", **metadata)
        # An array, so that a checkpoint says whose rows it holds.
        placed = place(indices, self.runtime.weight_sharding(indices.shape, (None,)), abstract)
        self.ids = Buffer(placed, axes=(None,), kind="other", **metadata)

    def look_up(self, ids: Int[Array, "*shape"], found: Float[Array, "*shape embed"]) -> Float[Array, "*shape embed"]:
        """`found`, which the table has for `ids`, with our rows in their places."""
        slots = jnp.full(self.count, -1).at[self.ids[...]].set(jnp.arange(self.ids.shape[0]))
        slot = slots.at[ids].get(mode="fill", fill_value=-1, wrap_negative_indices=False)
        own = self.runtime.constrain(self.values[...])[slot]
        return jnp.where(slot[..., None] < 0, found, own.astype(found.dtype))

    def as_head(self, x: Float[Array, "*shape embed"], table: Table) -> tuple[Array, Array]:
        """Widens `x` by the change in each token's logit, and the table by a column that adds it to that logit.

        The table then needs no gradient, which would be as large as it is. Many such columns would cost more.
        """
        ids, extra = self.ids[...], -self.ids.shape[0] % _TILE
        if len(ids) > table.shape[1] // 2:
            return x, self.merged(table)
        changes = self.products(x, jnp.pad(self.values[...] - table[ids], ((0, extra), (0, 0))))
        columns = jnp.arange(self.count)[:, None] == jnp.pad(ids, (0, extra), constant_values=-1)
        return jnp.concatenate([x, changes], -1), jnp.concatenate([table, columns], -1, dtype=x.dtype)

    def products(self, x: Float[Array, "*shape embed"], rows: Float[Array, "rows embed"]) -> Array:
        return einsum_float32("...w,rw->...r", x, rows, self.runtime.precision).astype(x.dtype)

    def merged(self, table: Table) -> Table:
        return table.at[self.ids[...]].set(self.values[...].astype(table.dtype))


def can_train_tokens(model: NamedWeights) -> bool:
    """T5's table is three modules in transformers, and PEFT would not keep them alike."""
    return token_tables(model).embedding is not None and len(model.weight_table.tied) < 2


def checked_tokens(model: NamedWeights, tokens: Iterable[int]) -> list[int]:
    """The ids in order, each once."""
    ids = sorted(set(map(operator.index, tokens)))
    if not ids:
        return ids
    embedding = token_tables(model).embedding
    if not embedding or not can_train_tokens(model):
        raise ValueError(f"trainable_tokens is not supported for {type(model).__name__}; leave it out")
    count = table_shape(embedding)[0]
    if outside := [token for token in ids if not 0 <= token < count]:
        raise ValueError(f"trainable_tokens has the id {outside[0]}, but the model's ids are 0 to {count - 1}")
    return ids


def train_tokens(model: NamedWeights, ids: Sequence[int]) -> None:
    """A table that has factors, or is trained whole, learns through that: PEFT lets no module have both."""
    for entry in token_tables(model).held if ids else ():
        if not (entry.linear and entry.linear.adapter) and not getattr(entry.variable, "in_adapter", False):
            give_rows(model, entry, ids)


def give_rows(model: NamedWeights, entry: Entry, ids: Sequence[int], values: np.ndarray | None = None) -> None:
    cast(Any, entry.owner).rows = TokenRows(model, entry, ids, values)
