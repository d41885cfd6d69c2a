"""Whole steps from XLA's GPU compiler, against sizes and products worked by hand."""

import json
import math
import re
import sys

import pytest

from tests.accelerators import models as m
from tests.accelerators.plans import (
    BF16_WEIGHTS,
    EIGHT_BITS,
    LORA,
    LORA_ON_ATTENTION,
    OFFLOADED,
    RECOMPUTED,
    mesh,
    plan,
)

TOKENS, LONG = 4096, 32_768
ACTIVATIONS = "activations and buffers"
WITHOUT_TRITON = [
    sys.executable,
    "-c",
    "import sys; sys.modules['jax_triton'] = None\nfrom easydel.infra.elarge_model.cli import main; sys.exit(main())",
]


def test_a_dense_step_is_fused_and_wastes_no_product():
    found = plan(m.DENSE, "h100:1")
    assert found["kernels"] == {"attention": ["triton"], "loss": ["triton"], "rms_norm": ["jax"]}
    assert not m.squares(found["text"], TOKENS)
    weights = m.ATTENTION_WEIGHTS + m.MLP_WEIGHTS + m.HEAD_WEIGHTS
    # Attention has two products forward, and seven in its two backward kernels. Blocks overhang the diagonal.
    attention = found["compiled_flops"] - 6 * weights * TOKENS
    assert 1 <= attention / (9 * m.causal_product(TOKENS)) < 1.05
    # A layer keeps its products in bf16. Twice that leaves room for one layer's working arrays and the logits.
    kept = 2 * TOKENS * m.LAYERS * (2 * m.MLP + 5 * m.WIDTH + 2 * m.KV_HEADS * m.DIM)
    assert kept / 2 < found["bytes_by_kind"][ACTIVATIONS] < 2 * kept
    assert (found["target"], found["host_bytes"]) == ("h100:1", 0)


@pytest.mark.slow
def test_an_embedding_step_gathers_vectors_and_no_tokens():
    method = "trainer.trainer_type=embedding", "trainer.max_negatives=2", "trainer.max_length=384"
    found = plan(m.DENSE, "h100:8", *method, *mesh(16, dp=8))
    assert found["kernels"]["attention"] == ["triton"] and found["tokens_per_step"] == 16 * 4 * 384
    gathered = [shape for _, shape in m.arrays("\n".join(m.instructions(found["text"], "all-gather")))]
    assert gathered and not any(384 in shape and m.WIDTH in shape for shape in gathered)


@pytest.mark.parametrize("triton", [True, False], ids=["triton", "no triton"])
def test_experts_multiply_only_their_own_rows(triton):
    options = {} if triton else {"command": WITHOUT_TRITON}
    found = plan(m.SPARSE, "h100:1", RECOMPUTED, *LORA_ON_ATTENTION, **options)
    assert found["kernels"]["grouped_matmul"] == ["triton" if triton else "batched"]
    assert found["kernels"]["attention"] == ["triton" if triton else "cudnn"]
    # With frozen weights: forward, forward again, and the input's gradient. Every expert on every row is 8 times that.
    needed = 6 * TOKENS * (m.ATTENTION_WEIGHTS + m.CHOSEN * m.ONE_EXPERT) + 9 * m.causal_product(TOKENS)
    assert 0.85 < found["compiled_flops"] / needed < 1.3
    rows = TOKENS * m.CHOSEN
    assert found["bytes_by_kind"][ACTIVATIONS] < 2 * rows * m.EXPERTS * m.EXPERT_MLP / 3


def test_tokens_travel_to_their_experts_in_bf16():
    found = plan(m.SPARSE, "h100:8", RECOMPUTED, *LORA, *mesh(8, ep=8))
    assert found["kernels"]["grouped_matmul"] == ["batched", "triton"]  # The first is for LoRA's rank.
    moved = m.arrays(
        "\n".join(m.instructions(found["text"], "all-gather", "reduce-scatter", "all-reduce", "all-to-all"))
    )
    assert {dtype for dtype, shape in moved if TOKENS in shape and m.WIDTH in shape} == {"bf16"}
    assert found["bytes_by_kind"]["frozen weights"] < 2 * m.EXPERTS * m.ONE_EXPERT / 4


@pytest.mark.parametrize(
    "sizes", [m.CAPPED, pytest.param(m.SUNK, marks=pytest.mark.slow)], ids=["a cap and heads of 512", "sinks"]
)
def test_long_rows_with_windows_by_layer_are_fused(sizes):
    found = plan(sizes, "h100:1", RECOMPUTED, f"trainer.max_length={LONG}")
    assert found["kernels"]["attention"] == ["triton"]
    assert not m.squares(found["text"], LONG)


