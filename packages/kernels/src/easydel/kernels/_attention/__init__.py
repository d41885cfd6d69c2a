"""Attention: the interface, the choice of back end, and the split over a mesh."""

import importlib
from dataclasses import replace
from types import ModuleType

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.sharding import PartitionSpec as P

from .. import _mesh
from .._arrays import check_softcap, wide
from .._platform import announce, current_backend, resolve_mechanism
from . import reference
from .problem import Mask, Options


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = True,
    segment_ids: Array | None = None,
    kv_segment_ids: Array | None = None,
    window: Array | int | None = None,
    softcap: float | None = None,
    bias: Array | None = None,
    sinks: Array | None = None,
    scale: float | None = None,
    q_offset: Array | int | None = None,
    platform: str | None = None,
    mechanism: str | None = "auto",
    precision: PrecisionLike = None,
    interpret: bool = False,
) -> Array:
    """softmax(softcap(q k^T * scale) + bias) v, over the keys that each query may see; zeros where it sees none.

    Args:
        q: [batch, queries, heads, dim].
        k: [batch, keys, kv_heads, dim]. Consecutive query heads share a key head.
        v: [batch, keys, kv_heads, value_dim].
        causal: Hide the keys after a query.
        segment_ids: [batch, queries]. A query sees only its own segment; 0 is padding.
        kv_segment_ids: [batch, keys]; `segment_ids` by default. Given alone, it only hides padding.
        window: Hide keys at this distance or more, so 1 leaves the query's own token. May be traced.
        softcap: Squash scores to `softcap * tanh(score / softcap)`.
        bias: Added to the scores; broadcasts to [batch, heads, queries, keys].
        sinks: [heads]. The score of an extra key that has no value.
        scale: `dim ** -0.5` by default.
        q_offset: The key index of query 0; by default the last query meets the last key. May be traced.
        platform: "jax", "pallas", "triton", or None to choose.
        mechanism: A value of `attn_mechanism`.
        precision: Of the matrix products, as in `jax.lax.dot`.
        interpret: Run Pallas kernels in their interpreter, on any device.

    Returns:
        [batch, queries, heads, value_dim], in the type of `q`.
    """
    _check_shapes(q, k, v, bias, sinks)
    check_softcap(softcap)
    backend = current_backend()
    platform, name = resolve_mechanism(platform, mechanism, backend, interpret)
    mask = _build_mask(q, k, causal, segment_ids, kv_segment_ids, window, q_offset)
    options = Options(q.shape[-1] ** -0.5 if scale is None else float(scale), softcap, precision, backend, interpret)
    k, v = k.astype(q.dtype), v.astype(q.dtype)
    bias = None if bias is None else jnp.expand_dims(bias, range(4 - bias.ndim))
    sinks = None if sinks is None else sinks.astype(wide(q))
    if 0 in q.shape or 0 in k.shape:
        return jnp.zeros((*q.shape[:3], v.shape[-1]), q.dtype)
    return _attend_on_shards(q, k, v, bias, sinks, mask, options, platform, name)


def _attend_on_shards(
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    sinks: Array | None,
    mask: Mask,
    options: Options,
    platform: str | None,
    name: str | None,
) -> Array:
    """Each device takes some rows, heads and queries, with all the keys of those rows and heads."""
    batch, sequence = _mesh.token_axes(q.shape[:2])
    heads = _mesh.split(q.shape[2], _mesh.TENSOR)
    if k.shape[2] % _mesh.shards(heads):
        # The fewest copies of each key head that let every device hold the ones that its queries use.
        copies = next(n for n in range(2, q.shape[2] + 1) if n * k.shape[2] % _mesh.shards(heads) == 0)
        k, v = jnp.repeat(k, copies, 2), jnp.repeat(v, copies, 2)

    def local(q: Array, k: Array, v: Array, bias: Array | None, sinks: Array | None, *segments: Array | None) -> Array:
        offset = mask.offset + _mesh.shard_index(sequence) * q.shape[1]
        own = replace(mask, q_segments=segments[0], kv_segments=segments[1], offset=offset)
        return _choose(platform, name, q, k, v, bias, sinks, own, options).attend(q, k, v, bias, sinks, own, options)

    q_spec, kv_spec = P(batch, sequence, heads), P(batch, None, heads)
    bias_shape = () if bias is None else bias.shape
    bias_spec = P(
        *(axes if size > 1 else None for axes, size in zip((batch, heads, sequence), bias_shape, strict=False))
    )
    specs = q_spec, kv_spec, kv_spec, bias_spec, P(heads), P(batch, sequence), P(batch)
    return _mesh.on_shards(local, specs, q_spec)(q, k, v, bias, sinks, mask.q_segments, mask.kv_segments)


