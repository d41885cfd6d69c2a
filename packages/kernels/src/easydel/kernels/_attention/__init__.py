"""Attention: the interface, the choice of back end, and the split over a mesh."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.sharding import PartitionSpec as P
from jaxtyping import Float, Int

from easydel.infra.etils.axes import DEFAULT_RULES, Rules

from .. import _choice, _mesh
from .._arrays import UNLIMITED, Index, check_queries, check_softcap, check_window, pad_to, wide
from .._device import current_device
from .._platform import resolve_mechanism
from . import back_ends, ring
from .problem import Keys, KeySegments, Mask, Operands, Options, Queries, QuerySegments, Result, Values
from .trial import AttentionTrial


def attention(
    q: Float[Array, "batch queries heads dim"],
    k: Float[Array, "batch keys kv_heads dim"],
    v: Float[Array, "batch keys kv_heads value_dim"],
    *,
    causal: bool = True,
    segment_ids: Int[Array, "batch queries"] | None = None,
    kv_segment_ids: Int[Array, "batch keys"] | None = None,
    window: Int[Array, ""] | int | None = None,
    softcap: float | None = None,
    bias: Float[Array, "*#batch_heads_queries_keys"] | None = None,
    sinks: Float[Array, "heads"] | None = None,
    scale: float | None = None,
    q_offset: Int[Array, ""] | int | None = None,
    platform: str | None = None,
    mechanism: str | None = "auto",
    precision: PrecisionLike = None,
    interpret: bool = False,
    rules: Rules = DEFAULT_RULES,
) -> Float[Array, "batch queries heads value_dim"]:
    """softmax(softcap(q k^T * scale) + bias) v, over the keys that each query may see; zeros where it sees none.

    The result has the type of `q`.

    Args:
        k: Consecutive query heads share a key head.
        causal: Hide the keys after a query.
        segment_ids: A query sees only its own segment; 0 is padding.
        kv_segment_ids: `segment_ids` by default. Given alone, it only hides padding.
        window: Hide keys at this distance or more, so 1 leaves the query's own token. May be traced.
        softcap: Squash scores to `softcap * tanh(score / softcap)`.
        bias: Added to the scores. Leading axes may be left out.
        sinks: The score of an extra key that has no value.
        scale: `dim ** -0.5` by default.
        q_offset: The key index of query 0; by default the last query meets the last key. May be traced.
        platform: "jax", "pallas", "triton", or None to choose.
        mechanism: A value of `attn_mechanism`.
        precision: Of the matrix products, as in `jax.lax.dot`.
        interpret: Run Pallas kernels in their interpreter, on any device.
        rules: The mesh axes that each logical axis lies along, as a model's `runtime.rules` has them.
    """
    _check_shapes(q, k, v, bias, sinks)
    check_softcap(softcap)
    device = current_device()
    platform, name = resolve_mechanism(platform, mechanism, device.backend, interpret)
    mask = _build_mask(q, k, causal, segment_ids, kv_segment_ids, window, q_offset)
    scale, precision = q.shape[-1] ** -0.5 if scale is None else float(scale), device.precision(q.dtype, precision)
    options = Options(scale, softcap, precision, device.backend, interpret, mask.band(k.shape[1] - q.shape[1]))
    k, v = k.astype(q.dtype), v.astype(q.dtype)
    bias = None if bias is None else jnp.expand_dims(bias, range(4 - bias.ndim))
    sinks = None if sinks is None else sinks.astype(wide(q))
    if 0 in q.shape or 0 in k.shape:
        return jnp.zeros((*q.shape[:3], v.shape[-1]), q.dtype)

    batch, sequence = _mesh.token_axes(q.shape[:2], rules)
    ring_axes = _mesh.split(0, rules, "sequence", taken=batch)
    heads = _mesh.split(q.shape[2], rules, "heads", taken=batch + ring_axes)
    # The fewest copies of each key head that let every device hold the ones that its queries use.
    if (copies := math.lcm(k.shape[2], _mesh.shards(heads)) // k.shape[2]) > 1:
        k, v = jnp.repeat(k, copies, 2), jnp.repeat(v, copies, 2)
    operands = Operands(q, k, v, bias, sinks)
    if ring_axes:
        if mechanism == "ring" and bias is not None:
            raise ValueError("ring attention takes no bias. Set attn_mechanism to auto, which gathers the keys.")
        if mechanism == "ring" or (bias is None and name in (None, *back_ends.FLASH) and not back_ends.is_short(q, k)):
            return _around_the_ring(operands, mask, options, platform, name, (batch, ring_axes[:1], heads))
    return _with_all_keys(operands, mask, options, platform, name, (batch, sequence, heads))


def _choose(
    operands: Operands, mask: Mask, options: Options, platform: str | None, name: str | None, in_ring: bool = False
) -> str:
    candidates, reserves = back_ends.candidates(operands, mask, options, platform, name, in_ring)
    return _choice.choose(AttentionTrial.of(operands, mask, options), candidates, reserves)


def _with_all_keys(
    operands: Operands,
    mask: Mask,
    options: Options,
    platform: str | None,
    name: str | None,
    axes: tuple[_mesh.Axes, ...],
) -> Result:
    """Each device takes some rows, heads and queries, with all the keys of those rows and heads."""
    bias, (batch, sequence, heads) = operands.bias, axes
    shared = mask.q_segments is mask.kv_segments and not sequence

    def local(operands: Operands, q_segments: QuerySegments | None, kv_segments: KeySegments | None) -> Array:
        offset = mask.offset + _mesh.shard_index(sequence) * operands.q.shape[1]
        own = Mask(q_segments, q_segments if shared else kv_segments, offset, mask.window, mask.causal)
        chosen = _choose(operands, own, options, platform, name)
        with _choice.scope("attention", chosen):
            return back_ends.attend(chosen, operands, own, options)

    q_spec, kv_spec = P(batch, sequence, heads), P(batch, None, heads)
    bias_axes = zip((batch, heads, sequence), () if bias is None else bias.shape, strict=False)
    bias_spec = P(*(axes if size > 1 else None for axes, size in bias_axes))
    specs: Any = (q_spec, kv_spec, kv_spec, bias_spec, P(heads))
    mapped = _mesh.on_shards(local, (Operands(*specs), P(batch, sequence), P(batch)), q_spec)
    return mapped(operands, mask.q_segments, mask.kv_segments)


def _around_the_ring(
    operands: Operands,
    mask: Mask,
    options: Options,
    platform: str | None,
    name: str | None,
    axes: tuple[_mesh.Axes, ...],
) -> Result:
    """Each device takes some rows, heads and queries, and meets the keys one device's share at a time."""
    (q, k, v, _, sinks), (batch, sequence, heads) = operands, axes
    size = _mesh.shards(sequence)
    first, last = options.band
    options = dataclasses.replace(
        options, band=(first // size, last // size) if mask.causal else (-UNLIMITED, UNLIMITED)
    )

    def local(operands: Operands, q_segments: QuerySegments, kv_segments: KeySegments) -> Array:
        own = Mask(q_segments, kv_segments, jnp.int32(mask.offset), mask.window, mask.causal)
        chosen = _choose(operands, own, options, platform, name, in_ring=True)
        with _choice.scope("attention", chosen), _choice.scope("attention", "ring"):
            return ring.attend(back_ends.load(chosen), sequence[0], operands, own, options)

    spec, ids = P(batch, sequence, heads), P(batch, sequence)
    specs: Any = (spec, spec, spec, None, P(heads))
    mapped = _mesh.on_shards(local, (Operands(*specs), ids, ids), spec)
    whole = size**2  # Each device deals an equal part of its share to every other.
    padded = Operands(pad_to(q, whole, 1), pad_to(k, whole, 1), pad_to(v, whole, 1), None, sinks)
    return mapped(padded, *mask.padded_segments(q, k, whole, whole))[:, : q.shape[1]]


def _check_shapes(
    q: Queries, k: Keys, v: Values, bias: Float[Array, "..."] | None, sinks: Float[Array, "heads"] | None
) -> None:
    shapes = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(f"attention takes [batch, length, heads, dim] arrays, but {shapes}.")
    if k.shape[:3] != v.shape[:3] or q.shape[::3] != k.shape[::3]:
        raise ValueError(f"q and k must agree in batch and dim, and k and v in batch, length and heads, but {shapes}.")
    if not k.shape[2] or q.shape[2] % k.shape[2]:
        raise ValueError(f"The {q.shape[2]} query heads must be a multiple of the {k.shape[2]} key heads.")
    check_queries(q, sinks)
    scores = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
    if bias is not None:
        if bias.ndim > 4 or any(a not in (1, b) for a, b in zip(bias.shape[::-1], scores[::-1], strict=False)):
            raise ValueError(
                f"bias is {bias.shape}, which doesn't broadcast to [batch, heads, queries, keys] {scores}."
            )
        if not jnp.issubdtype(bias.dtype, jnp.floating):
            raise ValueError(f"bias is added to the scores, so it can't be {bias.dtype}. Mask with segment_ids.")


def _build_mask(
    q: Queries,
    k: Keys,
    causal: bool,
    q_segments: QuerySegments | None,
    kv_segments: KeySegments | None,
    window: Index | int | None,
    offset: Index | int | None,
) -> Mask:
    for name, ids, x in ("segment_ids", q_segments, q), ("kv_segment_ids", kv_segments, k):
        if ids is not None and ids.shape != x.shape[:2]:
            raise ValueError(f"{name} must be [batch, length] {x.shape[:2]}, but is {ids.shape}.")
    q_segments, kv_segments = jax.tree.map(lambda ids: jnp.asarray(ids, jnp.int32), (q_segments, kv_segments))
    if q_segments is not None and kv_segments is None:
        if q.shape[1] != k.shape[1]:
            raise ValueError(f"With {q.shape[1]} queries and {k.shape[1]} keys, segment_ids needs kv_segment_ids.")
        kv_segments = q_segments
    elif q_segments is None and kv_segments is not None:
        q_segments, kv_segments = jnp.ones(q.shape[:2], jnp.int32), (kv_segments != 0).astype(jnp.int32)

    def scalar(name: str, value: Index | int) -> Array | int:
        if jnp.ndim(value):
            raise ValueError(f"{name} must be a scalar, but is {jnp.shape(value)}.")
        return value.astype(jnp.int32) if isinstance(value, jax.core.Tracer) else int(value)

    window = UNLIMITED if window is None else scalar("window", window)
    if isinstance(window, int):
        check_window(window)
    window = min(window, UNLIMITED) if isinstance(window, int) else jnp.minimum(window, UNLIMITED)
    offset = k.shape[1] - q.shape[1] if offset is None else scalar("q_offset", offset)
    return Mask(q_segments, kv_segments, offset, window, bool(causal))
