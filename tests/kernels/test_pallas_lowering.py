"""Lowering for a TPU checks block shapes and operations that interpret mode accepts."""

from functools import partial

import jax
import numpy as np
import pytest

from easydel.kernels import attention, compiling_for, grouped_matmul, token_logprobs
from tests.kernels import stand_ins
from tests.kernels.cases import ATTENTION, GROUPED, LOSS, attention_case, grouped_case, loss_case
from tests.kernels.compare import Case
from tests.kernels.paged import SERVED

IDS = np.ones((2, 2048), np.int32)


@pytest.fixture(autouse=True)
def for_a_tpu():
    with compiling_for(stand_ins.TPU):
        yield


@pytest.mark.parametrize(
    ("function", "case", "dtype", "kernels"),
    [
        (attention, attention_case(2, 2048, 2048, 8, 2, 128, 128, segment_ids=IDS), "bfloat16", 3),
        (attention, ATTENTION["window_cap_sinks"], "float32", 3),
        (attention, ATTENTION["one_token_and_a_cache"], "bfloat16", 3),
        (token_logprobs, loss_case((2, 2048), 2048, 128_256), "bfloat16", 4),
        (token_logprobs, LOSS["ragged"], "float32", 4),
        (token_logprobs, LOSS["one_token"], "bfloat16", 4),
        (grouped_matmul, grouped_case(4096, 2048, 768, [512] * 8), "bfloat16", 3),
        (grouped_matmul, GROUPED["uneven"], "float32", 3),
    ],
)
def test_lowers_for_tpu(function, case, dtype, kernels):
    assert case.lower(partial(function, platform="pallas"), dtype, "tpu").count("@tpu_custom_call") == kernels


def test_bfloat16_products_do_not_inherit_a_raised_precision():
    hidden, weight = (jax.ShapeDtypeStruct((size, 8), "bfloat16") for size in (4, 9))
    loss = partial(token_logprobs, labels=np.arange(4), platform="pallas")
    with jax.default_matmul_precision("highest"):
        program = str(jax.make_jaxpr(loss)(hidden, weight))
    assert "dot_general" in program and "HIGHEST" not in program


@pytest.mark.parametrize(
    "name", ["decoding", *(pytest.param(name, marks=pytest.mark.heavy) for name in list(SERVED)[1:])]
)
def test_paged_attention_lowers_for_tpu(name):
    assert (
        SERVED[name].trace(platform="pallas").lower(lowering_platforms=("tpu",)).as_text().count("@tpu_custom_call")
        == 1
    )


@pytest.mark.parametrize(("names", "kernels"), [([], 4), (["attn_context"], 3)])
@pytest.mark.parametrize("window", [None, np.int32(9)], ids=["splash", "ours"])
def test_saving_attn_context_spares_the_second_forward_pass(names, kernels, window):
    policy = jax.checkpoint_policies.save_only_these_names(*names)
    layer = jax.checkpoint(lambda x, window: attention(x, x, x, window=window), policy=policy)
    case = Case({"x": (1, 256, 1, 8)}, (1, 256, 1, 8), {"window": window})
    assert case.lower(lambda x, window: layer(x, window), "float32", "tpu").count("@tpu_custom_call") == kernels
