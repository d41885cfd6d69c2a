"""Published quantized checkpoints through XLA's GPU compiler."""

import pytest

from tests.accelerators.plans import LORA, RECOMPUTED, plan

GPT_OSS_20B = {
    "model_type": "gpt_oss",
    "num_hidden_layers": 24,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "sliding_window": 128,
    "vocab_size": 201_088,
    "tie_word_embeddings": False,
    "quantization_config": {
        "quant_method": "mxfp4",
        "modules_to_not_convert": [
            "model.layers.*.self_attn",
            "model.layers.*.mlp.router",
            "model.embed_tokens",
            "lm_head",
        ],
    },
}


def test_lora_on_gpt_oss_20b_fits_in_24_gb():
    found = plan(GPT_OSS_20B, "h100:1", RECOMPUTED, *LORA)
    experts = 24 * 32 * 3 * 2880**2
    assert found["parameters"] - found["trained_parameters"] == pytest.approx(20.91e9, rel=1e-3)
    others = found["parameters"] - found["trained_parameters"] - experts
    assert found["bytes_by_kind"]["frozen weights"] == pytest.approx(experts * 4.25 / 8 + 2 * others, rel=1e-3)
    assert found["bytes_per_device"] <= 24e9
