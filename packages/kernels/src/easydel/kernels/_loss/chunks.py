"""The loss on one device: the tokens that have a label go through the head a chunk at a time, and no others."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import CustomVJPPrimal, SymbolicZero
from jaxtyping import Float

from .. import _work
from .._arrays import Index, even_block, pad_to, wide
from .._mesh import shard_index
from .problem import IGNORED, Hidden, Labels, Options, PerToken, Softmax, Weight


def _sweep(
    visit: Callable[..., tuple[Any, Any]],
    hidden: Hidden,
    weight: Weight,
    labels: Labels,
    extras: tuple[Array, ...],
    results: Any,
    carry: Any,
    options: Options,
) -> tuple[Any, Any]:
    """Call `visit(carry, hidden, weight, labels, *extras) -> (results, carry)` on each chunk of labelled tokens.

    `extras` and `results` have an entry for each token. The last chunk is filled with tokens whose inputs are all
    zero and whose results are dropped. Labels arrive relative to this device's part of the vocabulary.
    """
    tokens, size = len(labels), even_block(len(labels), options.chunk_size, 16 if options.backend == "cpu" else 128)
    labelled = labels != IGNORED
    order = pad_to(jnp.nonzero(labelled, size=tokens, fill_value=tokens)[0], size, value=tokens).reshape(-1, size)
    labels = labels - shard_index(options.vocabulary_axes) * len(weight)
    weight = weight.astype(hidden.dtype)

    def step(index: Index, state: tuple[Any, Any]) -> tuple[Any, Any]:
        results, carry = state
        rows = order[index]
        chunk, *rest = (x.at[rows].get(mode="fill", fill_value=0) for x in (hidden, labels, *extras))
        parts, carry = visit(carry, chunk, weight, *rest)
        return jax.tree.map(lambda x, part: x.at[rows].set(part.astype(x.dtype), mode="drop"), results, parts), carry

    with _work.trips(len(order)):
        return jax.lax.fori_loop(0, -(-labelled.sum() // size), step, (results, carry))


def _zero_gradient(weight: CustomVJPPrimal) -> Array | None:
    """Where the weight's gradient will accumulate; None if nothing asks for it, which spares its product."""
    return jnp.zeros(weight.value.shape, wide(weight.value)) if weight.perturbed else None


def _total(
    hidden: Hidden, weight: Weight, labels: Labels, options: Options, gradients: tuple | None
) -> tuple[Array, Any]:
    """This device's share of the summed loss, and of its gradients if zeros for them are given."""
    axes = options.vocabulary_axes

    def visit(
        d_weight: Weight | None, hidden: Hidden, weight: Weight, labels: Labels, real: PerToken
    ) -> tuple[Any, Any]:
        lse, picked, logits = options.head.forward(hidden, weight, labels, options)
        if axes:
            lse = jax.nn.logsumexp(jax.lax.all_gather(lse, axes), 0)
        # A token's loss is counted by the device that holds its label.
        loss = jnp.where((labels >= 0) & (labels < len(weight)), lse - picked, 0)
        if gradients is None:
            return (loss, None), None
        softmax = Softmax(labels, logits, lse, real, -real)
        d_hidden, d_weight = options.head.backward(hidden, weight, softmax, d_weight, options)
        return (loss, d_hidden), d_weight

    d_hidden, d_weight = gradients or (None, None)
    ones = jnp.ones(len(labels), wide(hidden))
    (losses, d_hidden), d_weight = _sweep(
        visit, hidden, weight, labels, (ones,), (0 * ones, d_hidden), d_weight, options
    )
    return losses.sum(), (d_hidden, d_weight)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def total_loss(hidden: Hidden, weight: Weight, labels: Labels, options: Options) -> Array:
    """Summed cross-entropy. Over a split vocabulary, only the sum of all devices' results may be used."""
    return _total(hidden, weight, labels, options, None)[0]


def _total_forward(
    hidden: CustomVJPPrimal, weight: CustomVJPPrimal, labels: CustomVJPPrimal, options: Options
) -> tuple[Array, tuple]:
    # The result is a scalar, so the gradients are known up to a factor while the logits are still at hand.
    zeros = jnp.zeros(hidden.value.shape, wide(hidden.value)), _zero_gradient(weight)
    total, gradients = _total(hidden.value, weight.value, labels.value, options, zeros)
    return total, (gradients, (hidden.value[:0], weight.value[:0]))


def _total_backward(options: Options, saved: tuple, factor: Float[Array, ""]) -> tuple:
    scaled = (None if x is None else (factor * x).astype(like.dtype) for x, like in zip(*saved, strict=True))
    return *scaled, None


total_loss.defvjp(_total_forward, _total_backward, symbolic_zeros=True)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def statistics(hidden: Hidden, weight: Weight, labels: Labels, options: Options) -> tuple[PerToken, PerToken]:
    """Each token's log-sum-exp and its label's logit, over this device's vocabulary; zeros where it is ignored."""

    def visit(_: None, hidden: Hidden, weight: Weight, labels: Labels) -> tuple[Any, None]:
        return options.head.forward(hidden, weight, labels, options)[:2], None

    zeros = jnp.zeros(len(labels), wide(hidden))
    return _sweep(visit, hidden, weight, labels, (), (zeros, zeros), None, options)[0]


def _statistics_forward(
    hidden: CustomVJPPrimal, weight: CustomVJPPrimal, labels: CustomVJPPrimal, options: Options
) -> tuple[tuple[Array, Array], tuple]:
    inputs = hidden.value, weight.value, labels.value
    return statistics(*inputs, options), (*inputs, () if weight.perturbed else None)


def _statistics_backward(options: Options, saved: tuple, cotangents: tuple) -> tuple:
    hidden, weight, labels, wants_weight = saved
    cotangents = tuple(jnp.zeros(x.shape, x.dtype) if isinstance(x, SymbolicZero) else x for x in cotangents)

    def visit(
        d_weight: Weight | None, hidden: Hidden, weight: Weight, labels: Labels, *cotangents: PerToken
    ) -> tuple[Any, Any]:
        lse, _, logits = options.head.forward(hidden, weight, labels, options)
        return options.head.backward(hidden, weight, Softmax(labels, logits, lse, *cotangents), d_weight, options)

    d_weight = None if wants_weight is None else jnp.zeros(weight.shape, wide(weight))
    d_hidden, d_weight = _sweep(visit, hidden, weight, labels, cotangents, jnp.zeros_like(hidden), d_weight, options)
    return d_hidden, None if d_weight is None else d_weight.astype(weight.dtype), None


statistics.defvjp(_statistics_forward, _statistics_backward, symbolic_zeros=True)
