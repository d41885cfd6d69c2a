"""Tokens that sequences have in common are computed once, with the results and gradients of the plain layout."""

from dataclasses import asdict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from easydel.modules import load_model, lora
from easydel.modules.families.llama import LlamaForCausalLM
from easydel.modules.layers.mlp import MLP
from easydel.trainers.data.batching.sharing import count_distinct, shared_prefixes
from easydel.trainers.methods.scoring import shared_rows
from tests.models import tiny, towers
from tests.models.short_conv import HybridForCausalLM
from tests.models.test_mixers import LATENT, SIZES

ROWS = {
    "input_ids": np.array(
        [
            [3, 9, 7, 5, 3, 9, 7, 8, 2, 3, 9, 4],
            [3, 9, 4, 6, 1, 6, 1, 0, 0, 0, 0, 0],
            [5, 5, 2, 8, 8, 1, 5, 5, 2, 8, 0, 0],
            [0] * 12,
        ]
    ),
    "segment_ids": np.array(
        [[1] * 4 + [2] * 5 + [3] * 3, [1] * 5 + [2] * 2 + [0] * 5, [1] * 6 + [2] * 4 + [0] * 2, [0] * 12]
    ),
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 8}
MAMBA = {"mamba_d_ssm": 16, "mamba_n_heads": 4, "mamba_d_head": 4, "mamba_d_state": 4}
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 4, "linear_value_head_dim": 4}
FAMILIES = {
    "llama": {},
    "mixtral": {"num_local_experts": 4, "sliding_window": 3},
    "gpt2": {"n_embd": 16, "n_head": 4, "n_layer": 2, "n_positions": 12},
    "deepseek_v3": LATENT | EXPERTS | {"num_key_value_heads": 4, "n_routed_experts": 4, "first_k_dense_replace": 1}
    | {"n_group": 1, "topk_group": 1},
    "qwen3_5_text": DELTA | {"head_dim": 16, "full_attention_interval": 2},
    "falcon_h1": MAMBA | {"head_dim": 4},
    "lfm2": {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "gemma4_text": {"num_hidden_layers": 3, "num_kv_shared_layers": 1, "head_dim": 4, "global_head_dim": 8}
    | {"layer_types": ["sliding_attention", "full_attention", "full_attention"], "sliding_window": 3}
    | {"hidden_size_per_layer_input": 4, "vocab_size_per_layer_input": tiny.VOCABULARY},
}  # fmt: skip


def build(folder, family, config=None, **options):
    settings = FAMILIES[family] | {"model_type": family, "architectures": None, "initializer_range": 0.3}
    return load_model(tiny.save(folder, **settings | (config or {})), from_scratch=True, **options)


def assert_same_as_plain(model, groups=None):
    graph, weights, rest = nnx.split(model, nnx.Param, ...)

    def run(inputs):
        def loss(weights):
            logits, balance = nnx.merge(graph, weights, rest)(**inputs)
            logits = jnp.where(ROWS["segment_ids"][..., None] > 0, logits, 0)
            # Copies of a token weigh differently.
            total = (jnp.sin(logits).mean(-1) * np.arange(1, 13)).mean() + (0 if balance is None else balance)
            return total, (logits, balance)

        program = jax.jit(jax.grad(loss, has_aux=True)).lower(weights)
        return jax.tree.leaves(program.compile({"xla_backend_optimization_level": 0})(weights))

    assert model.shares_prefixes(12)
    for shared, plain in zip(run(ROWS | shared_prefixes(**ROWS, width=15, groups=groups)), run(ROWS), strict=True):
        np.testing.assert_allclose(shared, plain, atol=2e-5)


def test_a_segment_shares_its_start_with_the_one_before():
    found = shared_prefixes(**ROWS, width=8)
    assert found["distinct"][0].tolist() == [0, 1, 2, 3, 7, 8, 11, 0]
    assert found["source"][0].tolist() == [0, 1, 2, 3, 0, 1, 2, 4, 5, 0, 1, 6]
    assert count_distinct(**ROWS).tolist() == [7, 7, 6, 0]
    assert count_distinct(**ROWS, groups=2).tolist() == [11, 6]
    with pytest.raises(ValueError, match="7 distinct tokens, too many for a width of 6"):
        shared_prefixes(**ROWS, width=6)


def test_projections_read_only_the_distinct_tokens(tmp_path):
    model = build(tmp_path, "llama")

    def products(inputs):
        text = jax.jit(lambda: model.features(**inputs).hidden).lower().as_text()
        return [line for line in text.splitlines() if "dot_general" in line and "x16xf32>, tensor<" in line]

    plain, shared = products(ROWS), products(ROWS | shared_prefixes(**ROWS, width=19, groups=1))
    assert len(plain) == len(shared) >= 6
    assert all("19x16xf32" in line for line in shared)


@pytest.mark.parametrize(
    "family",
    [pytest.param(name, marks=pytest.mark.heavy if name == "mixtral" else pytest.mark.slow) for name in FAMILIES],
)
def test_results_and_gradients_are_the_plain_ones(family, tmp_path):
    assert_same_as_plain(build(tmp_path, family), groups=None if family == "llama" else 2)


@pytest.mark.slow
def test_a_plug_ins_mixer_reads_whole_sequences():
    assert_same_as_plain(HybridForCausalLM.from_config(SIZES | {"num_hidden_layers": 4}), groups=2)


@pytest.mark.slow
def test_a_vision_language_model_shares_text(tmp_path):
    assert_same_as_plain(load_model(towers.describe(tmp_path, "llava"), from_scratch=True), groups=2)


@pytest.mark.slow
def test_with_an_adapter_recomputation_and_no_scan(tmp_path):
    model = build(tmp_path, "llama", base_config={"gradient_checkpointing": "nothing_saveable", "scan_layers": False})
    lora.add_lora(model, rank=2)
    nnx.update(model, jax.tree.map(lambda x: x + 0.05, nnx.state(model, nnx.Param)))
    assert_same_as_plain(model, groups=2)


def test_nothing_is_shared_where_a_sequences_length_changes_its_start(tmp_path):
    rope = {"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}, "max_position_embeddings": 4}
    model = build(tmp_path, "llama", rope)
    assert model.shares_prefixes(4)
    assert not model.shares_prefixes(5)
    model.model.add_noise(5.0)
    assert not model.shares_prefixes(4)


def test_a_plug_ins_own_features_or_feed_forward_block_get_plain_rows(tmp_path):
    class Wrapped(LlamaForCausalLM):
        def features(self, input_ids, segment_ids):
            return super().features(input_ids, segment_ids=segment_ids)

    class Pooled(LlamaForCausalLM):
        def __call__(self, input_ids, attention_mask=None, **inputs):
            return super().__call__(input_ids, attention_mask, **inputs).logits.mean(1, where=attention_mask)

    class Shifted(MLP):
        def __call__(self, x):
            return super().__call__(x + jnp.roll(x, 1, 1))

    batch, folder = ROWS | shared_prefixes(**ROWS, width=8), tiny.save(tmp_path)
    for cls in Wrapped, Pooled:
        assert shared_rows(cls.from_pretrained(folder, abstract=True), batch).keys() == ROWS.keys()
    model = load_model(folder, abstract=True)
    assert shared_rows(model, batch).keys() == batch.keys()
    layer = model.model.layers.runs[0]
    layer.mlp = Shifted(layer.mlp.spec, tiny.WIDTH, model.runtime)
    assert shared_rows(model, batch).keys() == ROWS.keys()


def test_attention_may_have_a_plug_ins_spec(tmp_path):
    model = load_model(tiny.save(tmp_path))
    mixer = model.model.layers.runs[0].mixer
    mixer.spec = type("Spec", (), asdict(mixer.spec))()
    batch = ROWS | shared_prefixes(**ROWS, width=8)
    assert jax.eval_shape(lambda: model.features(**batch).hidden).shape == (4, 12, tiny.WIDTH)