def test_a_long_row_is_offloaded_and_meets_the_mlp_in_chunks():
    found = plan(
        m.DENSE, "h100:1", RECOMPUTED, OFFLOADED, *LORA, "quantization.model=nf4", f"trainer.max_length={LONG}"
    )
    assert found["host_bytes"] == pytest.approx(2 * m.LAYERS * LONG * m.WIDTH, rel=0.01)  # the layers' inputs
    assert not [shape for _, shape in m.arrays(found["text"]) if LONG in shape and m.MLP in shape]


def test_sp_is_a_ring_that_splits_weights_and_work_evenly():
    found = plan(m.DENSE, "h100:8", RECOMPUTED, f"trainer.max_length={LONG}", *mesh(1, sp=8))
    assert found["kernels"]["attention"] == ["ring", "triton"]
    assert m.instructions(found["text"], "collective-permute")
    assert not [shape for dtype, shape in m.arrays(found["text"]) if LONG in shape and m.DIM in shape]
    kinds = found["bytes_by_kind"]
    assert kinds["trained weights"] + kinds["optimizer state"] == pytest.approx(12 * found["parameters"] / 8, rel=0.01)
    # With recomputation attention has 11 products. All devices run this one program, so none has more work.
    others = LONG * (8 * (m.ATTENTION_WEIGHTS + m.MLP_WEIGHTS) + 6 * m.HEAD_WEIGHTS)
    assert 0.9 < 8 * found["compiled_flops"] / (others + 11 * m.causal_product(LONG)) < 1.1


def test_adamw_8bit_holds_six_bytes_for_a_weight():
    found = plan(m.DENSE, "a100:1", RECOMPUTED, BF16_WEIGHTS, EIGHT_BITS, "trainer.max_length=256")
    kinds, count = found["bytes_by_kind"], found["parameters"]
    assert kinds["trained weights"] == kinds["gradients"] == 2 * count
    assert 2 * count < kinds["optimizer state"] < 2.1 * count
    assert kinds[ACTIVATIONS] < 2 * count  # So the update makes no float32 copy of anything.


def test_float8_reaches_every_projection():
    text = plan(m.SPARSE | {"mlp_only_layers": [0, 1]}, "h200:1", "loader.dtype=fp8")["text"]
    narrow = {(dtype, shape[-2:]) for dtype, shape in m.arrays(text) if dtype.startswith("f8")}
    for side in m.MLP, m.EXPERT_MLP, m.KV_HEADS * m.DIM:
        assert narrow & {("f8e4m3fn", (m.WIDTH, side)), ("f8e4m3fn", (side, m.WIDTH))}
    assert ("f8e5m2", (TOKENS, m.WIDTH)) in narrow
    assert not [shape for _, shape in narrow if m.VOCABULARY in shape]


@pytest.mark.parametrize(("precision", "exact"), [("null", True), ("default", False)])
def test_float32_is_not_tf32_unless_asked(precision, exact):
    overrides = "loader.dtype=fp32", f"loader.precision={precision}", "trainer.optimizer=muon", "trainer.max_length=512"
    products = m.instructions(plan(m.DENSE | {"num_hidden_layers": 1}, "h100:1", *overrides)["text"], "dot")
    assert len(products) > 20
    assert {"operand_precision={highest,highest}" in line for line in products} == {exact}


def test_deterministic_leaves_no_atomic_sum():
    def atomic_sums(*overrides):
        text = plan(m.DENSE | {"num_hidden_layers": 1}, "h100:1", "trainer.max_length=512", *overrides)["text"]
        sums = [line for line in m.instructions(text, "scatter") if re.search(r"= \(?(f32|bf16)", line)]
        return [line for line in sums if "unique_indices=true" not in line]

    assert atomic_sums()  # the embedding's gradient
    assert not atomic_sums("trainer.deterministic=true")


@pytest.mark.slow
def test_blackwell_takes_the_same_kernels():
    found = plan(m.SPARSE, "b200:2", *mesh(2, fsdp=2))
    assert found["kernels"]["attention"] == found["kernels"]["grouped_matmul"] == ["triton"]


def test_a_divergence_from_a_teacher_needs_no_batch_of_logits(tmp_path):
    sizes = m.DENSE | {"num_hidden_layers": 1, "vocab_size": 151_936}
    (tmp_path / "config.json").write_text(json.dumps(sizes | {"vocab_size": 152_064}))
    found = plan(
        sizes, "h100:8", "trainer.trainer_type=gkd", f"teacher_model.name_or_path={tmp_path}", *mesh(8, fsdp=4, tp=2)
    )
    logits = 2 * TOKENS * 151_936 // 2  # A device has two rows, and half of the head.
    assert max(math.prod(shape) for _, shape in m.arrays(found["text"])) < logits / 3
