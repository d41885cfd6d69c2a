"""Attention: the interface, the choice of back end, and the split over a mesh."""

import importlib
import math
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.lax import PrecisionLike
from jax.sharding import PartitionSpec as P

from .. import _mesh
from .._arrays import check_softcap, wide
from .._platform import announce, current_backend, resolve_mechanism
from .problem import UNLIMITED, Mask, Operands, Options

# Beyond this, automatic choice keeps memory linear in length rather than hand a native kernel a whole mask.
_LARGEST_DENSE_MASK = 8192**2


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
    return _attend_on_shards(Operands(q, k, v, bias, sinks), mask, options, platform, name)


def _attend_on_shards(
    operands: Operands, mask: Mask, options: Options, platform: str | None, name: str | None
) -> Array:
    """Each device takes some rows, heads and queries, with all the keys of those rows and heads."""
    q, k, v, bias, _ = operands
    batch, sequence = _mesh.token_axes(q.shape[:2])
    heads = _mesh.split(q.shape[2], _mesh.TENSOR)
    # The fewest copies of each key head that let every device hold the ones that its queries use.
    copies = math.lcm(k.shape[2], _mesh.shards(heads)) // k.shape[2]
    if copies > 1:
        operands = operands._replace(k=jnp.repeat(k, copies, 2), v=jnp.repeat(v, copies, 2))

    def local(operands: Operands, q_segments: Array | None, kv_segments: Array | None) -> Array:
        offset = mask.offset + _mesh.shard_index(sequence) * operands.q.shape[1]
        own = Mask(q_segments, kv_segments, offset, mask.window, mask.causal)
        return _choose(platform, name, operands, own, options).attend(operands, own, options)

    q_spec, kv_spec = P(batch, sequence, heads), P(batch, None, heads)
    bias_axes = zip((batch, heads, sequence), () if bias is None else bias.shape, strict=False)
    bias_spec = P(*(axes if size > 1 else None for axes, size in bias_axes))
    specs: Any = (q_spec, kv_spec, kv_spec, bias_spec, P(heads))
    mapped = _mesh.on_shards(local, (Operands(*specs), P(batch, sequence), P(batch)), q_spec)
    return mapped(operands, mask.q_segments, mask.kv_segments)


def _choose(platform: str | None, name: str | None, operands: Operands, mask: Mask, options: Options) -> ModuleType:
    """The implementation that was asked for, or else the fastest of JAX's own that applies."""
    name = name or {"pallas": "splash", "triton": "triton"}.get(platform or "")
    queries, keys = operands.q.shape[1], operands.k.shape[1]
    if name in ("cudnn", "splash", "triton"):
        if obstacle := _load(name).obstacle(operands, mask, options):
            raise ValueError(f"{name} attention {obstacle}. Leave platform and attn_mechanism unset to choose another.")
    elif name is None:
        name = "blockwise"
        if queries <= 8 or max(queries, keys) <= 128:
            name = "vanilla"  # Decoding, and rows of one block, have nothing to skip and little to store.
        elif native := {"gpu": "cudnn", "tpu": None if platform else "splash"}.get(options.backend):
            module = _load(native)
            fits = queries * keys <= _LARGEST_DENSE_MASK or not module.needs_dense_mask(operands, mask)
            if fits and not module.obstacle(operands, mask, options):
                name = native
    announce("attention", name, options.backend)
    return _load(name)


def _load(name: str) -> ModuleType:
    """Back ends are imported on first use: Pallas is slow to import, and Triton is optional."""
    return importlib.import_module(".reference" if name == "vanilla" else f".{name}", __name__)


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

    window = UNLIMITED if window is None else scalar("window", window)
    if isinstance(window, int) and window < 1:
        raise ValueError(f"window counts the query's own token, so it must be at least 1 or None, not {window}.")
    window = min(window, UNLIMITED) if isinstance(window, int) else jnp.minimum(window, UNLIMITED)
    offset = k.shape[1] - q.shape[1] if offset is None else scalar("q_offset", offset)
    return Mask(q_segments, kv_segments, offset, window, bool(causal))
