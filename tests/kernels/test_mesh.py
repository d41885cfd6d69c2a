"""Kernels on the shards of a mesh. The checks run in one child process, which has eight virtual devices."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from easydel.infra.etils.axes import axis_rules
from easydel.kernels import attention, compiling_for, grouped_matmul, token_logprobs
from easydel.kernels._attention import blockwise
from tests.kernels import oracle, stand_ins
from tests.kernels.cases import PACKED, attention_case, grouped_case, loss_case, total
from tests.kernels.compare import assert_exact
from tests.kernels.conftest import HAS_TRITON
from tests.kernels.paged import Call, assert_matches

PALLAS = {"platform": "pallas", "interpret": True}


def mesh(**sizes):
    devices = np.array(jax.devices()[: np.prod([*sizes.values()])])
    return jax.set_mesh(Mesh(devices.reshape(*sizes.values()), tuple(sizes)))


def attention_over_a_split_sequence(**back_end):
    """Three key heads don't divide over tp, so each device needs one and a half."""
    case = attention_case(2, 150, 150, 6, 3, segment_ids=PACKED[[0, 0]], window=100, sinks=True, bias=(6, 150, 150))
    if back_end == PALLAS:
        del case.shapes["bias"]
    with mesh(fsdp=2, tp=2, sp=2):
        assert_exact(case, partial(attention, **back_end), oracle.attention)


def ring_attention(**back_end):
    """150 tokens are no multiple of 4, the window ends inside a device's stretch, and one row is all padding."""
    case = attention_case(2, 150, 150, 6, 3, segment_ids=PACKED, window=np.int32(41), softcap=3.0, sinks=True)
    with mesh(tp=2, sp=4):
        ring = partial(attention, mechanism="ring", **back_end)
        assert_exact(case, ring, oracle.attention)
        text = case.lower(ring, "float32", "cpu")
    assert "collective_permute" in text and "all_gather" not in text


def ring_attention_off_the_diagonal():
    cases = [
        attention_case(1, 64, 64, 2, 1, window=2),  # Most pairs of devices have nothing in common.
        attention_case(1, 50, 90, 2, 1, q_offset=np.int32(7)),
        attention_case(2, 70, 150, 2, 1, causal=False, window=60, kv_segment_ids=PACKED),
    ]
    with mesh(sp=4):
        for case in cases:
            assert_exact(case, partial(attention, mechanism="ring"), oracle.attention)
        with pytest.raises(ValueError, match="ring attention takes no bias"):
            attention_case(1, 8, 8, 1, 1, bias=(8, 8)).run(partial(attention, mechanism="ring"))


