from functools import partial

import jax
import numpy as np
import pytest

from easydel.kernels import grouped_matmul
from tests.kernels import oracle
from tests.kernels.cases import GROUPED, grouped_case
from tests.kernels.compare import assert_as_good_as_plain, assert_exact, on, over

everywhere = on("jax", "accelerator", "ragged_dot", "pallas", "triton")


def plain(x, weights, group_sizes):
    return jax.lax.ragged_dot(x, weights, group_sizes)


@everywhere
@over(
    {"uneven": GROUPED["uneven"], "wide": GROUPED["wide"]},
    slow={
        "one_row": GROUPED["one_row"],
        "none": GROUPED["no_rows_assigned"],
        "large": grouped_case(700, 608, 528, [650, 50]),
    },
)
def test_float32(back_end, case):
    assert_exact(case, partial(grouped_matmul, **back_end), oracle.grouped_matmul)


@on("accelerator")
def test_tiles_gathered_in_several_rounds(back_end, monkeypatch):
    monkeypatch.setattr("easydel.kernels._grouped_matmul.batched.GATHERED", 30_000)
    assert_exact(GROUPED["wide"], partial(grouped_matmul, **back_end), oracle.grouped_matmul)


@on("triton")
@over(
    {"thin": grouped_case(70, 40, 4, [33, 0, 30]), "one_row": GROUPED["one_row"], "none": GROUPED["no_rows_assigned"]}
)
def test_triton_is_right_at_odd_widths_too_since_it_may_win_there(back_end, monkeypatch, case):
    monkeypatch.setattr("easydel.kernels._grouped_matmul.back_ends.candidates", lambda *_: ["triton"])
    assert_exact(case, partial(grouped_matmul, **back_end), oracle.grouped_matmul)


@everywhere
def test_bfloat16(back_end):
    assert_as_good_as_plain(GROUPED["wide"], partial(grouped_matmul, **back_end), plain, oracle.grouped_matmul)


@on("jax", "accelerator", "triton")
def test_float8(back_end):
    def rounded(d_out, x, weights, group_sizes):
        d_out, x = (array[: group_sizes.sum()] for array in (d_out, x))
        value, gradients = oracle.grouped_matmul(*oracle.in_float8(d_out, x, weights), group_sizes=group_sizes)
        spare = ((0, 150 - len(x)), (0, 0))
        return np.pad(value, spare), gradients | {"x": np.pad(gradients["x"], spare)}

    assert_exact(GROUPED["wide"], partial(grouped_matmul, **back_end, float8=True), rounded)


def test_float8_does_not_overflow_float16():
    x, weights = np.ones((4, 64), np.float16), np.ones((2, 64, 8), np.float16)
    assert (grouped_matmul(x, weights, np.array([1, 3]), float8=True) == 64).all()


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ([1, 1, 1], r"group_sizes \[groups\]"),
        ([1.0, 1.0], "integers"),
        ([3, 2], "at most the 4 rows"),
        ([-1, 2], "counts"),
    ],
)
def test_bad_group_sizes(sizes, message):
    with pytest.raises(ValueError, match=message):
        grouped_matmul(np.ones((4, 3)), np.ones((2, 3, 5)), np.array(sizes))
