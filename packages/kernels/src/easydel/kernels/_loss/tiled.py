"""The output head in plain JAX. On a CPU it goes through the vocabulary in tiles that stay in cache."""

import jax
import jax.numpy as jnp
from jax import Array

from .._arrays import Index, add_at, cap, cap_gradient, even_block, product, wide
from .problem import Gradients, Hidden, Labels, Options, PerToken, Softmax, Weight

CPU_TILE = 1024


def _tile_size(weight: Weight, options: Options) -> int:
    return even_block(len(weight), CPU_TILE) if options.backend == "cpu" else len(weight)


def _tile(weight: Weight, index: Index, size: int) -> tuple[Array, Array]:
    """A tile's first id and its rows. The last tile overlaps the one before, so the weight is never padded."""
    start = jnp.minimum(index * size, len(weight) - size)
    return start, jax.lax.dynamic_slice_in_dim(weight, start, size)


def forward(hidden: Hidden, weight: Weight, labels: Labels, options: Options) -> tuple[PerToken, PerToken, Array]:
    size = _tile_size(weight, options)

    def project(index: Index) -> tuple[Array, Array]:
        start, rows = _tile(weight, index, size)
        logits = cap(product("vw,tw->vt", rows, hidden, options.precision), options.softcap)
        if len(weight) % size:
            logits = jnp.where((start + jnp.arange(size) >= index * size)[:, None], logits, -jnp.inf)
        return jax.nn.logsumexp(logits, 0), logits

    lse, logits = jax.lax.map(project, jnp.arange(-(-len(weight) // size)))
    index = labels // size
    picked = logits[index, labels - jnp.minimum(index * size, len(weight) - size), jnp.arange(len(labels))]
    return jax.nn.logsumexp(lse, 0), jnp.where((labels >= 0) & (labels < len(weight)), picked, 0), logits


def backward(hidden: Hidden, weight: Weight, softmax: Softmax, d_weight: Weight | None, options: Options) -> Gradients:
    labels, logits, lse, d_lse, d_picked = softmax
    size = _tile_size(weight, options)

    def add_tile(index: Index, totals: Gradients) -> Gradients:
        d_hidden, d_weight = totals
        start, rows = _tile(weight, index, size)
        ids = (start + jnp.arange(size))[:, None]
        d_logits = d_lse * jnp.exp(logits[index] - lse) + jnp.where(ids == labels, d_picked, 0)
        d_logits = cap_gradient(d_logits, logits[index], options.softcap)
        d_logits = jnp.where(ids >= index * size, d_logits, 0).astype(hidden.dtype)
        if d_weight is not None:
            d_weight = add_at(d_weight, product("vt,tw->vw", d_logits, hidden, options.precision), (start,))
        return d_hidden + product("vt,vw->tw", d_logits, rows, options.precision), d_weight

    return jax.lax.fori_loop(0, len(logits), add_tile, (jnp.zeros(hidden.shape, wide(hidden)), d_weight))
