"""Each operation and its gradients in NumPy's float64. All return (value, gradients by argument name)."""

import ml_dtypes
import numpy as np


def _cap(logits, softcap):
    """The capped logits and their slope."""
    if softcap is None:
        return logits, 1
    return softcap * np.tanh(logits / softcap), np.cosh(logits / softcap) ** -2


def attention(
    d_out, q, k, v, bias=None, sinks=None, *, causal=True, segment_ids=None, kv_segment_ids=None, window=None,
    softcap=None, scale=None, q_offset=None,
):  # fmt: skip
    (batch, queries, heads, dim), (_, keys, kv_heads, _) = q.shape, k.shape
    scale = scale or dim**-0.5
    distance = np.arange(queries)[:, None] + (keys - queries if q_offset is None else q_offset) - np.arange(keys)
    allowed = np.ones((batch, 1, queries, keys), bool) & (distance >= 0 if causal else True)
    if window is not None:
        allowed &= abs(distance) < window
    kv_segment_ids = segment_ids if kv_segment_ids is None else kv_segment_ids
    if kv_segment_ids is not None:
        allowed &= kv_segment_ids[:, None, None] != 0
    if segment_ids is not None:
        allowed &= segment_ids[:, None, :, None] == kv_segment_ids[:, None, None]

    q, d_out = q.swapaxes(1, 2), d_out.swapaxes(1, 2)
    k, v = (np.repeat(x, heads // kv_heads, 2).swapaxes(1, 2) for x in (k, v))
    scores, slope = _cap(q @ k.swapaxes(2, 3) * scale, softcap)
    weights = np.exp(scores + (0 if bias is None else bias)) * allowed
    sunk = 0 if sinks is None else np.exp(sinks)[:, None, None]
    total = np.maximum(weights.sum(-1, keepdims=True) + sunk, 1e-300)
    weights /= total

    d_weights = d_out @ v.swapaxes(2, 3)
    mean = (weights * d_weights).sum(-1, keepdims=True)
    d_scores = weights * (d_weights - mean)
    d_products = d_scores * slope * scale

    def per_key_head(x):
        return x.reshape(batch, kv_heads, -1, *x.shape[2:]).sum(2).swapaxes(1, 2)

    gradients = {
        "q": (d_products @ k).swapaxes(1, 2),
        "k": per_key_head(d_products.swapaxes(2, 3) @ q),
        "v": per_key_head(weights.swapaxes(2, 3) @ d_out),
    }
    if bias is not None:
        shape = (1,) * (4 - bias.ndim) + bias.shape
        gradients["bias"] = d_scores.sum(tuple(i for i in range(4) if shape[i] == 1)).reshape(bias.shape)
    if sinks is not None:
        gradients["sinks"] = -(sunk / total * mean).sum((0, 2, 3))
    return (weights @ v).swapaxes(1, 2), gradients


def paged_attention(q, k, v, held, counts, **options):
    """Of each row's keys and values laid end to end, as [rows, places, heads, dim]. There is no gradient."""
    out = np.zeros((*q.shape[:3], v.shape[3]))
    for row, (start, count) in enumerate(zip(held, counts, strict=True)):
        if count:
            own, seen = (slice(row, row + 1), slice(count)), (slice(row, row + 1), slice(start + count))
            out[own] = attention(out[own], q[own], k[seen], v[seen], **options)[0]
    return out


def token_logprobs(d_out, hidden, weight, *, labels, softcap=None, chunk_size=None):
    logits, slope = _cap(hidden @ weight.T, softcap)
    logprobs = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    chosen = labels[..., None] == np.arange(len(weight))
    d_logits = (d_out * (labels != -100))[..., None] * (chosen - np.exp(logprobs)) * slope
    d_weight = d_logits.reshape(labels.size, -1).T @ hidden.reshape(labels.size, -1)
    return (logprobs * chosen).sum(-1), {"hidden": d_logits @ weight, "weight": d_weight}


def cross_entropy(d_out, hidden, weight, **options):
    logprobs, gradients = token_logprobs(-d_out, hidden, weight, **options)
    return -logprobs.sum(), gradients


def rms_norm(d_out, x, weight, *, eps=1e-6, offset=0.0):
    root = np.sqrt((x**2).mean(-1, keepdims=True) + eps)
    d_unit = d_out * (weight + offset)
    dx = d_unit / root - x * (d_unit * x).mean(-1, keepdims=True) / root**3
    return x / root * (weight + offset), {"x": dx, "weight": (d_out * x / root).reshape(-1, len(weight)).sum(0)}


def in_float8(d_out, *operands):
    """Rounded to e5m2 and to e4m3, each after the largest power of two that keeps it in range."""

    def rounded(x, dtype):
        factor = 2 ** np.floor(np.log2(float(ml_dtypes.finfo(dtype).max) / abs(x).max()))
        return (x * factor).astype(dtype).astype(np.float64) / factor

    return rounded(d_out, ml_dtypes.float8_e5m2), *(rounded(x, ml_dtypes.float8_e4m3fn) for x in operands)


def float8_matmul(d_out, x, matrix):
    d_out, x, matrix = in_float8(d_out, x, matrix)
    return x @ matrix, {"x": d_out @ matrix.T, "matrix": x.T @ d_out}


def grouped_matmul(d_out, x, weights, *, group_sizes):
    out, dx, d_weights = np.zeros(d_out.shape), np.zeros(x.shape), np.zeros(weights.shape)
    for group, end in enumerate(np.cumsum(group_sizes)):
        rows = slice(end - group_sizes[group], end)
        out[rows], dx[rows] = x[rows] @ weights[group], d_out[rows] @ weights[group].T
        d_weights[group] = x[rows].T @ d_out[rows]
    return out, {"x": dx, "weights": d_weights}
