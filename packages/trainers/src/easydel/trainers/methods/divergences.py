"""How far a student's next-token distribution is from a teacher's, with the logits of only a few tokens at a time."""

import math
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp

from easydel.infra.base_module import Features
from easydel.trainers.data.kinds.base import IGNORED

_TOKENS_PER_CHUNK = 256

Losses = Callable[[jax.Array, jax.Array, jax.Array], jax.Array]
"""From the student's logits, the teacher's and the targets: [losses, rows, positions]."""


def kl(first: jax.Array, second: jax.Array) -> jax.Array:
    """KL(first ‖ second), of log-probabilities."""
    return (jnp.exp(first) * (first - second)).sum(-1)


def jensen_shannon(student: jax.Array, teacher: jax.Array, beta: float) -> jax.Array:
    """Of logits, with the teacher's share `beta` in the mixture.

    The formula falls to 0 at both ends. As in TRL, 0 means KL(teacher ‖ student) instead, and 1 the reverse.
    """
    student, teacher = jax.nn.log_softmax(student), jax.nn.log_softmax(teacher)
    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = jnp.logaddexp(student + math.log1p(-beta), teacher + math.log(beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def kl_and_cross_entropy(student: jax.Array, teacher: jax.Array, targets: jax.Array, temperature: float) -> jax.Array:
    """Of logits. The temperature softens only the KL."""
    soft = kl(jax.nn.log_softmax(teacher / temperature), jax.nn.log_softmax(student / temperature))
    is_target = targets[..., None] == jnp.arange(student.shape[-1])
    return jnp.stack([soft, jax.nn.logsumexp(student, -1) - jnp.where(is_target, student, 0).sum(-1)])


def chunked_sums(
    losses: Losses, student: Features, teacher: Features, targets: jax.Array, precision: jax.lax.PrecisionLike = None
) -> jax.Array:
    """Each loss's sum over the targets, a few positions of every row at a time. Rows stay on their devices."""
    rows, length = targets.shape
    width = min(length, max(1, _TOKENS_PER_CHUNK * jax.device_count() // rows))
    # Targets go to the front of their row, which leaves the chunks behind them empty.
    order = jnp.argsort(targets == IGNORED, axis=1, stable=True)

    def chunks(array: jax.Array, fill: int = 0) -> jax.Array:
        array = jax.vmap(lambda row, positions: row[positions])(array, order)
        padding = [(0, 0), (0, -length % width)] + [(0, 0)] * (array.ndim - 2)
        return jnp.pad(array, padding, constant_values=fill).reshape(rows, -1, width, *array.shape[2:]).swapaxes(0, 1)

    def sums(student_hidden: jax.Array, teacher_hidden: jax.Array, labels: jax.Array) -> jax.Array:
        logits = replace(student, hidden=student_hidden).logits(precision)
        # A teacher's vocabulary may be padded further.
        wanted = replace(teacher, hidden=teacher_hidden).logits(precision)[..., : logits.shape[-1]]
        return jnp.where(labels != IGNORED, losses(logits, wanted, labels), 0).sum((1, 2))

    @jax.checkpoint
    def unless_empty(chunk: tuple[jax.Array, ...]) -> jax.Array:
        nothing = jnp.zeros(jax.eval_shape(sums, *chunk).shape)
        return jax.lax.cond((chunk[2] != IGNORED).any(), sums, lambda *_: nothing, *chunk)

    return jax.lax.map(unless_empty, (chunks(student.hidden), chunks(teacher.hidden), chunks(targets, IGNORED))).sum(0)
