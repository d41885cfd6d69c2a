"""A DPO step whose pairs are packed, on GPUs."""

import sys

import pytest

from tests.accelerators import models as m
from tests.accelerators.plans import mesh, plan

# `plan` takes the longest rows, which leave nothing to pack. These keep half of their positions.
HALF = """
import sys, jax
from easydel.infra.elarge_model.cli import main
from easydel.trainers.plan import estimate
def packed(*arguments, plain=estimate._longest_batch):
    batch = plain(*arguments)
    return batch | {"source": batch["input_ids"], "distinct": jax.ShapeDtypeStruct((2, 2048), "int32")}
estimate._longest_batch = packed
sys.exit(main())
"""


@pytest.mark.slow
def test_projections_read_only_the_distinct_tokens_of_their_own_device():
    options = "trainer.trainer_type=dpo", "trainer.max_length=1024", *mesh(4, dp=2)
    found = plan(m.DENSE, "h100:2", *options, command=[sys.executable, "-c", HALF])
    assert found["kernels"]["attention"] == ["triton"]
    assert "all-to-all" not in found["text"] and "all-gather" not in found["text"]
    # The layers run four times, the reference's pass included. The head runs five times, and could have 4,096 targets.
    products = 8 * (m.ATTENTION_WEIGHTS + m.MLP_WEIGHTS) * 2048 + 10 * m.HEAD_WEIGHTS * 4096
    # What is left is attention on four whole sequences: nine products, and the reference's two.
    assert 1 <= (found["compiled_flops"] - products) / (4 * 11 * m.causal_product(1024)) < 1.1
