"""Mixers and their states, and stacks whose layers alternate."""

import functools
import re
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from easydel.infra.base_module import Runtime
from easydel.modules import load_model
from easydel.modules.families.deepseek_v3 import DeepseekV3ForCausalLM
from easydel.modules.families.gemma2 import Gemma2ForCausalLM
from easydel.modules.families.llama import LlamaConfig, LlamaForCausalLM
from easydel.modules.layers import AttentionSpec, Stack, Where
from tests.models import tiny
from tests.models.short_conv import HybridForCausalLM

A, B = [3, 9, 27, 7, 21, 5, 30], [26, 4, 12, 8]
SIZES = {key: value for key, value in tiny.CONFIG.items() if key not in ("model_type", "architectures")}
SIZES |= {"initializer_range": 0.3}
LATENT = {"q_lora_rank": 6, "kv_lora_rank": 6, "qk_nope_head_dim": 4, "qk_rope_head_dim": 2, "v_head_dim": 3}


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    """The model, and its forward pass in float64 over the tensors that it exports."""
    model, folder = HybridForCausalLM.from_config(SIZES | {"num_hidden_layers": 8}), tmp_path_factory.mktemp("hybrid")
    model.save_pretrained(folder)
    return model, functools.partial(tiny.logits, weights=load_file(folder / "model.safetensors"))


def test_packed_documents_are_read_as_if_alone(hybrid):
    model, reference = hybrid
    logits = model([[0, *A, *B, 0]], segment_ids=[[0] + [1] * len(A) + [2] * len(B) + [0]]).logits
    np.testing.assert_allclose(np.asarray(logits)[0, 1:-1], np.vstack([reference(A), reference(B)]), atol=1e-4)


def test_packed_and_scanned_gradients_are_those_of_each_document_through_each_layer(hybrid):
    def gradient(model, ids, segments):
        graph, weights, rest = nnx.split(model, nnx.Param, ...)

        def loss(weights):
            logits = nnx.merge(graph, weights, rest)(ids, segment_ids=segments).logits
            return (jnp.sin(logits).mean(-1) * (np.array(segments) > 0)).sum()

        return jax.tree.leaves(
            jax.jit(jax.grad(loss)).lower(weights).compile({"xla_backend_optimization_level": 0})(weights)
        )

    unrolled = HybridForCausalLM.from_config(hybrid[0].config, base_config={"scan_layers": False})
    apart = gradient(unrolled, [A, [*B, 0, 0, 0]], [[1] * 7, [1] * 4 + [0] * 3])
    for ours, expected in zip(gradient(hybrid[0], [A + B], [[1] * 7 + [2] * 4]), apart, strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4)


def test_generation_follows_the_full_forward_pass(hybrid):
    model, reference = hybrid
    new = model.generate([A, [B[0]] + [0] * 6], [[1] * 7, [1] + [0] * 6], max_new_tokens=6)[:, 7:].tolist()
    for prompt, tokens in zip((A, B[:1]), new, strict=True):
        assert reference(prompt + tokens)[len(prompt) - 1 : -1].argmax(-1).tolist() == tokens


def ragged(model, rows, calls, state=None):
    """Each row's logits, from calls that each read `counts` more of its tokens. Padding is no valid id."""
    state, held, logits = state or model.new_state(len(rows), 8), np.zeros(len(rows), int), [[] for _ in rows]
    for counts in calls:
        ids = [
            (row[start : start + count] + [-1] * 3)[:3] for row, start, count in zip(rows, held, counts, strict=True)
        ]
        features, state = model.extend(ids, state, Where.after(held, counts, 3))
        for found, new, count in zip(logits, np.asarray(features.logits()), counts, strict=True):
            found.extend(new[:count])
        held += counts
    return logits, state


def test_sequences_extend_at_their_own_pace_and_a_row_can_be_used_again(hybrid):
    model, reference = hybrid
    first, state = ragged(model, (A, B), [(3, 1), (1, 0), (0, 2), (3, 1)])
    second, _ = ragged(model, (B, A), [(1, 3), (3, 3), (0, 1)], state)
    for logits, ids in zip(first + second, (A, B, B, A), strict=True):
        np.testing.assert_allclose(logits, reference(ids), atol=1e-4)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        (Gemma2ForCausalLM, {"sliding_window": 2, "head_dim": 4, "num_key_value_heads": 1}),
        (DeepseekV3ForCausalLM, LATENT),
    ],
)
def test_windows_and_latent_attention_extend_too(family, options):
    model = family.from_config(SIZES | options)
    whole = np.asarray(model([A, [*B, 0, 0, 0]]).logits)
    (a, b), _ = ragged(model, (A, B), [(3, 1), (1, 2), (3, 1)])
    np.testing.assert_allclose(a + b, np.vstack([whole[0], whole[1, :4]]), atol=1e-4)


