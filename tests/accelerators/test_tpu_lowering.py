"""Whole steps, lowered for a TPU. This needs no libtpu: it checks the kernels' choice and blocks, and not memory."""

import sys

import pytest

from easydel.trainers.plan.program import kernels_in
from tests.accelerators import models as m
from tests.accelerators.plans import RECOMPUTED, mesh, run

LONG = RECOMPUTED, "trainer.max_length=32768"
CASES = {
    "dense": (m.DENSE, mesh(4, fsdp=4), {"attention": ["splash"]}),
    "experts": (m.SPARSE, mesh(4, ep=4), {"attention": ["splash"], "grouped_matmul": ["megablox"]}),
    "windows by layer": (m.CAPPED, (*LONG, *mesh(4, fsdp=4)), {"attention": ["pallas"]}),
    "ring": (m.DENSE, (*LONG, *mesh(1, sp=4)), {"attention": ["pallas", "ring"]}),
}


@pytest.mark.parametrize(("sizes", "overrides", "expected"), CASES.values(), ids=CASES)
def test_a_step_lowers_to_fused_kernels(sizes, overrides, expected):
    done = run(sizes, *overrides, command=[sys.executable, "-m", "tests.accelerators.lower_for_tpu"])
    assert done.returncode == 0, done.stderr
    assert expected.items() <= kernels_in(done.stdout).items()
    assert "@tpu_custom_call" in done.stdout