def _choose(
    platform: str | None,
    name: str | None,
    q: Array,
    k: Array,
    v: Array,
    bias: Array | None,
    sinks: Array | None,
    mask: Mask,
    options: Options,
) -> ModuleType:
    if name is None:
        # Decoding, and rows of one block, have nothing to skip and little to store.
        name = "vanilla" if q.shape[1] <= 8 or max(q.shape[1], k.shape[1]) <= 128 else "blockwise"
    announce("attention", name, options.backend)
    return reference if name == "vanilla" else importlib.import_module(f"{__name__}.{name}")


def _check_shapes(q: Array, k: Array, v: Array, bias: Array | None, sinks: Array | None) -> None:
    shapes = f"q is {q.shape}, k is {k.shape} and v is {v.shape}"
    if not q.ndim == k.ndim == v.ndim == 4:
        raise ValueError(f"attention takes [batch, length, heads, dim] arrays, but {shapes}.")
    if k.shape[:3] != v.shape[:3] or q.shape[::3] != k.shape[::3]:
        raise ValueError(f"q and k must agree in batch and dim, and k and v in batch, length and heads, but {shapes}.")
    if not k.shape[2] or q.shape[2] % k.shape[2]:
        raise ValueError(f"The {q.shape[2]} query heads must be a multiple of the {k.shape[2]} key heads.")
    if not jnp.issubdtype(q.dtype, jnp.floating):
        raise ValueError(f"q must be floating-point, not {q.dtype}.")
    scores = q.shape[0], q.shape[2], q.shape[1], k.shape[1]
    if bias is not None:
        if bias.ndim > 4 or any(a not in (1, b) for a, b in zip(bias.shape[::-1], scores[::-1], strict=False)):
            raise ValueError(
                f"bias is {bias.shape}, which doesn't broadcast to [batch, heads, queries, keys] {scores}."
            )
        if not jnp.issubdtype(bias.dtype, jnp.floating):
            raise ValueError(f"bias is added to the scores, so it can't be {bias.dtype}. Mask with segment_ids.")
    if sinks is not None and sinks.shape != (q.shape[2],):
        raise ValueError(f"sinks must hold one value for each of the {q.shape[2]} heads, but is {sinks.shape}.")


def _build_mask(
    q: Array,
    k: Array,
    causal: bool,
    q_segments: Array | None,
    kv_segments: Array | None,
    window: Array | int | None,
    offset: Array | int | None,
) -> Mask:
    for name, ids, x in ("segment_ids", q_segments, q), ("kv_segment_ids", kv_segments, k):
        if ids is not None and ids.shape != x.shape[:2]:
            raise ValueError(f"{name} must be [batch, length] {x.shape[:2]}, but is {ids.shape}.")
    if q_segments is not None and kv_segments is None:
        if q.shape[1] != k.shape[1]:
            raise ValueError(f"With {q.shape[1]} queries and {k.shape[1]} keys, segment_ids needs kv_segment_ids.")
        kv_segments = q_segments
    elif q_segments is None and kv_segments is not None:
        q_segments, kv_segments = jnp.ones(q.shape[:2], jnp.int32), kv_segments != 0
    q_segments, kv_segments = jax.tree.map(lambda ids: jnp.asarray(ids, jnp.int32), (q_segments, kv_segments))

    def scalar(name: str, value: Array | int) -> Array | int:
        if jnp.ndim(value):
            raise ValueError(f"{name} must be a scalar, but is {jnp.shape(value)}.")
        return value.astype(jnp.int32) if isinstance(value, jax.core.Tracer) else int(value)

    window = None if window is None else scalar("window", window)
    if isinstance(window, int) and window < 1:
        raise ValueError(f"window counts the query's own token, so it must be at least 1 or None, not {window}.")
    offset = k.shape[1] - q.shape[1] if offset is None else scalar("q_offset", offset)
    return Mask(q_segments, kv_segments, offset, window, bool(causal))
