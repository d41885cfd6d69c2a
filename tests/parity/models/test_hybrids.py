"""The families with a gated delta net, a short convolution or Mamba-2."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.numpy import load_file, save_file

from easydel.inference import eSurge
from easydel.infra.factory import registry
from easydel.modules import load_model
from tests.models.adapters import adapted
from tests.parity.inference import test_engine
from tests.parity.models import suite
from tests.parity.models.test_decoders import TINY
from tests.parity.models.test_lora import check_saved, our_output

LINEAR, FULL = "linear_attention", "full_attention"
DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 6, "linear_key_head_dim": 7, "linear_value_head_dim": 5}
DELTA |= {"head_dim": 16, "layer_types": [LINEAR, FULL]}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 11}
QWEN_EXPERTS = DELTA | EXPERTS | {"shared_expert_intermediate_size": 13}
MAMBA = {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 7, "mamba_chunk_size": 16}
ATTENTION = ("num_attention_heads", "num_key_value_heads", "intermediate_size", "max_position_embeddings")


def long_text(config):
    """Rows of more than one chunk."""
    return suite.padded_text(config, length=37)


class Hybrid(suite.Case):
    def save(self, folder):
        """As transformers starts them, most heads forget in a token or two, and would hide a mistake in the state."""
        super().save(folder)
        tensors = load_file(folder / "model.safetensors")
        for name in (name for name in tensors if name.endswith("A_log")):
            tensors[name] = np.linspace(-4, 1, len(tensors[name]), dtype=np.float32)
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def hybrid(model_type, saved=None, published=None, without=(), **config):
    config = {key: value for key, value in (TINY | config).items() if key not in without}
    options = {"inputs": long_text, "prompts": suite.left_padded_text, "saved": saved or {}}
    return Hybrid(model_type, config, published=published or {}, **options)


FAMILIES = {
    "qwen3_5_text": hybrid("qwen3_5_text", {"layer_types": None, "full_attention_interval": 2}, **DELTA),
    "qwen3_5_moe_text": hybrid("qwen3_5_moe_text", without=["intermediate_size"], **QWEN_EXPERTS),
    "qwen3_next": hybrid("qwen3_next", **QWEN_EXPERTS, mlp_only_layers=[1], norm_topk_prob=False),
    "lfm2": hybrid(
        "lfm2",
        {"layer_types": None, "block_ff_dim": 48, "intermediate_size": None},
        {"full_attn_idxs": [2, 5, 8, 10, 12, 14], "num_hidden_layers": 16, "hidden_size": 2048},
        full_attn_idxs=[1],
        block_multiple_of=7,
    ),
    "lfm2_moe": hybrid(
        "lfm2_moe",
        published={"layer_types": ["conv", "conv", FULL, "conv"] * 6, "num_hidden_layers": 24},
        layer_types=[FULL, "conv"],
        num_dense_layers=1,
        routed_scaling_factor=1.5,
        **EXPERTS,
    ),
    "mamba2": hybrid("mamba2", without=ATTENTION, num_heads=4, head_dim=16, n_groups=2, state_size=7, chunk_size=16),
    "granitemoehybrid": hybrid(
        "granitemoehybrid",
        {"layer_types": ["mamba", "attention"]},
        {"layer_types": ([LINEAR] * 5 + [FULL] + [LINEAR] * 4) * 4, "num_hidden_layers": 40, "num_local_experts": 72},
        layer_types=[LINEAR, FULL],
        num_local_experts=6,
        shared_intermediate_size=13,
        embedding_multiplier=3.0,
        attention_multiplier=0.6,
        residual_multiplier=0.5,
        logits_scaling=2.0,
        **MAMBA,
    ),
    "nemotron_h": hybrid(
        "nemotron_h",
        {"layers_block_type": None, "hybrid_override_pattern": "ME*-", "num_hidden_layers": 4},
        {"hybrid_override_pattern": "M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-M*-M-M-M-M-ME"},
        without=["num_hidden_layers"],
        head_dim=6,
        mamba_num_heads=6,
        mamba_head_dim=5,
        n_groups=2,
        ssm_state_size=7,
        chunk_size=16,
        n_routed_experts=6,
        n_group=2,
        routed_scaling_factor=2.5,
        moe_intermediate_size=11,
        moe_shared_expert_intermediate_size=13,
    ),
    "falcon_h1": hybrid(
        "falcon_h1",
        mamba_d_ssm=20,
        mamba_rms_norm=True,
        embedding_multiplier=3.0,
        lm_head_multiplier=0.7,
        key_multiplier=1.6,
        attention_in_multiplier=0.8,
        attention_out_multiplier=1.2,
        ssm_in_multiplier=1.3,
        ssm_out_multiplier=0.6,
        mlp_multipliers=[1.4, 0.5],
        ssm_multipliers=[0.9, 1.1, 1.5, 1.7, 0.4],
        **MAMBA,
    ),
}


def variant(family, **config):
    return replace(FAMILIES[family], config=FAMILIES[family].config | config, saved={})


VARIANTS = {
    "qwen3_5_text-periodic": variant(
        "qwen3_5_text", num_hidden_layers=6, layer_types=[LINEAR, LINEAR, FULL] * 2, tie_word_embeddings=True
    ),
    "qwen3_5_text-classifier": replace(variant("qwen3_5_text"), auto="AutoModelForSequenceClassification"),
    "qwen3_next-biased": variant("qwen3_next", attention_bias=True, linear_conv_kernel_dim=2),
    "lfm2-biased": variant("lfm2", conv_bias=True, conv_L_cache=4, block_auto_adjust_ff_dim=False),
    "mamba2-limited": variant("mamba2", time_step_limit=[0.01, 0.03], use_bias=True, tie_word_embeddings=True),
    "granitemoehybrid-dense": variant("granitemoehybrid", num_local_experts=0, position_embedding_type="rope"),
    "nemotron_h-latent": variant("nemotron_h", moe_latent_size=9, mlp_bias=True, use_conv_bias=False),
    "falcon_h1-gate-first": variant("falcon_h1", mamba_norm_before_gate=False, mlp_bias=True, projectors_bias=True),
    "falcon_h1-no-norm": variant("falcon_h1", mamba_rms_norm=False, mamba_proj_bias=True),
}
BASES = {f"{name}-base": replace(case, auto="AutoModel", output="last_hidden_state") for name, case in FAMILIES.items()}

family = suite.each(FAMILIES, slow=("qwen3_5_moe_text", "qwen3_next", "lfm2_moe", "mamba2", "granitemoehybrid"))
other = suite.each(VARIANTS | BASES, slow=VARIANTS | BASES)


def test_outputs_and_gradients(family, tmp_path):
    suite.check_outputs_and_gradients(family, tmp_path)


def test_export(family, tmp_path):
    suite.check_export(family, tmp_path)


def test_greedy_tokens(family):
    suite.check_greedy_tokens(family, repetition_penalty=1.5, suppress_tokens=[0])


def test_other_heads_and_variants(other, tmp_path):
    suite.check_outputs(other)
    suite.check_export(other, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["", "nothing_saveable"])
@pytest.mark.parametrize("name", ["qwen3_5_text", "granitemoehybrid"])
def test_gradients_through_a_scan_of_layers(name, policy, tmp_path):
    """Published models are deep enough to be scanned, and the two layers of the other cases are not."""
    case = variant(name, num_hidden_layers=4, layer_types=[LINEAR, FULL] * 2)
    case.save(tmp_path)
    model = load_model(tmp_path, base_config={"gradient_checkpointing": policy})
    assert list(map(len, model.model.layers.spans)) == [2, 2]
    suite.check_outputs_and_gradients((case, tmp_path, case.load_reference(tmp_path), model), tmp_path / "gradients")


@pytest.mark.parametrize("case", suite.sampled(FAMILIES, ("qwen3_5_text",)))
def test_the_engine(case, tmp_path):
    """Prompts take several steps, and there are more of them than slots or pages, so states are used again."""
    _, _, reference, model = suite.made(case, tmp_path)
    prompts = [test_engine.ids(seed, length) for seed, length in enumerate((13, 22, 9, 1, 3, 2, 7))]
    expected = [test_engine.greedy(reference, input_ids=[prompt]) for prompt in prompts]
    test_engine.check(engine := eSurge(model, **test_engine.SMALL), prompts, expected)
    assert bool(engine.stats().preemptions) == (case.model_type != "mamba2")


@pytest.mark.slow
def test_experts_in_two_tensors_load_export_and_adapt(tmp_path):
    case, _, reference, _ = suite.made(FAMILIES["qwen3_5_moe_text"], tmp_path / "base")
    reference.save_pretrained(tmp_path / "base", save_original_format=False)
    assert "model.layers.0.mlp.experts.gate_up_proj" in load_file(tmp_path / "base" / "model.safetensors")
    model = load_model(tmp_path / "base")
    suite.check_outputs((case, tmp_path / "base", reference, model))
    suite.check_export((case, tmp_path / "base", reference, model), tmp_path / "same")
    check_saved(case, model := adapted(model), tmp_path, our_output(case, model, reference.config))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3_5_text", "lfm2", "falcon_h1"])
def test_bfloat16_is_as_close_as_in_transformers(name, tmp_path):
    _, _, reference, _ = suite.made(FAMILIES[name], tmp_path)
    inputs = suite.padded_text(reference.config, rows=1, length=60)
    with torch.no_grad():
        exact, theirs = (
            reference.to(t)(**suite.tensors(inputs)).logits.float() for t in (torch.float32, torch.bfloat16)
        )
    ours = load_model(tmp_path, dtype="bfloat16", param_dtype="bfloat16")(**inputs).logits
    assert np.linalg.norm(np.asarray(ours) - exact.numpy()) < 1.5 * np.linalg.norm(theirs - exact)


@pytest.mark.parametrize("name", FAMILIES)
def test_missing_keys_mean_what_they_mean_to_transformers(name):
    ours, theirs = registry.get_config(name), transformers.AutoConfig.for_model(name)
    assert ours().decoder_spec() == ours(**theirs.to_dict()).decoder_spec()
    assert ours.tie_word_embeddings == theirs.tie_word_embeddings
