"""How long a run is, and its learning rate at each step."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from easydel.infra.elarge_model.schema import TrainerSettings
from easydel.infra.etils import EasyDeLSchedulers


def count_steps(trainer: TrainerSettings, steps_in_epoch: Callable[[int], int | None]) -> int:
    """The number of updates: whichever of `max_training_steps` and `num_train_epochs` ends first."""
    limit, epochs = trainer.max_training_steps, trainer.num_train_epochs
    if limit is not None and epochs is None:
        return limit
    total = 0
    for epoch in range(epochs or 1):
        steps = steps_in_epoch(epoch)
        if steps is None:
            raise ValueError(
                "Streamed data has no known length: set trainer.max_training_steps and leave out num_train_epochs."
            )
        total += steps
        if limit is not None and total >= limit:
            return limit
    return total


def build_schedule(trainer: TrainerSettings, total_steps: int) -> optax.Schedule:
    """The rate as a function of the updates made so far. Warm-up starts at 0, as in transformers."""
    peak, end = trainer.learning_rate, trainer.learning_rate_end
    warmup = trainer.warmup_steps or math.ceil((trainer.warmup_ratio or 0) * total_steps)
    remaining = {
        EasyDeLSchedulers.NONE: jnp.ones_like,
        EasyDeLSchedulers.LINEAR: lambda done: 1 - done,
        EasyDeLSchedulers.COSINE: lambda done: (1 + jnp.cos(jnp.pi * done)) / 2,
    }[EasyDeLSchedulers(trainer.scheduler)]

    def schedule(step: Any) -> jax.Array:
        done = jnp.clip((step - warmup) / max(1, total_steps - warmup), 0.0, 1.0)
        return jnp.where(step < warmup, peak * step / max(1, warmup), end + (peak - end) * remaining(done))

    return schedule
