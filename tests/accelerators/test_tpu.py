"""Whole steps from the TPU compiler."""

import subprocess
import sys

import pytest

from tests.accelerators import models as m
from tests.accelerators.plans import RECOMPUTED, ROOT, mesh, needs_libtpu, plan, run

pytestmark = needs_libtpu

TOKENS, LONG = 2048, 32_768
ACTIVATIONS = "activations and buffers"
# This compiler's time grows with the sizes of the products.
WIDTH, MLP = 256, 384
NARROW = {"hidden_size": WIDTH, "intermediate_size": MLP, "num_attention_heads": 2, "vocab_size": 512}


def kernel_calls(text):
    return [line for line in m.instructions(text, "custom-call") if "tpu_custom_call" in line]


def test_a_dense_step_is_fused_and_sharded():
    found = plan(m.DENSE | NARROW, "v6e:2x2", f"trainer.max_length={TOKENS}", *mesh(4, fsdp=4))
    assert found["kernels"] == {"attention": ["splash"], "loss": ["jax"], "rms_norm": ["jax"]}
    assert len(kernel_calls(found["text"])) == 3  # One forward pass, and two kernels backward.
    assert not m.squares(found["text"], TOKENS)
    kinds = found["bytes_by_kind"]
    assert kinds["trained weights"] + kinds["optimizer state"] == pytest.approx(12 * found["parameters"] / 4, rel=0.01)
    # A layer keeps its products in bf16. Twice that leaves room for one layer's working arrays and the logits.
    assert kinds[ACTIVATIONS] < 2 * 2 * TOKENS * m.LAYERS * (2 * MLP + 7 * WIDTH)
    assert found["compiled_flops"] is None


def test_experts_multiply_only_their_own_rows():
    sizes = m.SPARSE | NARROW | {"moe_intermediate_size": 128, "num_experts_per_tok": 2}
    found = plan(sizes, "v6e:2x2", "trainer.max_length=512", *mesh(4, ep=4))
    assert found["kernels"]["grouped_matmul"] == ["megablox"]
    # Three projections, each forward and for two gradients.
    assert len([line for line in kernel_calls(found["text"]) if "kernel.grouped_matmul" in line]) == 9
    # If every row met each of the device's experts, the layers would keep this much for gate and up alone.
    assert found["bytes_by_kind"][ACTIVATIONS] < 2 * m.LAYERS * (4 * 512 * 2) * (m.EXPERTS // 4) * 2 * 128


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [m.CAPPED, m.SUNK], ids=["a cap and heads of 512", "sinks"])
def test_long_rows_with_windows_by_layer_are_fused(sizes):
    found = plan(sizes | NARROW, "v6e:1x1", RECOMPUTED, f"trainer.max_length={LONG}")
    assert found["kernels"]["attention"] == ["pallas"]
    assert not m.squares(found["text"], LONG)


@pytest.mark.slow
def test_sp_is_a_ring():
    found = plan(m.DENSE | NARROW, "v6e:2x2", RECOMPUTED, f"trainer.max_length={LONG}", *mesh(1, sp=4))
    assert found["kernels"]["attention"] == ["pallas", "ring"]
    assert not [shape for _, shape in m.arrays(found["text"]) if LONG in shape and m.DIM in shape]
    assert found["bytes_by_kind"]["trained weights"] == pytest.approx(found["parameters"], rel=0.01)


def test_a_step_that_does_not_fit_is_reported_with_its_size():
    sizes = m.DENSE | {"num_hidden_layers": 160}
    done = run(sizes, "--target", "v5e:1x1", "trainer.max_length=256")
    assert done.returncode == 1 and "The TPU compiler refuses this step" in done.stdout, done.stderr
    memory = next(line for line in done.stdout.splitlines() if line.startswith("Memory per device"))
    assert float(memory.split()[-2]) * 1e9 >= 12 * 40 * (m.ATTENTION_WEIGHTS + m.MLP_WEIGHTS)


def test_any_tp_builds_its_mesh_on_a_pod():
    script = """
from easydel.infra.base_module.parallel.mesh import build_mesh
from easydel.trainers.plan.target import find_target

for pod in "v5e:8x8", "v6e:4x8", "v5p:4x4x4":
    devices = find_target(pod).devices
    for tp in 2, 4, 8, 16, 32:
        mesh = build_mesh({"axis_dims": (1, -1, 1, tp, 1)}, devices=devices)
        assert mesh.shape["tp"] == tp and set(mesh.devices.flat) == set(devices), (pod, tp)
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
