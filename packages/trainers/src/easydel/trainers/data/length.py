"""How many steps a run takes."""

import logging
import math
from collections.abc import Callable
from typing import NamedTuple

from easydel.infra.base_module.text import RULES
from easydel.infra.elarge_model import Settings
from easydel.infra.elarge_model.schema import TrainerSettings
from easydel.trainers.data.prepare import Data

logger = logging.getLogger(__name__)

_HANDFUL = 10
_ENDLESS = 2**128
# Epochs may differ by a step or so. Those after the planned ones count at the planned ones' mean.
_PLANNED_EPOCHS = 32
_MOST_RELEASED_EPOCHS = 10**6  # Edition 1 planned them all, so none of its runs began with more.


class RunLength(NamedTuple):
    steps: int
    summary: str  # a line for the user


def run_length(settings: Settings, data: Data) -> RunLength:
    """The number of updates that `train` makes, with a warning if packing leaves a handful."""
    trainer = settings.trainer
    sizes = trainer.total_batch_size, trainer.gradient_accumulation_steps
    first, step_rows = data.train.steps(0, *sizes), sizes[0] * sizes[1]
    steps = count_steps(trainer, lambda epoch: data.train.steps(epoch, *sizes), settings.mixture.rules or RULES)
    if first is None:
        return RunLength(steps, f"steps: {steps}, of {step_rows} rows each")
    packed = data.fingerprint["pack_tokens"]
    unpacked = -(-(data.train.size or 0) // step_rows)
    if packed and steps <= _HANDFUL and steps != trainer.max_training_steps and unpacked > first:
        logger.warning(
            f"The run has only {steps} step{'s' * (steps > 1)}, too few to learn much: packing puts the "
            f"{data.train.size} examples into {first} an epoch. mixture.pack_tokens: false gives {unpacked} an epoch. "
            "Or raise trainer.num_train_epochs, or lower trainer.total_batch_size or trainer.max_length."
        )
    return RunLength(steps, f"steps: {steps}, of {step_rows} {'packed ' * packed}rows each; an epoch has {first}")


def count_steps(trainer: TrainerSettings, steps_in_epoch: Callable[[int], int | None], rules: int = RULES) -> int:
    """The number of updates: whichever of `max_training_steps` and `num_train_epochs` ends first."""
    limit, epochs = trainer.max_training_steps, trainer.num_train_epochs or 1
    if limit is not None and trainer.num_train_epochs is None:
        return limit
    begun = math.ceil(epochs)
    planned = begun if rules == 1 and begun <= _MOST_RELEASED_EPOCHS else min(begun, _PLANNED_EPOCHS)
    total = 0
    for epoch in range(planned):
        steps = steps_in_epoch(epoch)
        if steps is None:
            raise ValueError(
                "Streamed data has no known length: set trainer.max_training_steps and leave out num_train_epochs."
            )
        if epoch + 1 > epochs:  # Rounded up, from the very product that transformers rounds.
            return min(total + math.ceil(epochs * steps) - epoch * steps, limit or _ENDLESS)
        total += steps
        if limit is not None and total >= limit:
            return limit
    whole = -(-total * epochs // planned) if isinstance(epochs, int) else math.ceil(epochs * (total / planned))
    return min(whole, limit or _ENDLESS)
