"""Every decoder family, as a language model, a base model and a classifier."""

from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
import transformers
from flax import nnx
from safetensors.numpy import load_file, save_file

from easydel.infra.factory import registry
from easydel.modules import load_model
from tests.parity.models import suite

TINY = {
    "vocab_size": 67,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
AWKWARD = {"hidden_size": 36, "intermediate_size": 37, "num_attention_heads": 6, "num_hidden_layers": 3}
EXPERTS = {"moe_intermediate_size": 11, "n_routed_experts": 6, "num_experts_per_tok": 2, "routed_scaling_factor": 1.7}
LATENT = {"kv_lora_rank": 14, "qk_nope_head_dim": 2, "qk_rope_head_dim": 6, "v_head_dim": 7, "num_key_value_heads": 6}
ENDLESS = {"eos_token_id": None}  # for a random model that would stop before it has filled the engine's pages
SLIDING, FULL = "sliding_attention", "full_attention"
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}


def decoder(model_type, saved=None, without=(), **config):
    config = {key: value for key, value in (TINY | config).items() if key not in without}
    return suite.Case(model_type, config, prompts=suite.left_padded_text, saved=saved or {})


def awkward(model_type, saved=None, published=None, **config):
    return replace(decoder(model_type, saved, **AWKWARD | config), published=published or {})


def version_4(**rope):
    """Rotary settings as transformers 4 saves them."""
    return {"rope_parameters": None} | rope


