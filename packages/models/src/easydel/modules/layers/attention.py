"""Multi-head attention: over a sequence, over another sequence, or one token at a time over a cache."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Bool, Float, Int

from easydel import kernels
from easydel.infra.base_module.dropout import Dropout
from easydel.infra.base_module.linear import Linear, einsum_float32
from easydel.infra.base_module.params import param
from easydel.infra.base_module.runtime import Runtime
from easydel.infra.base_module.shapes import Heads, Hidden, Ids

from .mixer import Mixer, Where
from .norms import NormSpec
from .rotary import Angles, rotate
from .sharing import Sharing
from .state import InPages, KeyValues, Offset, PagedState

Source = Float[Array, "batch keys embed"]
Gain = Float[Array, "..."] | float | None  # a factor of the scores, which broadcasts against the queries
NO_WINDOW = 2**30  # a number, so that layers with and without a window can share a scan


class Scope(NamedTuple):
    """Which keys a query sees: those of its own segment, where 0 is padding."""

    segment_ids: Int[Array, "batch queries"] | None = None
    kv_segment_ids: Int[Array, "batch keys"] | None = None  # if the keys are other tokens
    window: Int[Array, "..."] | int | None = None  # counts the query itself; over a cache, each may have its own
    bias: Float[Array, "#batch #heads #queries #keys"] | None = None
    offset: Offset | None = None  # where in a cache the queries are written; None leaves the cache as it is
    ahead: Ids | None = None  # how many later tokens each query of a causal layer sees too
    sharing: Sharing = Sharing()  # The input and output have the distinct tokens; all else is in the plain layout.


@dataclass(frozen=True)
class AttentionSpec:
    heads: int
    kv_heads: int
    head_dim: int
    causal: bool = True
    bias: bool = False  # of the query, key and value projections
    key_bias: bool = True  # False leaves the key's out
    output_bias: bool = False
    scale: float | None = None  # None is head_dim ** -0.5
    softcap: float | None = None
    dropout: float = 0.0
    sinks: bool = False  # a learned logit per head that takes its share of the softmax
    qk_norm: NormSpec | None = None
    qk_norm_per_head: bool = True
    fused: Literal["thirds", "per_head"] | None = None  # how one projection holds query, key and value
    interleaved: bool = False  # a rotary pair is two neighbouring channels, not one from each half
    gated: bool = False  # each head's query is followed by a gate, whose sigmoid scales that head's result
    value_norm: NormSpec | None = None
    keys_as_values: bool = False  # one projection gives both, before their norms
    chunk: int | None = None  # a sequence is cut into pieces of this length, and a query sees only its own
    looks_ahead: bool = True  # whether it follows `Where.ahead`
    borrows: bool = False  # it has no keys or values, and reads those of its layer's `lender`

    def build(self, width: int, runtime: Runtime) -> "BaseAttention":
        return (BorrowingAttention if self.borrows else Attention)(self, width, runtime)


class BaseAttention(Mixer):
    """Everything after the query, key and value projections, which a subclass supplies."""

    def __init__(self, spec: AttentionSpec, width: int, value_dim: int, runtime: Runtime) -> None:
        if spec.kv_heads < 1 or spec.heads % spec.kv_heads:
            raise ValueError(f"config.json: {spec.heads} attention heads can't share {spec.kv_heads} key-value heads")
        self.spec = spec
        self.state = PagedState(spec.kv_heads, spec.head_dim, value_dim)
        self.value_dim = value_dim
        self.runtime = runtime
        self.o_proj = Linear(spec.heads * value_dim, width, runtime, bias=spec.output_bias, axes=("heads", "embed"))
        self.sinks: Any = param((spec.heads,), runtime) if spec.sinks else None
        self.dropout = Dropout(spec.dropout)

    def project(self, x: Hidden, memory: Source, angles: Angles | None) -> tuple[Heads, Heads, Heads]:
        """Queries from `x`, each followed by its gate if it has one, and keys and values from `memory`."""
        raise NotImplementedError

    @property
    def paged_state(self) -> PagedState | None:
        # A subclass with a way of its own to attend knows nothing of pages.
        own = any(getattr(type(self), name) is not getattr(BaseAttention, name) for name in ("extend", "__call__"))
        return None if own else PagedState(self.spec.kv_heads, self.spec.head_dim, self.value_dim)

    def extend(self, x: Hidden, state: KeyValues | InPages | None, where: Where) -> tuple[Hidden, Any]:
        if isinstance(state, InPages):
            context, state = self._attend_in_pages(x, state, where)
            return self.o_proj(context.reshape(*x.shape[:-1], -1)), state
        scope = _scope(getattr(self, "spec", None), where, cached=state is not None)
        return self(x, scope, angles=where.angles, cache=state, gain=where.gain)

    def mixing_flops(self, length: int) -> int:
        """Scores and the weighted sum, over the mean number of keys."""
        return self.spec.heads * (self.spec.head_dim + self.value_dim) * length * (1 if self.spec.causal else 2)

    def __call__(
        self,
        x: Hidden,
        scope: Scope,
        *,
        angles: Angles | None = None,
        memory: Source | None = None,
        cache: KeyValues | None = None,
        gain: Gain = None,
    ) -> tuple[Hidden, KeyValues]:
        """Returns the output, and the keys and values that were attended to. `gain` multiplies the scores."""
        angles = jax.tree.map(scope.sharing.pick, angles)
        q, k, v = map(scope.sharing.spread, self.project(x, x if memory is None else memory, angles))
        dtype = self.runtime.attn_dtype or self.runtime.dtype
        k, v = checkpoint_name(k.astype(dtype), "attn_key"), checkpoint_name(v.astype(dtype), "attn_value")
        seen = KeyValues(k.swapaxes(1, 2), v.swapaxes(1, 2))
        if cache is not None:
            seen = cache if scope.offset is None else cache.write(seen, scope.offset)
        return self._read(q, gain, seen, scope, cached=cache is not None), seen

    def _queries(self, q: Heads, gain: Gain) -> tuple[Heads, Heads | None]:
        """As they meet the keys, and their gates if they have any."""
        q, gate = jnp.split(q, 2, -1) if self.spec.gated else (q, None)
        return (q if gain is None else q * gain).astype(self.runtime.attn_dtype or self.runtime.dtype), gate

    def _read(self, q: Heads, gain: Gain, seen: KeyValues, scope: Scope, cached: bool) -> Hidden:
        q, gate = self._queries(q, gain)
        q = checkpoint_name(q, "attn_query")
        if cached:
            context = self._dense(q, seen, scope)
        elif self.dropout.active:
            if self.runtime.platform not in (None, "jax") or self.runtime.mechanism not in ("auto", "vanilla"):
                raise ValueError("Fused attention has no dropout: set the model's attention dropout to 0")
            context = checkpoint_name(self._dense(q, seen, scope), "attn_context")
        else:
            k, v = (part.swapaxes(1, 2) for part in seen)
            context = self._fused(q, k, v, scope)  # which names its result "attn_context"
        context = scope.sharing.pick(_gated(context, gate).reshape(*q.shape[:2], -1))
        return checkpoint_name(self.o_proj(context), "attn_output")

    def _attend_in_pages(self, x: Hidden, state: InPages, where: Where) -> tuple[Heads, InPages]:
        return self._paged(*self.project(x, x, where.angles), state, where)

    def _paged(self, q: Heads, k: Heads, v: Heads | None, state: InPages, where: Where) -> tuple[Heads, InPages]:
        assert where.offset is not None
        pages = state.pages.write(k, v, state.table, where.offset, where.ends, rules=self.runtime.rules)
        state = state._replace(pages=pages)
        return self._read_pages(q, state, where), state

    def _read_pages(self, q: Heads, state: InPages, where: Where) -> Heads:
        spec, runtime, declared, (q, gate) = self.spec, self.runtime, self.paged_state, self._queries(q, where.gain)
        assert where.offset is not None and not isinstance(where.window, jax.Array)
        scope, capacity = _scope(spec, where, cached=True), state.table.shape[1] * state.pages.keys.shape[2]
        if scope.ahead is not None or (spec.chunk or capacity) < capacity:  # The kernel knows only of a window.
            seen, start = _gathered(state, where.offset, spec.chunk or capacity, q)
            return _gated(self._dense(q, seen, scope._replace(offset=where.offset - start)), gate)
        context = kernels.paged_attention(
            q,
            state.pages,
            state.table,
            where.offset,
            where.ends,
            value_dim=declared.value_dim if declared and declared.latent else None,
            window=where.window if where.window and where.window < NO_WINDOW else None,
            sinks=None if self.sinks is None else self.sinks[...],
            softcap=spec.softcap,
            scale=spec.head_dim**-0.5 if spec.scale is None else spec.scale,
            **runtime.kernel_options,
        )
        return _gated(context, gate)

    def _fused(self, q: Heads, k: Heads, v: Heads, scope: Scope) -> Heads:
        spec, runtime, causal = self.spec, self.runtime, self.spec.causal and scope.ahead is None
        if scope.ahead is not None:  # No kernel has this mask, so it goes in as a bias.
            near = _visible(Scope(window=scope.window, ahead=scope.ahead), q.shape[1], k.shape[1], spec.causal)
            scope = scope._replace(window=None, bias=jnp.where(near, 0 if scope.bias is None else scope.bias, -1e30))
        unbounded = isinstance(scope.window, int) and scope.window >= k.shape[1]
        return kernels.attention(
            q,
            k,
            v,
            causal=causal,
            segment_ids=scope.segment_ids,
            kv_segment_ids=scope.kv_segment_ids,
            window=None if unbounded else scope.window,
            bias=scope.bias,
            sinks=None if self.sinks is None else self.sinks[...],
            softcap=spec.softcap,
            scale=spec.scale,
            platform=runtime.platform,
            mechanism=runtime.mechanism,
            precision=runtime.precision,
            rules=runtime.rules,
        )

    def _dense(self, q: Heads, seen: KeyValues, scope: Scope) -> Heads:
        """Attention with all of its weights in memory: few for one new token, and needed for dropout."""
        spec, (batch, queries, heads, dim), (*groups, keys, _) = self.spec, q.shape, seen.keys.shape
        grouped = q.swapaxes(1, 2).reshape(*groups, -1, dim)
        scores = einsum_float32("...qd,...kd->...qk", grouped, seen.keys, self.runtime.precision)
        scores = scores.reshape(batch, heads, queries, keys) * (dim**-0.5 if spec.scale is None else spec.scale)
        if spec.softcap:
            scores = jnp.tanh(scores / spec.softcap) * spec.softcap
        if scope.bias is not None:
            scores += scope.bias
        scores = jnp.where(_visible(scope, queries, keys, spec.causal), scores, jnp.finfo(jnp.float32).min)
        total = jax.nn.logsumexp(scores, -1, keepdims=True)
        if self.sinks is not None:
            total = jnp.logaddexp(total, self.sinks[...][:, None, None])
        weights = self.dropout(jnp.exp(scores - total)).astype(q.dtype).reshape(*groups, -1, keys)
        context = einsum_float32("...qk,...kd->...qd", weights, seen.values, self.runtime.precision)
        return context.astype(q.dtype).reshape(batch, heads, queries, -1).swapaxes(1, 2)


def _gated(context: Heads, gate: Heads | None) -> Heads:
    return context if gate is None else context * jax.nn.sigmoid(gate)


def _scope(spec: Any, where: Where, cached: bool) -> Scope:
    """A plug-in's block may have any `spec`, or none."""
    # Among cached keys a row is one sequence, and its padding lies ahead of every real query.
    scope = Scope(None if cached else where.segment_ids, where.kv_segment_ids, where.window, offset=where.offset)
    scope = scope._replace(sharing=where.sharing)
    if not isinstance(spec, AttentionSpec):
        return scope
    scope = scope._replace(ahead=where.ahead if spec.looks_ahead else None)
    if spec.chunk and cached:
        return scope._replace(window=where.positions[:, None, :, None] % spec.chunk + 1)
    if spec.chunk and spec.chunk < where.positions.shape[1]:
        return scope._replace(segment_ids=((where.positions % spec.chunk == 0).cumsum(1) + 1) * where.real)
    return scope


