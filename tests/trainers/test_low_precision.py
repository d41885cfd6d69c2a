"""`adamw_8bit` and `loader.dtype: fp8`, against float64 Adam and against float32 training."""

import functools
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from easydel.trainers import train
from easydel.trainers.step.adam_8bit import scale_by_adam_8bit
from tests.trainers import tiny


def adam(gradients, b1=0.9, b2=0.999):
    """The direction at every step, in float64."""
    mu = nu = 0
    for step, gradient in enumerate(gradients.astype(float), 1):
        mu, nu = b1 * mu + (1 - b1) * gradient, b2 * nu + (1 - b2) * gradient**2
        yield mu / (1 - b1**step) / (np.sqrt(nu / (1 - b2**step)) + 1e-8)


def both(gradients):
    optimizer, gradients = scale_by_adam_8bit(), np.float32(gradients)

    def step(state, gradient):
        directions, state = optimizer.update({"w": gradient}, state)
        return state, directions["w"]

    state, found = jax.lax.scan(step, optimizer.init({"w": jnp.asarray(gradients[0])}), gradients)
    return np.asarray(found), np.stack(list(adam(gradients))), state


@pytest.mark.parametrize("shape", [(), (5,), (3, 300), (2, 2, 512)])
def test_directions_follow_adam_in_two_bytes_a_weight(shape):
    random = np.random.default_rng(0)
    sizes = 10 ** random.uniform(-1, 0, shape) * 1e-4
    found, expected, state = both(sizes * random.normal(0.3, 1, (100, *shape)))
    np.testing.assert_allclose(found[0], expected[0], rtol=1e-4)
    assert np.linalg.norm(found - expected) < 0.08 * np.linalg.norm(expected)
    assert (state.mu["w"].dtype, state.nu["w"].dtype) == (np.int8, np.uint8)


def test_the_second_moment_decays_though_a_step_is_less_than_a_code():
    """Rounding to the nearest code would leave it where it was, and the last directions 3 times too small."""
    found, expected, _ = both(np.repeat([1, 0.1], [500, 2500])[:, None] * np.linspace(0.5, 1, 1024))
    assert found[-1].mean() == pytest.approx(expected[-1].mean(), rel=0.03)


def test_an_outlier_gives_its_neighbours_no_large_step_and_zeros_stay_still():
    gradients = np.random.default_rng(0).normal(size=(200, 3, 256))
    gradients[:, 0, 0] *= 1e6
    gradients[100:, 1] = gradients[:, 2] = 0
    found, expected, _ = both(gradients)
    assert abs(found).max() < 1.5 * abs(expected).max() and not found[:, 2].any()


SETTINGS = {
    "float32": {},
    "adamw_8bit": {"loader": {"param_dtype": "bf16"}, "optimizer": "adamw_8bit"},
    "fp8": {"loader": {"dtype": "fp8"}},
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Trains a byte-level Llama on the English of Python's own help."""
    root = tmp_path_factory.mktemp("runs")
    model = tiny.write_model(root / "model", hidden_size=64, intermediate_size=192)
    text = " ".join(" ".join(topics.values()).split())
    rows = [{"text": text[start : start + 63]} for start in range(0, 63 * 2000, 63)]

    def run(name, folder, steps=200):
        trainer = {"total_batch_size": 8, "max_length": 64, "max_training_steps": steps, "learning_rate": 2e-3}
        trainer |= SETTINGS[name]
        sections = {"loader": trainer.pop("loader", {}), "mixture": {"eval_fraction": 256}, "trainer": trainer}
        return train(tiny.config(root / name / folder, model, rows, **sections)).folder

    return functools.cache(run)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw_8bit", "fp8"])
def test_200_steps_end_within_two_percent_of_float32(run, name):
    (start, end), (_, found) = (
        [line["eval_loss"] for line in tiny.metrics(run(one, "whole"), "eval_loss")] for one in ("float32", name)
    )
    assert end < 0.8 * start
    assert found == pytest.approx(end, rel=0.02) and found != end


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw_8bit", "fp8"])
def test_a_resume_is_exact(run, name):
    run(name, "halves", 77)
    whole, halves = run(name, "whole"), run(name, "halves")
    assert tiny.losses(halves) == tiny.losses(whole)
    assert len({(folder / "export/model.safetensors").read_bytes() for folder in (whole, halves)}) == 1