FAMILIES = {
    "llama": decoder("llama", version_4(rope_scaling=LLAMA3), head_dim=16, attention_bias=True, mlp_bias=True),
    "mistral": decoder("mistral", sliding_window=5, rope_parameters={"rope_type": "linear", "factor": 3.0}),
    "qwen2": decoder("qwen2", {"layer_types": None}, **WINDOW, max_window_layers=1, tie_word_embeddings=True),
    "qwen3": decoder("qwen3", head_dim=16, rope_parameters=YARN),
    "smollm3": decoder("smollm3", {"layer_types": None, "no_rope_layers": None}, **WINDOW, no_rope_layer_interval=2),
    "granite": decoder(
        "granite", embedding_multiplier=3.0, attention_multiplier=0.6, residual_multiplier=0.5, logits_scaling=2.0
    ),
    "olmo2": decoder("olmo2", version_4(rope_theta=500.0)),
    "phi3": decoder("phi3", sliding_window=5, partial_rotary_factor=0.5),
    "gemma": decoder("gemma", {"hidden_act": "gelu"}, head_dim=16, num_key_value_heads=1),
    "gemma2": decoder(
        "gemma2",
        {"layer_types": None},
        head_dim=8,
        sliding_window=5,
        query_pre_attn_scalar=4,
        attn_logit_softcapping=1.5,
        final_logit_softcapping=2.0,
    ),
    "gemma3_text": decoder(
        "gemma3_text",
        version_4(rope_theta=900.0, rope_local_base_freq=30.0, rope_scaling={"rope_type": "linear", "factor": 2.0})
        | {"layer_types": None, "sliding_window_pattern": 2},
        head_dim=8,
        sliding_window=5,
        query_pre_attn_scalar=4,
    ),
    "gpt2": decoder("gpt2", without=("num_key_value_heads", "intermediate_size"), scale_attn_by_inverse_layer_idx=True),
    "gpt_neox": decoder("gpt_neox", version_4(rotary_pct=0.5, rotary_emb_base=300), without=("num_key_value_heads",)),
    "mixtral": decoder("mixtral", num_local_experts=4),
    "qwen3_moe": decoder(
        "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, decoder_sparse_step=2
    ),
    "deepseek_v3": decoder(
        "deepseek_v3",
        num_hidden_layers=3,
        num_key_value_heads=4,
        first_k_dense_replace=1,
        q_lora_rank=12,
        kv_lora_rank=10,
        qk_nope_head_dim=6,
        qk_rope_head_dim=4,
        v_head_dim=12,
        moe_intermediate_size=16,
        n_routed_experts=8,
        n_group=4,
        topk_group=2,
        num_experts_per_tok=3,
        rope_parameters=YARN | {"mscale": 1.0, "mscale_all_dim": 0.7},
    ),
    "gpt_oss": decoder(
        "gpt_oss", head_dim=8, sliding_window=5, num_local_experts=4, num_experts_per_tok=2, swiglu_limit=0.5
    ),
    "gemma4_text": awkward(
        "gemma4_text",
        {"per_layer_config": None, "global_head_dim": 16},
        {"num_hidden_layers": 35, "hidden_size": 1536, "intermediate_size": 6144, "num_key_value_heads": 1}
        | {"layer_types": ([SLIDING] * 4 + [FULL]) * 7, "num_kv_shared_layers": 20, "use_double_wide_mlp": True},
        num_hidden_layers=7,
        layer_types=[SLIDING, FULL, SLIDING, FULL, SLIDING, SLIDING, FULL],
        num_kv_shared_layers=3,
        use_double_wide_mlp=True,
        head_dim=10,
        global_head_dim=16,
        sliding_window=5,
        vocab_size_per_layer_input=67,
        hidden_size_per_layer_input=7,
        final_logit_softcapping=2.0,
    ),
    "gemma4_text-experts": awkward(
        "gemma4_text",
        published={"hidden_size": 2816, "intermediate_size": 2112, "num_attention_heads": 16, "num_key_value_heads": 8}
        | {"enable_moe_block": True, "num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704}
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 2, "hidden_size_per_layer_input": 0},
        head_dim=10,
        global_head_dim=16,
        sliding_window=5,
        attention_k_eq_v=True,
        num_global_key_value_heads=1,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=6,
        top_k_experts=2,
        moe_intermediate_size=11,
    ),
    "ministral3": awkward(
        "ministral3",
        head_dim=10,
        max_position_embeddings=16,
        rope_parameters=YARN | {"original_max_position_embeddings": 4, "llama_4_scaling_beta": 0.7, "rope_theta": 50.0},
    ),
    "olmo3": awkward(
        "olmo3", version_4(rope_theta=5e5, rope_scaling=YARN, layer_types=None), num_hidden_layers=4, sliding_window=5
    ),
    "glm4": awkward("glm4", head_dim=12),
    "glm4_moe": awkward(
        "glm4_moe",
        published={"head_dim": 128},
        **EXPERTS,
        **ENDLESS,
        head_dim=12,
        use_qk_norm=True,
        attention_bias=True,
    ),
    "glm4_moe_lite": awkward(
        "glm4_moe_lite", **EXPERTS, **LATENT, q_lora_rank=13, mlp_layer_types=["sparse", "dense", "sparse"]
    ),
    # transformers counts padding towards the position that sharpens attention, so these prompts have none.
    "llama4_text": replace(
        awkward(
            "llama4_text",
            version_4(rope_theta=500.0, rope_scaling=LLAMA3),
            head_dim=10,
            intermediate_size_mlp=41,
            num_local_experts=6,
            num_experts_per_tok=2,
            interleave_moe_layer_step=2,
            no_rope_layer_interval=3,
            attention_chunk_size=5,
            floor_scale=4,
            attn_scale=0.7,
        ),
        prompts=lambda config: suite.padded_text(config, rows=1),
    ),
    "qwen2_moe": awkward(
        "qwen2_moe",
        {"layer_types": None},
        **WINDOW,
        max_window_layers=2,
        mlp_only_layers=[0],
        num_experts=6,
        moe_intermediate_size=11,
        shared_expert_intermediate_size=19,
    ),
    "deepseek_v2": awkward(
        "deepseek_v2",
        published={"hidden_size": 2048, "intermediate_size": 10944, "num_hidden_layers": 27, "num_attention_heads": 16}
        | {"q_lora_rank": None, "moe_intermediate_size": 1408, "num_experts_per_tok": 6, "first_k_dense_replace": 1},
        **EXPERTS,
        **LATENT,
        q_lora_rank=None,
        first_k_dense_replace=1,
        topk_method="group_limited_greedy",
        n_group=2,
        topk_group=1,
        rope_parameters=YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
    ),
    "minimax_m2": awkward(
        "minimax_m2",
        version_4(rope_theta=500.0, partial_rotary_factor=None),
        **ENDLESS,
        head_dim=12,
        rotary_dim=6,
        num_local_experts=6,
        num_experts_per_tok=2,
    ),
    "cohere2": awkward(
        "cohere2", {"layer_types": None, "sliding_window_pattern": 2}, sliding_window=5, logit_scale=0.6
    ),
}
# These only recombine what the others have, so the quick tier compares just their outputs and exports.
RECOMBINED = ("olmo3", "glm4", "glm4_moe", "glm4_moe_lite", "qwen2_moe", "deepseek_v2", "minimax_m2", "cohere2")


