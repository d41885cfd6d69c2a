"""Linear recurrences: the gated delta rule, and Mamba-2's scan."""

import functools

import jax
import jax.numpy as jnp
from jax.lax import PrecisionLike
from jax.sharding import PartitionSpec as P
from jaxtyping import Array, Bool, Float, Int

from easydel.infra.etils.axes import DEFAULT_RULES, Rules

from .. import _choice, _mesh
from .._arrays import wide
from .._device import current_device
from .problem import Tokens
from .trial import FORMS, RecurrenceTrial

Keys = Float[Array, "batch length groups key_dim"]
Heads = Float[Array, "batch length heads value_dim"]
Gates = Float[Array, "batch length heads"]
States = Float[Array, "batch heads key_dim value_dim"]
Segments = Int[Array, "batch length"]

_FORGOTTEN = -100.0  # Its exponential is nothing in float32, and sums of it stay finite.


def gated_delta_rule(
    q: Keys,
    k: Keys,
    v: Heads,
    log_decay: Gates,
    beta: Gates,
    *,
    state: States | None = None,
    segment_ids: Segments | None = None,
    mechanism: str = "auto",
    chunk_size: int | None = None,
    precision: PrecisionLike = None,
    rules: Rules = DEFAULT_RULES,
) -> tuple[Heads, States]:
    """For each token, `S *= exp(log_decay)`, then `S += outer(k, beta * (v - k @ S))`, and the output is `q @ S`.

    Returns the outputs in the type of `v`, and the last state in float32.

    Args:
        q: Already scaled. Consecutive heads share a group's query and key.
        k: Of at most unit length, or the state may grow without bound.
        log_decay: At most 0.
        state: That of the row's first segment before these tokens. None is zeros.
        segment_ids: The state is emptied where a new segment starts. 0 is padding: it gives zeros and is skipped.
        mechanism: "reference" goes token by token, "chunked" by matrix products. "auto" is that, but for one token.
        chunk_size: None suits the device. It changes only the rounding.
        precision: Of the matrix products, as in `jax.lax.dot`.
        rules: The mesh axes that each logical axis lies along, as a model's `runtime.rules` has them.
    """
    if not _fit(q, k, v, log_decay, beta):
        raise ValueError(
            "gated_delta_rule takes q and k [batch, length, groups, key_dim], v [batch, length, heads, value_dim], and "
            f"log_decay and beta [batch, length, heads], where groups divides heads, but they are {q.shape}, "
            f"{k.shape}, {v.shape}, {log_decay.shape} and {beta.shape}."
        )
    return _run(True, q, k, v, log_decay, beta, state, segment_ids, mechanism, chunk_size, precision, rules)


def mamba2_scan(
    x: Heads,
    dt: Gates,
    a: Float[Array, "heads"],
    b: Keys,
    c: Keys,
    *,
    state: States | None = None,
    segment_ids: Segments | None = None,
    mechanism: str = "auto",
    chunk_size: int | None = None,
    precision: PrecisionLike = None,
    rules: Rules = DEFAULT_RULES,
) -> tuple[Heads, States]:
    """For each token, `S = exp(dt * a) * S + outer(b, dt * x)`, and the output is `c @ S`.

    The steps `dt` are positive and `a` is negative. Results and keywords are those of `gated_delta_rule`.
    """
    if not _fit(c, b, x, dt) or a.shape != dt.shape[2:]:
        raise ValueError(
            "mamba2_scan takes x [batch, length, heads, dim], dt [batch, length, heads], a [heads], and b and c "
            f"[batch, length, groups, state_dim], where groups divides heads, but they are {x.shape}, {dt.shape}, "
            f"{a.shape}, {b.shape} and {c.shape}."
        )
    dt = dt.astype(wide(x))
    return _run(False, c, b, x, dt * a, dt, state, segment_ids, mechanism, chunk_size, precision, rules)


def _fit(q: Keys, k: Keys, v: Heads, *gates: Gates) -> bool:
    aligned = q.ndim == v.ndim == 4 and q.shape == k.shape and q.shape[:2] == v.shape[:2]
    return aligned and q.shape[2] > 0 and not v.shape[2] % q.shape[2] and all(g.shape == v.shape[:3] for g in gates)


def _run(
    delta: bool,
    q: Keys,
    k: Keys,
    v: Heads,
    log_decay: Gates,
    rate: Gates,
    state: States | None,
    segment_ids: Segments | None,
    mechanism: str,
    chunk_size: int | None,
    precision: PrecisionLike,
    rules: Rules,
) -> tuple[Heads, States]:
    (batch, length, groups, key_dim), (heads, value_dim) = q.shape, v.shape[2:]
    shape = batch, heads, key_dim, value_dim
    for name, given, wanted in ("state", state, shape), ("segment_ids", segment_ids, (batch, length)):
        if given is not None and given.shape != wanted:
            raise ValueError(f"{name} must have shape {wanted}, not {given.shape}.")
    if mechanism not in ("auto", *FORMS):
        raise ValueError(f"mechanism {mechanism!r} is not among auto, {', '.join(FORMS)}.")
    if chunk_size is not None and chunk_size < 1:
        raise ValueError(f"chunk_size must be positive or None, not {chunk_size}.")
    state = jnp.zeros(shape, wide(v)) if state is None else jnp.asarray(state, wide(v))
    if not v.size:
        return jnp.zeros_like(v), state

    segments = jnp.ones((batch, length), int) if segment_ids is None else jnp.asarray(segment_ids)
    real, grouped = segments[..., None] != 0, (batch, length, groups, heads // groups)
    gates = (jnp.where(real, x.astype(wide(v)), 0).reshape(grouped) for x in (log_decay.clip(_FORGOTTEN), rate))
    q, k, v = (jnp.where(real[..., None], x.astype(v.dtype), 0) for x in (q, k, v))
    tokens = Tokens(q, k, v.reshape(*grouped, value_dim), next(gates), next(gates), _restarts(segments))

    # A device reads whole rows, so those that share a row's length share its heads here.
    rows = _mesh.split(batch, rules, "batch")
    across = _mesh.split(groups, rules, "heads", "sequence", taken=rows)
    within = _mesh.split(grouped[3], rules, "heads", "sequence", taken=rows + across)
    keys, values, states = P(rows, None, across), P(rows, None, across, within), P(rows, across, None, within)
    local = [size // _mesh.shards(axes) for size, axes in zip(grouped, (rows, (), across, within), strict=True)]
    precision = current_device().precision(v.dtype, precision)
    trial = RecurrenceTrial(delta, tuple(local), (key_dim, value_dim), v.dtype, precision, chunk_size)
    name = _choice.choose(trial, [mechanism if mechanism != "auto" else "chunked" if length > 1 else "reference"])
    specs = states, Tokens._make([keys, keys, values, values, values, P(rows)])
    scan = _mesh.on_shards(functools.partial(FORMS[name], options=trial.options), specs, (states, values))
    with _choice.scope(trial.operation, name):
        state, out = scan(state.reshape(batch, groups, -1, key_dim, value_dim).swapaxes(2, 3), tokens)
    return out.reshape(v.shape), state.swapaxes(2, 3).reshape(shape)


def _restarts(segments: Segments) -> Bool[Array, "batch length"]:
    """The real tokens whose segment is not that of the real token before them."""
    latest = jax.lax.cummax(jnp.where(segments != 0, jnp.arange(segments.shape[1]), 0), 1)
    before = jnp.pad(jnp.take_along_axis(segments, latest, 1)[:, :-1], ((0, 0), (1, 0)))
    return (segments != 0) & (before != 0) & (segments != before)
