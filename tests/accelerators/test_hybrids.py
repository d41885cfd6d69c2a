"""Whole steps of models with recurrent layers, through the GPU compiler and for a TPU."""

import sys

import pytest

from easydel.trainers.plan.program import kernels_in
from tests.accelerators import models as m
from tests.accelerators.plans import RECOMPUTED, mesh, needs_libtpu, plan, run

TWO_LAYERS = m.DENSE | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
MAMBA = {"model_type": "granitemoehybrid", "num_local_experts": 0, "mamba_n_heads": 32, "mamba_d_state": 128}
HYBRIDS = {"gated_delta_rule": TWO_LAYERS | {"model_type": "qwen3_5_text"}, "mamba2_scan": TWO_LAYERS | MAMBA}
each = pytest.mark.parametrize("operation", HYBRIDS)


@each
def test_a_long_row_compiles_for_an_h100_in_little_memory(operation):
    length = 32_768
    found = plan(HYBRIDS[operation], "h100:1", RECOMPUTED, f"trainer.max_length={length}")
    assert found["kernels"][operation] == ["chunked"]
    assert not m.squares(found["text"], length)
    # A float32 state for each token would take 34 GB in Mamba-2, and twice that in the delta net.
    assert found["bytes_by_kind"]["activations and buffers"] < length * 32 * 128 * 64 * 4 / 4


@each
def test_a_step_lowers_for_tpus(operation):
    done = run(
        HYBRIDS[operation], *mesh(2, fsdp=2, tp=2), command=[sys.executable, "-m", "tests.accelerators.lower_for_tpu"]
    )
    assert done.returncode == 0, done.stderr
    assert kernels_in(done.stdout)[operation] == ["chunked"]


@needs_libtpu
@each
def test_a_step_compiles_for_tpus(operation):
    assert plan(HYBRIDS[operation], "v6e:2x2", *mesh(4, fsdp=4))["kernels"][operation] == ["chunked"]
