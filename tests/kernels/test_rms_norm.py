from functools import partial

import numpy as np
import pytest

from easydel.kernels import rms_norm
from tests.kernels import oracle
from tests.kernels.cases import NORM
from tests.kernels.compare import assert_as_good_as_plain, assert_exact, on, over

everywhere = on("jax", "triton")


def plain(x, weight, eps, offset):
    return x / ((x * x).mean(-1, keepdims=True) + eps) ** 0.5 * (weight + offset)


@everywhere
@over(NORM)
def test_float32(back_end, case):
    assert_exact(case, partial(rms_norm, **back_end), oracle.rms_norm)


@everywhere
def test_bfloat16(back_end):
    assert_as_good_as_plain(NORM["wide"], partial(rms_norm, **back_end), plain, oracle.rms_norm)


def test_mismatched_width():
    with pytest.raises(ValueError, match=r"\(2, 4\) and \(1,\)"):
        rms_norm(np.ones((2, 4)), np.ones(1))