def every_device_of_a_ring_has_the_same_work_in_every_round():
    visible, forward = [], blockwise.forward

    def counting(operands, mask, options):
        jax.debug.callback(lambda count: visible.append(int(count)), mask.dense(operands.q, operands.k).sum())
        return forward(operands, mask, options)

    x = np.ones((1, 512, 1, 8), np.float32)
    with mesh(sp=8), mock.patch.object(blockwise, "forward", counting):
        jax.block_until_ready(jax.jit(attention)(x, x, x))
        jax.effects_barrier()
    assert (len(visible), sum(visible), set(visible)) == (64, 512 * 513 // 2, {64 * 63 // 2, 64 * 65 // 2})


def attention_where_nothing_divides():
    with mesh(dp=2, tp=2, sp=2):
        assert_exact(attention_case(1, 1, 9, 3, 1), attention, oracle.attention)


def ring_attention_over_triton():
    os.environ["TRITON_INTERPRET"] = "1"
    with compiling_for(stand_ins.A100), mock.patch("easydel.kernels._triton.launch", stand_ins.interpret_triton):
        ring_attention(platform="triton")


def loss_over_a_split_vocabulary(**back_end):
    case = loss_case((2, 80), 8, 258, chunk_size=16, softcap=5.0)
    case.options["labels"][0, 3:] = -100  # Devices then loop a different number of times.
    with mesh(fsdp=2, tp=2, sp=2):
        assert_exact(replace(case, result=()), partial(total, **back_end), oracle.cross_entropy)
        assert_exact(case, partial(token_logprobs, **back_end), oracle.token_logprobs)


def loss_where_the_vocabulary_does_not_divide():
    with mesh(dp=2, tp=2):
        assert_exact(replace(loss_case((2, 2, 5), 8, 257), result=()), total, oracle.cross_entropy)


def no_logits_or_whole_head_cross_the_mesh():
    tokens, width, vocabulary = 512, 8, 4000
    with mesh(fsdp=4, tp=2):
        hidden = jax.device_put(np.ones((4, tokens, width), np.float32), P("fsdp"))
        weight = jax.device_put(np.ones((vocabulary, width), np.float32), P("tp", "fsdp"))
        labels = jax.device_put(np.ones((4, tokens), np.int32), P("fsdp"))
        text = jax.jit(jax.value_and_grad(total, (0, 1))).lower(hidden, weight, labels).compile().as_text()

    def largest(text):
        return max(np.prod([*map(int, shape.split(","))]) for shape in re.findall(r"f32\[([\d,]+)\]", text))

    collectives = re.findall(r"= (.*) (?:all-gather|all-reduce|reduce-scatter|all-to-all)[-\w]*\(", text)
    assert largest(" ".join(collectives)) <= vocabulary // 2 * width
    assert largest(text) <= tokens * vocabulary // 2


def experts_split_over_devices(**back_end):
    with mesh(fsdp=2, ep=2, tp=2):
        assert_exact(grouped_case(40, 8, 6, [3, 0, 25, 9]), partial(grouped_matmul, **back_end), oracle.grouped_matmul)


def paged_attention_leaves_the_cache_where_it_is(**back_end):
    """Key heads that divide over tp, that are too few, that a device needs one and a half of, and a latent."""
    for heads, kv_heads, tp, value_dim in (8, 4, 2, 8), (8, 2, 4, 8), (12, 3, 2, 8), (4, 1, 4, None):
        call = Call([21, 0, 5], [3, 0, 2], 3, heads, kv_heads, 8, value_dim, window=9, sinks=True)
        with mesh(fsdp=2, tp=tp):
            assert_matches(call, **back_end)
            q, pages, *rest = call.arguments()
            pages = jax.device_put(pages, P() if kv_heads % tp else P(None, "tp"))
            text = jax.jit(partial(call.step, **back_end)).lower(q, pages, *rest).compile().as_text()
        assert not re.search("all-to-all|all-gather|all-reduce|collective-permute", text)


def kernels_follow_the_rules_they_are_given():
    """With the batch along tp, heads and vocabulary give way to it, and no row leaves its device."""
    rules = axis_rules({"batch": ["dp", "tp"]})
    ruled = partial(attention, rules=rules)
    with mesh(dp=2, tp=2):
        assert_exact(attention_case(4, 20, 20, 4, 2), ruled, oracle.attention)
        assert_exact(loss_case((4, 5), 8, 258), partial(token_logprobs, rules=rules), oracle.token_logprobs)
        grouped = partial(grouped_matmul, rules=rules)
        assert_exact(grouped_case(40, 8, 6, [3, 0, 25, 9]), grouped, oracle.grouped_matmul)
        q = jax.device_put(np.ones((4, 20, 4, 8), np.float32), P(("dp", "tp")))
        texts = [jax.jit(one).lower(q, q, q).compile().as_text() for one in (ruled, attention)]
    assert [bool(re.search("all-to-all|all-gather|collective-permute", text)) for text in texts] == [False, True]


CHECKS = {
    "jax": [
        kernels_follow_the_rules_they_are_given,
        partial(attention_over_a_split_sequence, mechanism="blockwise"),
        ring_attention,
        ring_attention_off_the_diagonal,
        every_device_of_a_ring_has_the_same_work_in_every_round,
        attention_where_nothing_divides,
        loss_over_a_split_vocabulary,
        loss_where_the_vocabulary_does_not_divide,
        no_logits_or_whole_head_cross_the_mesh,
        experts_split_over_devices,
        paged_attention_leaves_the_cache_where_it_is,
    ],
    "triton": [ring_attention_over_triton],
    "pallas": [
        partial(check, **PALLAS)
        for check in (
            ring_attention,
            attention_over_a_split_sequence,
            loss_over_a_split_vocabulary,
            experts_split_over_devices,
        )
    ],
}


@pytest.mark.parametrize("platform", ["jax", "pallas", *["triton"] * HAS_TRITON])
@pytest.mark.heavy
def test_shards_give_the_float64_result(platform):
    done = subprocess.run(
        [sys.executable, "-m", "tests.kernels.test_mesh", platform],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("holds") == len(CHECKS[platform])


if __name__ == "__main__":
    for check in CHECKS[sys.argv[1]]:
        check()
        print("holds")
