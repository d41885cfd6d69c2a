"""Schedules, and the steps of a fraction of an epoch, against transformers'."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from easydel.infra.elarge_model import load_settings
from easydel.trainers.data.length import count_steps
from easydel.trainers.step.schedules import build_schedule

STEPS, PEAK = 40, 3e-4
WSD = "warmup_stable_decay"


def settings(**trainer):
    return load_settings({"model": {"name_or_path": "any"}, "trainer": trainer}).trainer


@pytest.mark.parametrize("warmup", [0, 7])
@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        *[(name, {}, {}) for name in ("constant_with_warmup", "linear", "cosine")],
        (WSD, {}, {"num_decay_steps": 4}),
        (WSD, {"decay_steps": 36}, {"num_decay_steps": 36}),
        (WSD, {"decay_ratio": 0.25, "decay_type": "linear"}, {"num_decay_steps": 10, "decay_type": "linear"}),
        (
            WSD,
            {"decay_steps": 9, "decay_type": "1-sqrt", "learning_rate_end": PEAK / 10},
            {"num_decay_steps": 9, "decay_type": "1-sqrt", "min_lr_ratio": 0.1},
        ),
    ],
)
def test_each_steps_rate_is_that_of_transformers(name, ours, theirs, warmup):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=PEAK)
    scheduler, expected = transformers.get_scheduler(name, optimizer, warmup, STEPS, theirs), []
    for _ in range(STEPS):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    schedule = build_schedule(settings(scheduler=name, learning_rate=PEAK, warmup_steps=warmup, **ours), STEPS)
    np.testing.assert_allclose(schedule(np.arange(STEPS, dtype=np.int32)), expected, rtol=0, atol=PEAK * 1e-6)


@pytest.mark.parametrize("epochs", [0.001, 0.1, 0.5, 1.1, 2.2, 2.5, 3, 31.7, 40.1])
def test_a_fraction_of_an_epoch_is_rounded_as_by_the_trainer(epochs):
    trainer = SimpleNamespace(get_total_train_batch_size=lambda args: 1, get_sp_size=lambda: 1, num_examples=len)
    arguments = SimpleNamespace(max_steps=-1, num_train_epochs=epochs, gradient_accumulation_steps=1)
    for steps in 1, 7, 10, 50, 100:
        expected = transformers.Trainer.set_initial_training_values(trainer, arguments, range(steps))[-1]
        assert count_steps(settings(num_train_epochs=epochs), lambda epoch, steps=steps: steps) == expected
