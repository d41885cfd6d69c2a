"""Attention over a paged cache: the interface, the choice of back end, and the split over a mesh."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.sharding import PartitionSpec as P
from jaxtyping import Float, Int

from easydel.infra.etils.axes import DEFAULT_RULES, Rules

from .. import _choice, _mesh
from .._arrays import UNLIMITED, check_queries, check_softcap, check_window, pad_to
from .._device import current_device
from .._platform import resolve_platform
from . import back_ends
from .pages import Pages as Pages
from .pages import PerRow, Table, check_rows
from .problem import Operands, Options
from .trial import PagedTrial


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
        counts: How many of each row's queries are real. The others give zeros, as do those beyond the table's end.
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
    if window is not None:
        check_window(window)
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
        device=device,
        interpret=interpret,
    )
    # The cache stays where it is. Along the axes that don't divide its heads, the queries' heads are split further.
    kv_heads = _mesh.split(pages.keys.shape[1], rules, "kv_heads")
    further = _mesh.split(q.shape[2] // _mesh.shards(kv_heads), rules, "heads", taken=kv_heads)

    def local(q: Array, pages: Pages, table: Table, held: PerRow, counts: PerRow) -> tuple[Array, Array]:
        (rows, length, heads, _), group = q.shape, math.gcd(q.shape[2], options.group)
        q = pad_to(q, pages.keys.shape[3], 3).reshape(rows, length, heads // group, group, -1).swapaxes(1, 2)
        operands = Operands(q.reshape(*q.shape[:2], length * group, -1), pages, table, held, counts)
        if further:
            first = _mesh.shard_index(further) * heads
            operands = _heads_as_rows(operands, (first + jnp.arange(0, heads, group)) // options.group)
        own = replace(options, group=group)
        name = _choice.choose(PagedTrial.of(operands, own), back_ends.candidates(operands, own, platform))
        with _choice.scope("paged_attention", name):
            results = back_ends.attend(name, operands, own)
        out, lse = (x.reshape(rows, heads // group, length, -1).swapaxes(1, 2) for x in results)
        return out.reshape(rows, length, heads, -1), lse.reshape(rows, length, heads)

    table, held, counts = (jnp.asarray(x, jnp.int32) for x in (table, held, counts))
    counts = jnp.minimum(counts, jnp.minimum(table.shape[1] * pages.keys.shape[2] - held, q.shape[1]))
    spec = P(None, None, kv_heads + further)
    out, lse = _mesh.on_shards(local, (spec, P(None, kv_heads), P(), P(), P()), spec)(q, pages, table, held, counts)
    if sinks is not None:
        out *= jax.nn.sigmoid(lse - sinks)[..., None]
    return out.astype(q.dtype)


def _heads_as_rows(operands: Operands, kv_heads: Int[Array, "own"]) -> Operands:
    """The call on these heads of the cache alone. Slicing would copy them, so each head of a page becomes a page."""
    q, pages, table, held, counts = operands
    table = table[:, None] * pages.keys.shape[1] + kv_heads[:, None]
    q, pages = jax.tree.map(lambda x: x.reshape(-1, 1, *x.shape[2:]), (q, pages))
    return Operands(q, pages, table.reshape(len(q), -1), held.repeat(len(kv_heads)), counts.repeat(len(kv_heads)))


def _check_shapes(q: Array, pages: Pages, value_dim: int | None, sinks: Array | None) -> int:
    """Returns the width of the values."""
    kv_heads, key_dim, stored = pages.keys.shape[1], pages.contents.key_dim, pages.contents.value_dim
    if q.ndim != 4 or q.shape[3] != key_dim or q.shape[2] % kv_heads:
        raise ValueError(
            f"q must be [rows, length, a multiple of {kv_heads}, {key_dim}] for this cache, not {q.shape}."
        )
    check_queries(q, sinks)
    if stored is None:
        if value_dim is None or not 0 < value_dim <= key_dim:
            raise ValueError(f"A latent cache needs a value_dim from 1 to its keys' {key_dim}, not {value_dim}.")
        return value_dim
    if value_dim not in (None, stored):
        raise ValueError(f"value_dim is {value_dim}, but the cache's values have {stored} channels.")
    return stored
