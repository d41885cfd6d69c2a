"""What saves memory on long rows changes no result."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from easydel.modules import load_model, lora
from easydel.modules.layers import chunks
from tests.models import tiny

pytestmark = pytest.mark.heavy
IDS = np.random.default_rng(0).integers(0, tiny.VOCABULARY, (2, 22))
SEGMENTS = np.repeat([[1, 2, 0], [1, 1, 1]], [9, 10, 3], 1)
EXPERTS = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
RECOMPUTED = {"gradient_checkpointing": "nothing_saveable"}


def loss_of(folder, values, sharding=None, adapt=None, **config):
    folder = tiny.save(folder, initializer_range=0.3, **config)
    model = load_model(folder, from_scratch=True, base_config=values, sharding=sharding)
    if adapt:
        adapt(model)
    graph, weights, rest = nnx.split(model, nnx.Param, ...)

    def loss(weights):
        output = nnx.merge(graph, weights, jax.tree.map(jnp.copy, rest), copy=True)(IDS, segment_ids=SEGMENTS)
        return (jnp.sin(output.logits) * (SEGMENTS > 0)[..., None]).mean() + (output.aux_loss if config else 0)

    return loss, weights


def gradients(*arguments, **options):
    loss, weights = loss_of(*arguments, **options)
    jax.clear_caches()  # A layer that is already traced doesn't see another chunk length.
    traced = jax.jit(jax.value_and_grad(loss)).trace(weights)
    return jax.tree.leaves(traced.lower().compile()(weights)), str(traced.jaxpr)


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize("config", [{}, EXPERTS], ids=["dense", "experts"])
def test_the_mlp_in_uneven_chunks(tmp_path, monkeypatch, config):
    expected, whole = gradients(tmp_path, RECOMPUTED, **config)
    monkeypatch.setattr(chunks, "LONGEST", 6)
    found, chunked = gradients(tmp_path, RECOMPUTED, **config)
    assert_same(found, expected)
    inner = f"[{IDS.size * config.get('num_experts_per_tok', 1)},{tiny.HIDDEN}]"
    assert inner in whole and inner not in chunked


def test_a_chunk_drops_the_same_values_when_it_is_computed_again(tmp_path, monkeypatch):
    def adapt(model):
        lora.add_lora(model, rank=2, dropout=0.5, target_modules=["up_proj"])
        model.train()

    monkeypatch.setattr(chunks, "LONGEST", 6)
    jax.clear_caches()
    loss, weights = loss_of(tmp_path, RECOMPUTED, adapt=adapt)
    weights = jax.tree.map(lambda weight: jnp.where(weight == 0, 0.3, weight), weights)
    both = jax.jit(jax.value_and_grad(loss))
    gradient = both(weights)[1]
    up, down = (both(jax.tree.map(lambda w, g, h=h: w + h * g, weights, gradient))[0] for h in (0.01, -0.01))
    np.testing.assert_allclose((up - down) / 0.02, sum((g**2).sum() for g in jax.tree.leaves(gradient)), rtol=2e-3)


@pytest.mark.parametrize("values", [{}, RECOMPUTED], ids=["products kept", "recomputed"])
def test_offloaded_activations(tmp_path, values):
    found, program = gradients(tmp_path, values | {"offload_activations": True})
    assert_same(found, gradients(tmp_path, values)[0])
    assert "<host>" in program
