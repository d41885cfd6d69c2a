"""Array helpers that the back ends share."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.lax import Precision, PrecisionLike
from jax.typing import DTypeLike
from jaxtyping import Float, Int, Shaped

from ._device import current_device

Index = Int[Array, ""]

UNLIMITED = 2**30  # A window beyond any length, to which an index can still be added in 32 bits.

_LOW_PRECISIONS = (None, "default", "fastest", "bfloat16", Precision.DEFAULT)
_TF32_PRECISIONS = ("high", "tensorfloat32", "bfloat16_3x", Precision.HIGH)


def product(subscripts: str, a: Float[Array, "..."], b: Float[Array, "..."], precision: PrecisionLike = None) -> Array:
    """A matrix product that accumulates, and returns, at least float32."""
    if current_device().backend == "cpu":  # XLA has this product of 16-bit operands there for some layouts only.
        a, b = a.astype(wide(a)), b.astype(wide(b))
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=wide(a))


def wide(x: Shaped[Array, "..."]) -> jnp.dtype:
    """The type in which sums over `x` are kept."""
    return jnp.promote_types(x.dtype, jnp.float32) if x.dtype.itemsize > 1 else jnp.dtype(jnp.float32)


def needs_full_precision(dtype: DTypeLike, precision: PrecisionLike) -> bool:
    """Whether products of `dtype` were asked to be more exact than a TPU's default for float32, or a GPU's TF32."""
    return jnp.dtype(dtype).itemsize > 2 and precision not in _LOW_PRECISIONS


def needs_every_bit(dtype: DTypeLike, precision: PrecisionLike) -> bool:
    """Whether even TF32, which is what "high" means on a GPU, is too coarse."""
    return needs_full_precision(dtype, precision) and precision not in _TF32_PRECISIONS


def pallas_precision(dtype: DTypeLike, precision: PrecisionLike) -> str | None:
    """For a product inside a TPU kernel. Narrow operands must not inherit `jax.default_matmul_precision`."""
    return "highest" if needs_full_precision(dtype, precision) else None if dtype == jnp.float32 else "default"


def cap(logits: Float[Array, "*shape"], softcap: float | None) -> Array:
    return logits if softcap is None else softcap * jnp.tanh(logits / softcap)


def cap_gradient(gradient: Float[Array, "*shape"], capped: Float[Array, "*shape"], softcap: float | None) -> Array:
    """Carry a gradient back through `cap`, given its output."""
    return gradient if softcap is None else gradient * (1 - jnp.square(capped / softcap))


def check_softcap(softcap: float | None) -> None:
    if softcap is not None and not softcap > 0:
        raise ValueError(f"softcap must be positive or None, not {softcap}.")


def check_window(window: int) -> None:
    if window < 1:
        raise ValueError(f"window counts the query's own token, so it must be at least 1 or None, not {window}.")


def check_queries(q: Float[Array, "_ _ heads _"], sinks: Float[Array, "heads"] | None) -> None:
    if not jnp.issubdtype(q.dtype, jnp.floating):
        raise ValueError(f"q must be floating-point, not {q.dtype}.")
    if sinks is not None and sinks.shape != (q.shape[2],):
        raise ValueError(f"sinks must hold one value for each of the {q.shape[2]} heads, but is {sinks.shape}.")


def known_values(x: Shaped[Array, "..."]) -> np.ndarray | None:
    """The values of `x`, if they can be checked now: it is not traced, and no other process holds a part of it."""
    return None if isinstance(x, jax.core.Tracer) or not getattr(x, "is_fully_addressable", True) else np.asarray(x)


def pad_to(x: Shaped[Array, "..."], multiple: int, axis: int = 0, value: float = 0) -> Array:
    """Extend an axis to the next multiple."""
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple, 0)
    return jax.lax.pad(x, jnp.asarray(value, x.dtype), widths) if widths[axis][1] else x


def even_block(length: int, limit: int, multiple: int = 1) -> int:
    """The block size that covers `length` in the fewest blocks of at most `limit`, with the least padding."""
    blocks = -(-length // limit)
    return -(-length // (blocks * multiple)) * multiple


def dividing_block(length: int, limit: int, multiple: int) -> int:
    """The largest multiple of `multiple` up to `limit` that divides `length`; `length` itself if there is none."""
    return next((size for size in range(limit, 0, -multiple) if length % size == 0), length)


def add_at(total: Float[Array, "..."], part: Float[Array, "..."], start: tuple[Array | int, ...]) -> Array:
    """Add `part` to the block of `total` at `start`; XLA does this in place."""
    start = (*start, *[0] * (total.ndim - len(start)))
    return jax.lax.dynamic_update_slice(total, jax.lax.dynamic_slice(total, start, part.shape) + part, start)