def variant(family, **config):
    return replace(FAMILIES[family], config=FAMILIES[family].config | config, saved={})


VARIANTS = {
    "gpt_neox-sequential": variant(
        "gpt_neox", use_parallel_residual=False, attention_bias=False, tie_word_embeddings=True
    ),
    "gpt2-unscaled": variant("gpt2", scale_attn_weights=False, n_inner=20, tie_word_embeddings=False),
    "gemma3_text-listed": variant("gemma3_text", layer_types=["full_attention", "sliding_attention"]),
    "qwen3_moe-normalized": variant("qwen3_moe", **WINDOW, decoder_sparse_step=1, norm_topk_prob=True),
    "deepseek_v3-plain": variant("deepseek_v3", q_lora_rank=None, rope_interleave=False, norm_topk_prob=False),
    "deepseek_v2-greedy": variant("deepseek_v2", topk_method="greedy", q_lora_rank=13, mlp_bias=True),
    "llama4_text-unnormalized": variant("llama4_text", use_qk_norm=False, attention_chunk_size=None, moe_layers=[0]),
}
HEADS = {}
for name, case in FAMILIES.items():
    HEADS[f"{name}-base"] = replace(case, auto="AutoModel", output="last_hidden_state")
    if transformers.CONFIG_MAPPING[case.model_type] in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        labelled = case.config | {"num_labels": 3}
        HEADS[f"{name}-classifier"] = replace(case, auto="AutoModelForSequenceClassification", config=labelled)
# As transformers starts it, this one's gradients reach 28, and its own float32 is 3e-4 from its float64.
HEADS["gemma4_text-base"] = replace(
    HEADS["gemma4_text-base"], config=FAMILIES["gemma4_text"].config | {"initializer_range": 0.2}
)
# Families share the heads' code and differ in their names, so the quick tier runs a few and exports all.
QUICK_HEADS = ("llama-base", "llama-classifier", "gpt2-classifier", "gpt_neox-base", "mixtral-classifier")

family = suite.each(FAMILIES, slow=(*RECOMBINED, "gemma4_text-experts"))
quick = suite.each(
    VARIANTS | {name: HEADS[name] for name in QUICK_HEADS} | {name: FAMILIES[name] for name in RECOMBINED}
)
other = suite.each(VARIANTS | HEADS)


def test_outputs_and_gradients(family, tmp_path):
    suite.check_outputs_and_gradients(family, tmp_path)


def test_export(family, tmp_path):
    suite.check_export(family, tmp_path)


def test_greedy_tokens(family):
    # The penalty keeps a random model from repeating one token. transformers penalizes padding too, so it is banned.
    suite.check_greedy_tokens(family, repetition_penalty=1.5, suppress_tokens=[0])


def test_outputs_of_other_heads_and_variants(quick):
    suite.check_outputs(quick)


def test_export_of_other_heads_and_variants(other, tmp_path):
    suite.check_export(other, tmp_path)


@pytest.mark.slow
def test_gradients_of_other_heads_and_variants(other, tmp_path):
    suite.check_outputs_and_gradients(other, tmp_path)


@pytest.mark.parametrize("name", ["mixtral", "qwen3_moe", "gpt_oss", pytest.param("qwen2_moe", marks=pytest.mark.slow)])
def test_balancing_loss(name, tmp_path):
    FAMILIES[name].save(tmp_path)
    reference = FAMILIES[name].load_reference(tmp_path)
    inputs = suite.padded_text(reference.config)
    expected = reference(**suite.tensors(inputs), output_router_logits=True).aux_loss.item()
    model = load_model(tmp_path)
    np.testing.assert_allclose(model.features(**inputs).aux_loss, expected, atol=1e-5)
    assert model.aux_loss_coef == reference.config.router_aux_loss_coef


