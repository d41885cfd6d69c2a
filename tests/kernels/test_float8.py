import numpy as np
import pytest

from easydel.kernels import float8_matmul
from tests.kernels import oracle
from tests.kernels.compare import Case, assert_exact

SHAPES = {"x": (37, 48), "matrix": (48, 20)}


@pytest.mark.parametrize("size", [1e-9, 1, 1e9])
def test_operands_are_rounded_to_float8_at_any_size(size):
    case = Case(SHAPES, (37, 20), edit=lambda arrays: arrays | {"x": arrays["x"] * np.float32(size)})
    assert_exact(case, float8_matmul, oracle.float8_matmul)


def test_bfloat16_results_are_rounded_once():
    case = Case(SHAPES, (37, 20))
    found = case.run(float8_matmul, "bfloat16")
    for name, expected in case.expect(oracle.float8_matmul, "bfloat16").items():
        np.testing.assert_allclose(found[name], expected, rtol=2**-8, atol=1e-6)


def test_zeros_stay_zeros_and_what_is_not_finite_shows():
    ones = np.ones((2, 2), np.float32)
    assert not float8_matmul(0 * ones, ones).any()
    for bad in np.inf, np.nan:
        assert not np.isfinite(float8_matmul(np.float32([[bad, 1], [1, 1]]), ones)[0]).any()


def test_bad_shapes():
    with pytest.raises(ValueError, match=r"x \[rows, k\] and matrix \[k, n\]"):
        float8_matmul(np.ones((2, 3)), np.ones((2, 3)))
