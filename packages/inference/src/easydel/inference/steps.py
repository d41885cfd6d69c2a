"""What the device does with a paged cache. The cache is donated, so each step writes to it in place."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from easydel.infra.base_module import Runtime
from easydel.infra.base_module.linear import einsum_float32
from easydel.infra.base_module.shapes import Hidden
from easydel.infra.base_module.tracing import on_mesh
from easydel.modules.decoder import Extras
from easydel.modules.layers import FixedState, InPages, PagedState, Where

from . import sampling
from .weights import assembled


@dataclass(frozen=True)
class Plan:
    """The part of a step that is fixed when it compiles."""

    structure: Any  # of the model
    states: tuple[Any, ...]  # each layer's, as its mixer declares it
    pools: tuple[int | None, ...]  # the pool that each layer's pages are in


class Batch(NamedTuple):
    tokens: Int[Array, "rows length"]  # -1 - N is the token that the step before drew for its row N
    places: Int[Array, "4 rows"]  # the tokens before a row, those in it, its sample's span and its slot
    tables: Int[Array, "pools rows pages"]
    positions: Int[Array, "3 rows length"] | None = None  # for a model whose images have rows and columns
    is_image: Bool[Array, "rows length"] | None = None
    features: Float[Array, "rows length _"] | None = None
    ahead: Int[Array, "rows length"] | None = None  # for images that are read both ways, which a row holds whole


@functools.partial(jax.jit, static_argnames="plan", donate_argnames="cache")
def decode(weights: Any, cache: Any, batch: Batch, drawn: Int[Array, " seqs"], plan: Plan) -> tuple[Any, Any]:
    """Reads one token of each row. Returns the logits of the next."""
    model = assembled(plan.structure, weights)
    with on_mesh(model.mesh):
        tokens = jnp.where(batch.tokens < 0, drawn[-1 - batch.tokens], batch.tokens)
        hidden, cache = _extend(model, cache, batch._replace(tokens=tokens), plan)
        return _logits(model, hidden[:, 0]), cache


@functools.partial(jax.jit, static_argnames=("plan", "width"), donate_argnames="cache")
def prefill(weights: Any, cache: Any, batch: Batch, plan: Plan, width: int) -> tuple[Float[Array, "width embed"], Any]:
    """Reads tiles of prompts. Their hidden states are padded to one `width`, so that one program scores them."""
    model = assembled(plan.structure, weights)
    with on_mesh(model.mesh):
        hidden, cache = _extend(model, cache, batch, plan)
        hidden = hidden.reshape(batch.tokens.size, -1).astype(jnp.float32)
        return model.runtime.constrain(jnp.pad(hidden, ((0, width - len(hidden)), (0, 0)))), cache


@functools.partial(jax.jit, static_argnames="plan")
def score(weights: Any, hidden: Float[Array, "width embed"], asked: Int[Array, "2 count"], plan: Plan) -> Any:
    """`asked` has places in `hidden`, and the token that follows each."""
    model = assembled(plan.structure, weights)
    with on_mesh(model.mesh):
        return sampling.report(_logits(model, hidden[asked[0]].astype(model.runtime.dtype)), asked[1])


@functools.partial(jax.jit, static_argnames=("plan", "pool", "runtime"), donate_argnames="cache")
def copy_page(cache: Any, pair: Int[Array, " 2"], plan: Plan, pool: int, runtime: Runtime) -> Any:
    return _copied(cache, pair, plan, runtime, lambda declared, at: isinstance(declared, PagedState) and at == pool)


@functools.partial(jax.jit, static_argnames=("plan", "runtime"), donate_argnames="cache")
def copy_slot(cache: Any, pair: Int[Array, " 2"], plan: Plan, runtime: Runtime) -> Any:
    return _copied(cache, pair, plan, runtime, lambda declared, _: isinstance(declared, FixedState))


def axes(declared: PagedState | FixedState) -> tuple[str | None, ...]:
    """How a part of the cache lies on a mesh."""
    return (None, "kv_heads") if isinstance(declared, PagedState) else (None, *declared.axes)


def _logits(model: Any, hidden: Float[Array, "rows embed"]) -> Float[Array, "rows vocab"]:
    """Whole on every device. Left to itself, XLA would gather the head's weights to get them."""
    runtime, head, apart = model.runtime, model.head(hidden), jax.lax.optimization_barrier
    if runtime.on_cpu and len(hidden) > 1:  # The right operand is repacked in each call, so that must be the small one.
        logits = apart(einsum_float32("ve,er->vr", head.weight, apart(head.hidden.T), runtime.precision)).T
    else:
        logits = einsum_float32("re,ve->rv", head.hidden, head.weight, runtime.precision)
    return head.capped(runtime.constrain(apart(runtime.constrain(logits, None, "vocab"))))


def _copied(cache: Any, pair: Int[Array, " 2"], plan: Plan, runtime: Runtime, chosen: Callable[..., bool]) -> Any:
    """With one index copied to another, in the parts that `chosen(declared, pool)` picks."""

    def row(x: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_index_in_dim(x, jax.lax.dynamic_index_in_dim(x, pair[0]), pair[1], 0)

    def part(pool: int | None, declared: PagedState | FixedState, own: Any) -> Any:
        return jax.tree.map(row, own) if chosen(declared, pool) else own

    layers = zip(plan.pools, plan.states, cache, strict=True)
    return _placed(tuple(jax.tree.map(functools.partial(part, at), *trees) for at, *trees in layers), plan, runtime)


def _placed(cache: Any, plan: Plan, runtime: Runtime) -> Any:
    def place(declared: PagedState | FixedState, part: Any) -> Any:
        return jax.tree.map(lambda x: runtime.constrain(x, *axes(declared)), part)

    return jax.tree.map(place, plan.states, cache)


def _extend(model: Any, cache: Any, batch: Batch, plan: Plan) -> tuple[Hidden, Any]:
    held, counts, spans, slots = batch.places
    where = Where.after(held, counts, batch.tokens.shape[1])
    where = where._replace(lengths=jnp.maximum(spans[:, None], where.positions + 1))
    x, extras = batch.tokens, Extras()
    if batch.features is not None:
        x, extras = model.with_features(batch.tokens, batch.is_image, batch.features)

    def lent(declared: PagedState | FixedState, part: Any, pool: int | None) -> Any:
        if isinstance(declared, PagedState):
            return InPages(part, batch.tables[pool])
        # A slot still has its last sample's state.
        return jnp.where((held > 0).reshape(-1, *[1] * len(declared.shape)), part[slots], 0)

    def kept(declared: PagedState | FixedState, part: Any, new: Any) -> Any:
        return new.pages if isinstance(declared, PagedState) else part.at[slots].set(new, mode="drop")

    layers = zip(plan.states, cache, plan.pools, strict=True)
    state = [jax.tree.map(functools.partial(lent, pool=pool), declared, own) for declared, own, pool in layers]
    hidden, state = model.model.extend(x, state, where, batch.positions, extras._replace(ahead=batch.ahead))
    return hidden, _placed(jax.tree.map(kept, plan.states, cache, state), plan, model.runtime)