def _gathered(state: InPages, held: Offset, reach: int, q: Heads) -> tuple[KeyValues, Offset]:
    """A copy of the pages that these queries may see, `reach` tokens back at most, and the place where it starts."""
    pages, width, size = state.pages, state.table.shape[1], state.pages.keys.shape[2]
    count = min(width, (reach + q.shape[1]) // size + 2)
    first = ((held - reach + 1) // size).clip(0, width - count)
    table = jnp.take_along_axis(state.table, first[:, None] + jnp.arange(count), 1)

    def copied(pool: Any, dim: int | None) -> jax.Array:
        rows = pages.decode(pool[table], q.dtype)[..., :dim].swapaxes(1, 2)
        return jnp.nan_to_num(rows.reshape(*rows.shape[:2], count * size, -1))  # Unseen places may hold anything.

    dims = pages.contents
    return KeyValues(copied(pages.keys, dims.key_dim), copied(pages.values, dims.value_dim)), first * size


def _visible(scope: Scope, queries: int, keys: int, causal: bool) -> Bool[Array, "#batch 1 queries keys"]:
    offset = jnp.reshape(0 if scope.offset is None else scope.offset, (-1, 1, 1, 1))
    distance = offset + jnp.arange(queries)[:, None] - jnp.arange(keys)
    ahead = 0 if scope.ahead is None else scope.ahead[:, None, :, None]
    visible = distance >= -ahead if causal else jnp.ones_like(distance, bool)
    if scope.window is not None:
        visible &= (distance if causal else abs(distance)) < scope.window
    key_ids = scope.segment_ids if scope.kv_segment_ids is None else scope.kv_segment_ids
    if key_ids is not None:
        query_ids = 1 if scope.segment_ids is None else scope.segment_ids[:, None, :, None]
        visible = visible & (query_ids == key_ids[:, None, None, :])
    return visible


class Attention(BaseAttention):
    reads_distinct = True

    def __init__(self, spec: AttentionSpec, width: int, runtime: Runtime) -> None:
        super().__init__(spec, width, spec.head_dim, runtime)
        q_width, kv_width = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
        if spec.fused:
            self.qkv_proj = Linear(width, q_width + 2 * kv_width, runtime, bias=spec.bias, axes=("embed", "heads"))
        else:
            self.q_proj = Linear(width, q_width * (1 + spec.gated), runtime, bias=spec.bias, axes=("embed", "heads"))
            self.k_proj = Linear(width, kv_width, runtime, bias=spec.bias and spec.key_bias, axes=("embed", "kv_heads"))
            if not spec.keys_as_values:
                self.v_proj = Linear(width, kv_width, runtime, bias=spec.bias, axes=("embed", "kv_heads"))
        if spec.qk_norm:
            self.q_norm = spec.qk_norm.build(spec.head_dim if spec.qk_norm_per_head else q_width, runtime)
            self.k_norm = spec.qk_norm.build(spec.head_dim if spec.qk_norm_per_head else kv_width, runtime)
        if spec.value_norm:
            self.v_norm = spec.value_norm.build(spec.head_dim, runtime)

    def project(self, x: Hidden, memory: Source, angles: Angles | None) -> tuple[Heads, Heads, Heads]:
        spec = self.spec
        if spec.fused == "thirds":
            q, k, v = jnp.split(
                self.qkv_proj(x), [n * spec.head_dim for n in (spec.heads, spec.heads + spec.kv_heads)], -1
            )
        elif spec.fused == "per_head":
            q, k, v = jnp.split(self.qkv_proj(x).reshape(*x.shape[:2], spec.heads, -1), 3, -1)
        else:
            q, k = self.q_proj(x), self.k_proj(memory)
            v = k if spec.keys_as_values else self.v_proj(memory)
        if spec.qk_norm and not spec.qk_norm_per_head:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k, v = (a.reshape(*a.shape[:2], -1, spec.head_dim) for a in (q, k, v))
        q, gate = (q[:, :, ::2], q[:, :, 1::2]) if spec.gated else (q, None)
        if spec.qk_norm and spec.qk_norm_per_head:
            q, k = self.q_norm(q), self.k_norm(k)
        if angles is not None:
            q, k = rotate(q, angles, spec.interleaved), rotate(k, angles, spec.interleaved)
        return q if gate is None else jnp.concatenate([q, gate], -1), k, self.v_norm(v) if spec.value_norm else v


class BorrowingAttention(BaseAttention):
    """It keeps nothing. The state that `extend` gets is another layer's, which already has these tokens."""

    reads_distinct = True

    def __init__(self, spec: AttentionSpec, width: int, runtime: Runtime) -> None:
        super().__init__(spec, width, spec.head_dim, runtime)
        self.state = ()
        self.q_proj = Linear(width, spec.heads * spec.head_dim, runtime, bias=spec.bias, axes=("embed", "heads"))
        if spec.qk_norm:
            self.q_norm = spec.qk_norm.build(spec.head_dim, runtime)

    @property
    def paged_state(self) -> Any:
        return ()

    def extend(self, x: Hidden, state: Any, where: Where) -> tuple[Hidden, Any]:
        spec, cached = self.spec, where.offset is not None
        q = self.q_proj(x).reshape(*x.shape[:2], spec.heads, -1)
        q = self.q_norm(q) if spec.qk_norm else q
        q = where.sharing.spread(q)
        q = q if where.angles is None else rotate(q, where.angles, spec.interleaved)
        if isinstance(state, InPages):
            return self.o_proj(self._read_pages(q, state, where).reshape(*x.shape[:-1], -1)), ()
        return self._read(q, where.gain, state, _scope(spec, where, cached), cached), ()
