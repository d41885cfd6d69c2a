import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from easydel.infra.etils import AVAILABLE_GRADIENT_CHECKPOINT_TARGETS
from easydel.modules import load_model
from easydel.modules.families.gpt2 import GPT2LMHeadModel
from easydel.modules.families.mixtral import MixtralForCausalLM
from tests.models import tiny

A, B = [3, 9, 27, 7, 21], [26, 4, 12]
GPT2 = {"vocab_size": 37, "n_embd": 16, "n_head": 2, "n_layer": 2, "n_positions": 16, "initializer_range": 0.3}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize("scan", [True, False])
def test_packed_documents_are_read_as_if_alone(folder, scan):
    model = load_model(folder, base_config={"scan_layers": scan})
    logits = model([[0, *A, *B, 0]], segment_ids=[[0, 1, 1, 1, 1, 1, 2, 2, 2, 0]]).logits
    np.testing.assert_allclose(np.asarray(logits)[0, 1:-1], np.vstack([tiny.logits(A), tiny.logits(B)]), atol=1e-4)


def test_learned_positions_restart_in_each_document():
    model = GPT2LMHeadModel.from_config(GPT2)
    logits = np.asarray(model([A + B, B + A], segment_ids=[[1] * 5 + [2] * 3, [1] * 3 + [2] * 5]).logits)
    np.testing.assert_allclose(logits[0], np.roll(logits[1], 5, 0), atol=1e-5)
    with pytest.raises(ValueError, match="16 positions, too few for 20 tokens"):
        model([A * 4])


def test_features_of_embeddings_make_the_logits(folder):
    embeddings = tiny.WEIGHTS["model.embed_tokens.weight"][A][None]
    features = load_model(folder).features(inputs_embeds=embeddings, position_ids=[range(7, 12)])
    np.testing.assert_allclose(np.dot(features.hidden, np.transpose(features.weight))[0], tiny.logits(A), atol=1e-4)


def test_bfloat16_is_close(folder):
    logits = load_model(folder, dtype="bfloat16")([A]).logits
    assert logits.dtype == np.float32
    assert 1e-3 < np.abs(np.asarray(logits)[0] - tiny.logits(A)).max() < 0.2


def test_float32_has_nothing_narrower(folder):
    program = str(jax.make_jaxpr(lambda model: model(np.array([A])))(load_model(folder)))
    assert "f32[" in program and "f16[" not in program


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": A}, r"shape \[batch, length\]"),
        ({"input_ids": [A], "attention_mask": [B]}, "attention_mask has shape"),
        ({}, "either input_ids or inputs_embeds"),
    ],
)
def test_bad_inputs(folder, inputs, message):
    with pytest.raises(ValueError, match=message):
        load_model(folder)(**inputs)


def test_dropout_is_on_only_in_training_and_follows_the_seed():
    model = GPT2LMHeadModel.from_config(GPT2)
    model.train()
    draws = []
    for seed in (1, None, 1):
        if seed:
            nnx.reseed(model, dropout=seed)
        draws.append(np.asarray(model([A]).logits))
    assert (draws[0] == draws[2]).all() and (draws[0] != draws[1]).all()
    nnx.reseed(model, dropout=1)
    np.testing.assert_allclose(model.features([A]).logits(), draws[0], atol=1e-5)
    model.eval()
    assert "random_bits" not in str(jax.make_jaxpr(lambda model: model(np.array([A])))(model))


def test_attention_with_dropout_has_the_same_mask(folder):
    model = load_model(folder, attention_dropout=1e-12)
    model.train()
    logits = model([[0, *A, *B]], segment_ids=[[0, 1, 1, 1, 1, 1, 2, 2, 2]]).logits
    np.testing.assert_allclose(np.asarray(logits)[0, 1:], np.vstack([tiny.logits(A), tiny.logits(B)]), atol=1e-4)


def experts(count):
    return MixtralForCausalLM.from_config(tiny.CONFIG | {"model_type": "mixtral", "num_local_experts": count})


def test_the_targets_are_the_names_that_layers_tag():
    program = str(jax.make_jaxpr(lambda model: model(np.array([A])))(experts(4)))
    tagged = {part.split("]")[0] for part in program.split("name[name=")[1:]}
    assert tagged == set(AVAILABLE_GRADIENT_CHECKPOINT_TARGETS.__args__)


def test_an_even_router_has_the_least_balancing_loss():
    model = experts(4)
    router = model.model.layers.runs[0].mlp.gate.weight
    router.set_value(jnp.zeros(router.shape))
    # Each expert has probability 1/4 and two are chosen: 4 * (2 * 1/4).
    assert model([A], attention_mask=[[1, 1, 1, 0, 0]]).aux_loss == pytest.approx(2)


@pytest.mark.parametrize("dtype", ["bfloat16", pytest.param("float16", marks=pytest.mark.slow)])
def test_16_bit_gradients_are_close_to_float32(dtype):
    def gradient(dtype):
        model = GPT2LMHeadModel.from_config(GPT2 | {"n_layer": 1}, dtype=dtype)
        model.train()
        graph, weights, rest = nnx.split(model, nnx.Param, ...)
        loss = jax.grad(lambda weights: jnp.sin(nnx.merge(graph, weights, rest, copy=True)([A, A]).logits).sum())
        program = jax.jit(loss).lower(weights).compile({"xla_backend_optimization_level": 0})
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(program(weights))])

    narrow, wide = gradient(dtype), gradient("float32")
    assert 0 < np.linalg.norm(narrow - wide) < 0.1 * np.linalg.norm(wide)
