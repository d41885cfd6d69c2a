"""What a mixer keeps of the tokens that it has read."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from easydel import kernels
from easydel.infra.base_module.runtime import Runtime

Offset = Int[Array, "*batch"]  # for each sequence, or one for all


class KeyValues(NamedTuple):
    """One layer's cache, in the order in which a product reads it without a copy."""

    keys: Float[Array, "*batch_and_heads capacity key_dim"]
    values: Float[Array, "*batch_and_heads capacity value_dim"]

    def with_room(self, length: int, runtime: Runtime) -> "KeyValues":
        """A cache of `length` positions that starts with these.

        It has no batch or head axis of size 1. XLA would drop that from the products, and copy the cache to do so.
        """

        def padded(x: Float[Array, "batch heads length dim"]) -> jax.Array:
            x = jnp.pad(x.astype(runtime.kv_dtype or runtime.dtype), ((0, 0), (0, 0), (0, length - x.shape[2]), (0, 0)))
            return runtime.constrain(x, "batch", "kv_heads").squeeze([axis for axis in (0, 1) if x.shape[axis] == 1])

        return KeyValues(*map(padded, self))

    def write(self, new: "KeyValues", offset: Offset) -> "KeyValues":
        def written(old: Float[Array, "... capacity dim"], x: Float[Array, "batch heads length dim"]) -> jax.Array:
            rows = x.astype(old.dtype).reshape(*old.shape[:-2], *x.shape[-2:])
            if jnp.ndim(offset) == 0:
                return jax.lax.dynamic_update_slice_in_dim(old, rows, offset, axis=old.ndim - 2)
            # Every axis before the last is indexed: otherwise XLA transposes the whole cache to scatter into it.
            places = jnp.broadcast_to(offset[:, None, None] + jnp.arange(x.shape[2]), x.shape[:3])
            put = jnp.vectorize(
                lambda old, at, rows: old.at[at].set(rows, mode="drop"), signature="(c,d),(n),(n,d)->(c,d)"
            )
            return put(old, places.reshape(rows.shape[:-1]), rows)

        return KeyValues(*map(written, self, new))


class InPages(NamedTuple):
    """One layer's cache in a pool that many sequences share. Rows may be consecutive pieces of one sequence."""

    pages: kernels.Pages
    table: Int[Array, "batch pages"]  # each row's pages, in order


def with_room(state: Any, length: int, runtime: Runtime) -> Any:
    """Gives all the keys in a tree of states room for `length` positions."""

    def grows(part: Any) -> bool:
        return isinstance(part, KeyValues)

    return jax.tree.map(lambda part: part.with_room(length, runtime) if grows(part) else part, state, is_leaf=grows)


@dataclass(frozen=True)
class PagedState:
    """A key and a value for each token, which can therefore be kept in pages."""

    heads: int
    key_dim: int
    value_dim: int
    latent: bool = False  # a value is then the start of its key

    def empty(self, batch: int, capacity: int, runtime: Runtime) -> KeyValues | None:
        none = KeyValues(*(jnp.zeros((batch, self.heads, 0, dim)) for dim in (self.key_dim, self.value_dim)))
        return none.with_room(capacity, runtime) if capacity else None

    def pages(self, count: int, page_size: int, runtime: Runtime) -> kernels.Pages:
        dims = self.key_dim, None if self.latent else self.value_dim
        return kernels.Pages.empty(count, page_size, self.heads, *dims, runtime.kv_dtype or runtime.dtype)


@dataclass(frozen=True)
class FixedState:
    """One array for each sequence, however long that grows."""

    shape: tuple[int, ...]
    dtype: DTypeLike | None = None  # None is that of the computation
    axes: tuple[str | None, ...] = ()  # the logical axes of its leading dimensions

    def empty(self, batch: int, capacity: int, runtime: Runtime) -> Float[Array, "batch ..."]:
        return runtime.constrain(jnp.zeros((batch, *self.shape), self.dtype or runtime.dtype), "batch", *self.axes)
