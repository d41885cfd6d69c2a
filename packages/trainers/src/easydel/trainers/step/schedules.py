"""A run's learning rate at each step."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from easydel.infra.elarge_model.schema import TrainerSettings

_LAST_STEP = 2**31 - 1  # An optimizer counts in int32, and JAX refuses a larger Python integer beside one.
_DECAY_RATIO = 0.1
# What remains of the rate's range once a share of the decay is done.
_SHAPES: dict[str, Callable[[jax.Array], jax.Array]] = {
    "None": jnp.ones_like,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + jnp.cos(jnp.pi * done)) / 2,
    "1-sqrt": lambda done: 1 - jnp.sqrt(done),
}


def build_schedule(trainer: TrainerSettings, total_steps: int) -> optax.Schedule:
    """The rate as a function of the updates made so far, as transformers' schedule of that name gives it."""
    peak, end = trainer.learning_rate, trainer.learning_rate_end
    warmup = trainer.warmup_steps or math.ceil((trainer.warmup_ratio or 0) * total_steps)
    shape, decay, start = trainer.scheduler, total_steps - warmup, 0.0
    if shape == "warmup_stable_decay":  # Its warm-up starts where its decay ends.
        shape, decay, start = trainer.built_in("decay_type") or "cosine", _decay_steps(trainer, total_steps), end
    warm, stable = min(warmup, _LAST_STEP), max(-_LAST_STEP // 2, min(total_steps - decay, _LAST_STEP))

    def schedule(step: Any) -> jax.Array:
        done = jnp.clip((step - stable) / float(max(1, decay)), 0.0, 1.0)
        rising = start + (peak - start) * step / float(max(1, warmup))
        return jnp.where(step < warm, rising, end + (peak - end) * _SHAPES[shape](done))

    return schedule


def _decay_steps(trainer: TrainerSettings, total_steps: int) -> int:
    steps, ratio = trainer.built_in("decay_steps"), trainer.built_in("decay_ratio")
    return math.ceil((_DECAY_RATIO if ratio is None else ratio) * total_steps) if steps is None else steps
