"""A run's learning rate at each step."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from easydel.infra.elarge_model.schema import TrainerSettings
from easydel.infra.etils import EasyDeLSchedulers

_LAST_STEP = 2**31 - 1  # An optimizer counts in int32, and JAX refuses a larger Python integer beside one.


def build_schedule(trainer: TrainerSettings, total_steps: int) -> optax.Schedule:
    """The rate as a function of the updates made so far. Warm-up starts at 0, as in transformers."""
    peak, end = trainer.learning_rate, trainer.learning_rate_end
    warmup = trainer.warmup_steps or math.ceil((trainer.warmup_ratio or 0) * total_steps)
    warm = min(warmup, _LAST_STEP)
    remaining = {
        EasyDeLSchedulers.NONE: jnp.ones_like,
        EasyDeLSchedulers.LINEAR: lambda done: 1 - done,
        EasyDeLSchedulers.COSINE: lambda done: (1 + jnp.cos(jnp.pi * done)) / 2,
    }[EasyDeLSchedulers(trainer.scheduler)]

    def schedule(step: Any) -> jax.Array:
        done = jnp.clip((step - warm) / float(max(1, total_steps - warmup)), 0.0, 1.0)
        return jnp.where(step < warm, peak * step / float(max(1, warmup)), end + (peak - end) * remaining(done))

    return schedule
