"""Attention over a paged cache: the interface, the choice of back end, and the split over a mesh."""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.sharding import PartitionSpec as P
from jaxtyping import Float, Int

from easydel.infra.etils.axes import DEFAULT_RULES, Rules

from .. import _choice, _mesh
from .._arrays import check_softcap, wide
from .._device import current_device
from .._platform import resolve_platform
from . import blockwise
from .pages import Pages as Pages
from .pages import check_rows
from .problem import UNLIMITED, Operands, Options


def paged_attention(
    q: Float[Array, "rows length heads key_dim"],
    pages: Pages,
    table: Int[Array, "rows max_pages"],
    held: Int[Array, "rows"],
    counts: Int[Array, "rows"],
    *,
    value_dim: int | None = None,
    window: int | None = None,
    sinks: Float[Array, "heads"] | None = None,
    softcap: float | None = None,
    scale: float | None = None,
    platform: str | None = None,
    precision: PrecisionLike = None,
    interpret: bool = False,
    rules: Rules = DEFAULT_RULES,
) -> Float[Array, "rows length heads value_dim"]:
    """Causal attention of each row's new tokens, whose own keys are already in `pages`. It has no gradient.

    The result has the type of `q`. Places that no query of a row sees may hold anything, NaN included.

    Args:
        q: Consecutive heads share a key head.
        table: Each row's pages, in order. Rows may share pages.
        held: The place of each row's first query.
        counts: How many of each row's queries are real. The others give zeros.
        value_dim: For a latent cache, how many of the keys' first channels are the values.
        window: Hide keys at this distance or more, so 1 leaves the query's own token.
        sinks: The score of an extra key that has no value.
        softcap: Squash scores to `softcap * tanh(score / softcap)`.
        scale: `key_dim ** -0.5` by default.
        platform: "jax", "pallas", "triton", or None to choose.
        precision: Of the matrix products, as in `jax.lax.dot`.
        interpret: Run Pallas kernels in their interpreter, on any device.
        rules: The mesh axes that each logical axis lies along, as a model's `runtime.rules` has them.
    """
    value_dim = _check_shapes(q, pages, value_dim, sinks)
    check_rows(len(q), table, held, counts)
    check_softcap(softcap)
    if window is not None and window < 1:
        raise ValueError(f"window counts the query's own token, so it must be at least 1 or None, not {window}.")
    device = current_device()
    platform = resolve_platform(platform, device.backend, interpret)
    if not q.size or not table.size:
        return jnp.zeros((*q.shape[:3], value_dim), q.dtype)
    options = Options(
        group=q.shape[2] // pages.keys.shape[1],
        value_dim=value_dim,
        window=min(window or UNLIMITED, UNLIMITED),
        scale=q.shape[3] ** -0.5 if scale is None else float(scale),
        softcap=softcap,
        precision=device.precision(q.dtype, precision),
        interpret=interpret,
    )
    # The cache stays where it is. Along the axes that don't divide its heads, the queries' heads are split further.
    kv_heads = _mesh.split(pages.keys.shape[1], rules, "kv_heads")
    further = _mesh.split(q.shape[2] // _mesh.shards(kv_heads), rules, "heads", taken=kv_heads)

    def local(q: Array, pages: Pages, sinks: Array | None, *rows: Array) -> Array:
        (_, length, heads, _), group = q.shape, math.gcd(q.shape[2], options.group)
        q = q.reshape(len(q), length, -1, group, q.shape[3]).swapaxes(1, 2)
        q = q.reshape(*q.shape[:2], length * group, -1)
        sinks = None if sinks is None else jnp.tile(sinks.astype(wide(q)).reshape(1, -1, group), length)
        table, held, counts = (x.astype(jnp.int32) for x in rows)
        operands = Operands(q, pages, table, held, counts, sinks)
        if further:
            first = _mesh.shard_index(further) * heads
            operands = _heads_as_rows(operands, (first + jnp.arange(0, heads, group)) // options.group)
        out = _attend(operands, replace(options, group=group), platform)
        return out.reshape(len(q), -1, length, group, value_dim).swapaxes(1, 2).reshape(len(q), length, heads, -1)

    spec = P(None, None, kv_heads + further)
    specs: Any = (spec, P(None, kv_heads), P(kv_heads + further), P(), P(), P())
    return _mesh.on_shards(local, specs, spec)(q, pages, sinks, table, held, counts)


def _attend(operands: Operands, options: Options, platform: str | None) -> Array:
    with _choice.scope("paged_attention", "blockwise"):
        return jax.jit(blockwise.attend, static_argnums=1)(operands, options)


def _heads_as_rows(operands: Operands, kv_heads: Int[Array, "own"]) -> Operands:
    """The call on these heads of the cache alone. Slicing would copy them, so each head of a page becomes a page."""
    q, pages, table, held, counts, sinks = operands
    rows, own = q.shape[:2]
    table = table[:, None] * pages.keys.shape[1] + kv_heads[:, None]
    sinks = None if sinks is None else jnp.tile(sinks, (rows, 1, 1))
    q, pages, sinks = jax.tree.map(lambda x: x.reshape(-1, 1, *x.shape[2:]), (q, pages, sinks))
    return Operands(q, pages, table.reshape(rows * own, -1), held.repeat(own), counts.repeat(own), sinks)


def _check_shapes(q: Array, pages: Pages, value_dim: int | None, sinks: Array | None) -> int:
    """Returns the width of the values."""
    _, kv_heads, _, key_dim = pages.keys.shape
    if q.ndim != 4 or q.shape[3] != key_dim or q.shape[2] % kv_heads:
        raise ValueError(
            f"q must be [rows, length, a multiple of {kv_heads}, {key_dim}] for this cache, not {q.shape}."
        )
    if not jnp.issubdtype(q.dtype, jnp.floating):
        raise ValueError(f"q must be floating-point, not {q.dtype}.")
    if sinks is not None and sinks.shape != (q.shape[2],):
        raise ValueError(f"sinks must hold one value for each of the {q.shape[2]} heads, but is {sinks.shape}.")
    if pages.values is None:
        if value_dim is None or not 0 < value_dim <= key_dim:
            raise ValueError(f"A latent cache needs a value_dim from 1 to its keys' {key_dim}, not {value_dim}.")
        return value_dim
    if value_dim not in (None, pages.values.shape[3]):
        raise ValueError(f"value_dim is {value_dim}, but the cache's values have {pages.values.shape[3]} channels.")
    return pages.values.shape[3]
