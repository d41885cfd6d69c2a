import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from easydel.infra.elarge_model import load_settings
from easydel.infra.etils import EasyDeLOptimizers
from easydel.trainers import train
from easydel.trainers.data.length import count_steps
from easydel.trainers.step.optimizers import build_optimizer
from easydel.trainers.step.schedules import build_schedule
from tests.trainers import tiny

pytestmark = pytest.mark.heavy
NAMES = [optimizer.value for optimizer in EasyDeLOptimizers]


def settings(**trainer):
    return load_settings({"model": {"name_or_path": "any"}, "trainer": trainer}).trainer


def updates_of(trainer, weights, gradients, **metadata):
    """The last of the updates for a series of gradients."""
    state = nnx.State({"weight": nnx.Param(jnp.asarray(weights), **metadata)})
    optimizer = build_optimizer(trainer, lambda step: 0.1, state)

    def step(slots, gradient):
        updates, slots = optimizer.update(jax.tree.map(lambda _: gradient, state), slots, state)
        return slots, jax.tree.leaves(updates)[0]

    return np.asarray(jax.jit(lambda: jax.lax.scan(step, optimizer.init(state), gradients)[1][-1])())


@pytest.mark.parametrize("name", NAMES)
def test_stacked_layers_and_experts_are_separate_matrices(name):
    random = np.random.default_rng(0)
    # Sizes far apart, so that any statistic shared across the stack would show.
    sizes = np.array([[1, 100], [0.01, 5]], np.float32)[..., None, None]
    weights, gradients = random.normal(size=(2, 2, 6, 8)), random.normal(size=(3, 2, 2, 6, 8)) * sizes
    gradients[-1, 0, 1] *= 50
    trainer = settings(optimizer=name)
    stacked = updates_of(trainer, weights, gradients, kind="matrix", stacked=2)
    alone = updates_of(trainer, weights[1, 0], gradients[:, 1, 0], kind="matrix", stacked=0)
    np.testing.assert_allclose(stacked[1, 0], alone, rtol=1e-3, atol=1e-6)


def test_muon_orthogonalises_hidden_matrices_and_leaves_embeddings_to_adam():
    gradient = np.random.default_rng(0).normal(size=(1, 6, 8)) * np.logspace(0, -1, 6)[:, None]
    muon = settings(optimizer="muon")
    spread = np.linalg.svd(updates_of(muon, np.zeros((6, 8)), gradient, kind="matrix", stacked=0))[1]
    assert spread.max() / spread.min() < 2
    embedding = updates_of(muon, np.zeros((6, 8)), gradient, kind="embedding", stacked=0)
    np.testing.assert_allclose(embedding, -0.1 * np.sign(gradient[0]), rtol=1e-3)


def test_the_optimizers_own_products_follow_the_precision_that_jax_is_given():
    with jax.default_matmul_precision("highest"):
        state = nnx.State({"weight": nnx.Param(jnp.zeros((6, 8)), kind="matrix", stacked=0)})
        optimizer = build_optimizer(settings(optimizer="muon"), lambda step: 0.1, state)
        text = jax.jit(optimizer.update).lower(state, optimizer.init(state), state).as_text()
    assert text.count("dot_general") == text.count("[HIGHEST, HIGHEST]") > 0


@pytest.mark.parametrize(("kind", "update"), [("matrix", -0.05), ("embedding", -0.05), ("norm", 0), ("bias", 0)])
def test_weight_decay_skips_norms_and_biases(kind, update):
    result = updates_of(settings(weight_decay=0.5), np.ones(3), np.zeros((1, 3)), kind=kind, stacked=0)
    np.testing.assert_allclose(result, update)


@pytest.mark.parametrize(
    "name",
    ["adamw_8bit", *(pytest.param(name, marks=[pytest.mark.slow] * (name not in ("adamw", "muon"))) for name in NAMES)],
)
def test_each_optimizer_lowers_the_loss_and_resumes_exactly(tmp_path, llama, name):
    def run(folder, steps):
        trainer = {"optimizer": name, "max_training_steps": steps, "learning_rate": 2e-3}
        return train(tiny.config(tmp_path / folder, llama, trainer=trainer))

    whole = run("whole", 12)
    run("halves", 5)
    halves = run("halves", 12)
    losses = tiny.losses(whole.folder)
    assert losses[-1] < losses[0] - 0.3
    assert tiny.losses(halves.folder) == losses
    weights = [(result.folder / "export/model.safetensors").read_bytes() for result in (whole, halves)]
    assert weights[0] == weights[1]


@pytest.mark.parametrize(
    ("scheduler", "rates"),
    [
        ("none", [0, 0.5, 1, 1, 1, 1, 1]),
        ("linear", [0, 0.5, 1, 0.75, 0.5, 0.25, 0]),
        ("cosine", [0, 0.5, 1, 0.5 + math.sqrt(2) / 4, 0.5, 0.5 - math.sqrt(2) / 4, 0]),
    ],
)
@pytest.mark.parametrize("warmup", [{"warmup_steps": 2}, {"warmup_ratio": 0.3}])
def test_schedules_warm_up_from_zero_and_decay_to_zero(scheduler, rates, warmup):
    schedule = build_schedule(settings(scheduler=scheduler, learning_rate=1.0, **warmup), total_steps=6)
    np.testing.assert_allclose(schedule(jnp.arange(7)), rates, atol=1e-6)


def test_decay_can_end_above_zero():
    schedule = build_schedule(settings(scheduler="linear", learning_rate=1.0, learning_rate_end=0.5), total_steps=2)
    np.testing.assert_allclose(schedule(jnp.arange(3)), [1, 0.75, 0.5])


@pytest.mark.parametrize(
    ("limits", "steps"),
    [
        ({}, 4),
        ({"num_train_epochs": 3}, 15),
        ({"num_train_epochs": 0.01}, 1),
        ({"num_train_epochs": 1.5}, 7),
        ({"num_train_epochs": 1.5, "max_training_steps": 6}, 6),
        ({"max_training_steps": 100}, 100),
        ({"max_training_steps": 100, "num_train_epochs": 2}, 9),
        ({"max_training_steps": 7, "num_train_epochs": 2}, 7),
    ],
)
def test_a_run_ends_at_the_first_of_its_limits(limits, steps):
    assert count_steps(settings(**limits), lambda epoch: 4 + epoch) == steps