@pytest.mark.parametrize("rows", [1, 3])
def test_extending_copies_no_cache(rows):
    model, capacity = LlamaForCausalLM.from_config(SIZES | {"head_dim": 64}), 1024
    where = Where.after(np.arange(rows), np.ones(rows), 1)
    step = jax.jit(type(model).extend, donate_argnums=2)
    program = step.lower(model, np.ones((rows, 1), int), model.new_state(rows, capacity), where).compile()
    assert program.memory_analysis().temp_size_in_bytes < rows * tiny.KV_HEADS * capacity * 64 * 4 / 2


def test_a_state_needs_an_offset(hybrid):
    with pytest.raises(ValueError, match="pass both"):
        hybrid[0].extend([A], hybrid[0].new_state(1, 8), Where(np.arange(7)[None]))


def test_a_block_that_is_only_called_as_attention_is_still_generates():
    class Wrapper(nnx.Module):
        def __init__(self, inner):
            self.inner = inner

        def __call__(self, x, scope, *, angles, cache, gain):
            return self.inner(x, scope, angles=angles, cache=cache, gain=gain)

    @dataclass(frozen=True)
    class WrapperSpec(AttentionSpec):
        def build(self, width, runtime):
            return Wrapper(super().build(width, runtime))

    class Config(LlamaConfig):
        def attention_spec(self):
            return WrapperSpec(**vars(super().attention_spec()))

    class Model(LlamaForCausalLM):
        config_class = Config

    model = Model.from_config(SIZES)
    ids = model.generate([B], max_new_tokens=5)
    assert np.asarray(model(ids).logits)[0, 3:-1].argmax(-1).tolist() == ids[0, 4:].tolist()


def test_a_mixer_counts_its_own_flops(hybrid):
    mlp, conv, attention, head = 3 * 16 * 24, 16 * 16, 2 * 16 * 16 + 2 * 16 * 8, 37 * 16
    weights, mixing = 2 * (8 * mlp + 6 * conv + 2 * attention + head), 6 * 2 * 3 * 16 + 2 * 2 * 2 * 16 * 5
    assert hybrid[0].row_flops(10) == (10 * (weights + mixing), 20 * (weights + mixing))


def test_48_layers_that_alternate_three_to_one_are_one_scan(tmp_path):
    experts = {"decoder_sparse_step": 4, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
    folder = tiny.save(tmp_path, model_type="qwen3_moe", architectures=None, num_hidden_layers=48, **experts)
    hybrid = HybridForCausalLM.from_config(SIZES | {"num_hidden_layers": 48})
    for model in (hybrid, load_model(folder, "causal_lm", abstract=True)):
        program = jax.make_jaxpr(lambda model: model(np.array([A])))(model)
        assert [eqn.params["length"] for eqn in program.eqns if eqn.primitive.name == "scan"] == [12]
        assert re.findall(r"length=(\d+)", str(program)).count("12") == 1


class Tag(nnx.Module):
    def __init__(self, kind):
        self.kind = kind

    def __call__(self, x, *, number):
        return 2 * x + ord(self.kind) + number, x[0, 0]


@pytest.mark.parametrize(
    ("kinds", "scans"),
    [("aaaa", [4]), ("aaabbbb", [3, 4]), ("cababab", [3]), ("aabaabaaba", [3]), ("aaaaabaaaaa", [5, 5]), ("abc", [])],
)
def test_layers_run_in_order_however_they_are_grouped(kinds, scans):
    stack, own = Stack(kinds, Tag, Runtime()), [{"number": index} for index in range(len(kinds))]
    expected = [0]
    for index, kind in enumerate(kinds):
        expected.append(2 * expected[-1] + ord(kind) + index)
    run, x = functools.partial(stack, per_layer=own), jnp.zeros((1, 1))
    assert [eqn.params["length"] for eqn in jax.make_jaxpr(run)(x).eqns if eqn.primitive.name == "scan"] == scans
    y, inputs = jax.jit(run)(x)
    assert [*inputs, y[0, 0]] == expected