def test_gemma_4_keeps_the_key_weights_that_its_releases_hold_and_never_use(tmp_path):
    FAMILIES["gemma4_text"].save(tmp_path)
    tensors, lender = load_file(tmp_path / "model.safetensors"), "layers.3.self_attn."
    tensors |= {n.replace(".3.", ".6."): t for n, t in tensors.items() if lender + "k" in n or lender + "v" in n}
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})
    load_model(tmp_path).save_pretrained(tmp_path / "export")
    np.testing.assert_equal(load_file(tmp_path / "export" / "model.safetensors"), tensors)


@pytest.mark.parametrize("name", ["gemma3_text", "gemma4_text", "olmo3"])
def test_a_new_rotary_base_is_the_full_layers_alone(name):
    before = transformers.AutoConfig.for_model(name)
    exported = registry.get_config(name).with_overrides(before.to_dict(), {"rope_theta": 123.0}).exported()
    after, expected = type(before).from_dict(exported).rope_parameters, before.rope_parameters
    assert after == {SLIDING: expected[SLIDING], FULL: expected[FULL] | {"rope_theta": 123.0}}


@pytest.mark.parametrize(
    ("name", "values", "named"),
    [
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"num_kv_shared_layers": 27}, "num_kv_shared_layers"),
        ("gemma4_text", {"per_layer_config": {"05": {"sliding_window": 9}}}, "can't set sliding_window"),
        ("gemma4_text", {"enable_moe_block": True}, "top_k_experts"),
        ("llama4_text", {"layer_types": [SLIDING] * 48}, "chunked_attention"),
        ("llama4_text", {"no_rope_layers": [1]}, "no_rope_layers"),
        ("glm4_moe_lite", {"mlp_layer_types": ["dense"]}, "mlp_layer_types"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method"),
        ("glm4_moe", {"n_group": 0}, "n_group"),
        ("cohere2", {"sliding_window_pattern": None}, "sliding_window_pattern"),
        ("llama4_text", {"interleave_moe_layer_step": 0}, "interleave_moe_layer_step"),
        ("qwen3_next", {"decoder_sparse_step": 0}, "decoder_sparse_step"),
    ],
)
def test_a_config_that_we_cannot_honour_is_refused_by_name(name, values, named):
    with pytest.raises(ValueError, match=named):
        registry.get_config(name)(**values).decoder_spec()


def test_transformers_gives_our_logits_for_an_export_of_random_weights(tmp_path):
    FAMILIES["llama"].save(tmp_path)
    model = load_model(tmp_path, from_scratch=True, initializer_range=0.1, param_dtype="bfloat16")
    model.save_pretrained(tmp_path, max_shard_bytes=10_000)
    reference = FAMILIES["llama"].load_reference(tmp_path)
    assert reference.dtype == torch.bfloat16
    reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    suite.check_outputs((FAMILIES["llama"], tmp_path, reference, model))


@pytest.mark.parametrize("name", sorted({case.model_type for case in FAMILIES.values()}))
def test_missing_keys_mean_what_they_mean_to_transformers(name):
    ours = registry.get_config(name)
    assert ours().decoder_spec() == ours(**transformers.AutoConfig.for_model(name).to_dict()).decoder_spec()
    assert ours.tie_word_embeddings == transformers.AutoConfig.for_model(name).tie_word_embeddings


@pytest.mark.slow
def test_bfloat16_stays_close_and_has_finite_gradients(family):
    case, folder, reference, _ = family
    inputs = case.inputs(reference.config)
    graph, weights, rest = nnx.split(load_model(folder, dtype="bfloat16", param_dtype="bfloat16"), nnx.Param, ...)

    def loss(weights):
        logits = nnx.merge(graph, weights, rest)(**inputs).logits
        return (logits**2).mean(), logits

    gradients, logits = jax.jit(jax.grad(loss, has_aux=True))(weights)
    expected = reference(**suite.tensors(inputs)).logits.detach().numpy()
    assert np.median(np.abs(np.asarray(logits) - expected)) < 0.02
    assert all(np.isfinite(np.asarray(leaf, np.float32)).all() for leaf in jax.tree.leaves(gradients))
