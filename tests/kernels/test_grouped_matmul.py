from functools import partial

import jax
import numpy as np
import pytest

from easydel.kernels import grouped_matmul
from tests.kernels import oracle
from tests.kernels.cases import GROUPED, grouped_case
from tests.kernels.compare import assert_as_good_as_plain, assert_exact, on, over

everywhere = on("jax", "pallas", "triton")


def plain(x, weights, group_sizes):
    return jax.lax.ragged_dot(x, weights, group_sizes)


@everywhere
@over(
    {"uneven": GROUPED["uneven"]},
    slow={
        "one_row": GROUPED["one_row"],
        "none": GROUPED["no_rows_assigned"],
        "large": grouped_case(700, 600, 530, [650, 50]),
    },
)
def test_float32(back_end, case):
    assert_exact(case, partial(grouped_matmul, **back_end), oracle.grouped_matmul)


@everywhere
def test_bfloat16(back_end):
    assert_as_good_as_plain(GROUPED["uneven"], partial(grouped_matmul, **back_end), plain, oracle.grouped_matmul)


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
