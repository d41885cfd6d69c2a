from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from easydel.kernels import Pages, compiling_for, paged_attention
from easydel.kernels._paged_attention import back_ends
from tests.kernels import stand_ins
from tests.kernels.compare import on
from tests.kernels.paged import SERVED, Call, assert_matches

everywhere = on("jax", "accelerator", "pallas", "triton")

QUICK = {
    "decoding": Call([600, 0, 7, 8, 130], [1, 1, 0, 1, 1], page_size=32),
    "every_option": Call([37, 0, 9], [5, 3, 0], 5, 6, 2, 4, 4, 4, window=11, sinks=True, softcap=2.0, scale=0.9),
}
HEAVY = {
    "long_rows": Call([270, 0], [150, 70], 150, 4, 1, 80, 80, 256, window=100),
    "latent": Call([150, 4], [3, 1], 3, 128, 1, 576, None, 64, latent_values=512),
}
SLOW = {
    "narrow_cache": Call([20, 3], [1, 1], 1, 2, 2, 192, 128, cache_dtype="float16", window=1),
    "tiles_of_one_sequence": Call([3, 19, 35], [16, 16, 9], 16, 9, 3, 64, 64, one_sequence=True),
    "small_latent": Call([20, 3], [1, 1], 1, 4, 1, 24, None, latent_values=12, sinks=True),
    "wide": Call([9], [2], 2, 2, 1, 256, 256, 1),
    "values_wider_than_keys": Call([9], [2], 2, 2, 1, 6, 20),
    "nothing_to_do": Call([0, 12], [0, 0], 2, sinks=True),
}
CALLS = [
    pytest.param(call, id=name, marks=marks)
    for calls, marks in ((QUICK, ()), (HEAVY, pytest.mark.heavy), (SLOW, pytest.mark.slow))
    for name, call in calls.items()
]


def run_plainly(call):
    with pytest.MonkeyPatch.context() as patched:
        patched.setattr(back_ends, "candidates", lambda *_: ["reference"])
        return call.run()


@everywhere
@pytest.mark.parametrize("call", CALLS)
def test_float32(back_end, call):
    assert_matches(call, **back_end)


def test_the_reference_that_devices_are_checked_against():
    call = QUICK["every_option"]
    np.testing.assert_allclose(run_plainly(call), call.expect(), rtol=0, atol=1e-5)


@everywhere
@pytest.mark.parametrize(
    ("length", "cache_dtype"),
    [pytest.param(1, "bfloat16", marks=pytest.mark.slow), pytest.param(8, "float8_e4m3fn", marks=pytest.mark.heavy)],
)
def test_bfloat16_is_at_most_twice_as_far_off_as_the_plain_version(back_end, length, cache_dtype):
    if back_end["platform"] == "triton" and jax.default_backend() == "cpu":
        pytest.skip("Triton's interpreter has no bfloat16")
    call = Call([200, 31], [length, 1], length, 4, 2, 64, 64, 32, dtype="bfloat16", cache_dtype=cache_dtype)
    error, plain = (np.linalg.norm(out - call.expect()) for out in (call.run(**back_end), run_plainly(call)))
    assert error <= 2 * plain <= 1e-2 * np.linalg.norm(call.expect())


@pytest.mark.heavy
def test_channels_that_are_padded_for_a_tpu_change_nothing():
    with compiling_for(stand_ins.TPU):
        assert jax.eval_shape(lambda: Pages.empty(2, 8, 1, 192, 64, "float32")).values.shape == (2, 1, 8, 128)
        assert_matches(replace(QUICK["every_option"], value_dim=None, dim=12), interpret=True)


def test_write_touches_only_its_own_places_and_saturates():
    keys = jnp.array([[1, 2, 3], [4, 1e6, 6], [7, 8, 9]], jnp.float32)[..., None, None]
    table, held, counts = jnp.array([[1, 3], [0, 2], [0, 0]]), jnp.array([1, 2, 0]), jnp.array([2, 3, 0])
    pages = Pages.empty(4, 2, 1, 1, None, jnp.float8_e4m3fn).write(keys, None, table, held, counts)
    # The second row's third token is beyond its table.
    assert pages.decode(pages.keys, jnp.float32).reshape(4, 2).tolist() == [[0, 0], [0, 1], [4, 448], [2, 0]]


@pytest.mark.parametrize(("count", "expected"), [(1, [0, 0, 0, 5]), (0, [0, 0, 0, 0])])
def test_write_of_one_slot(count, expected):
    places = jnp.array([[1]]), jnp.array([1]), jnp.array([count])
    pages = Pages.empty(2, 2, 1, 1, None, jnp.float32).write(jnp.full((1, 1, 1, 1), 5.0), None, *places)
    assert pages.keys.ravel().tolist() == expected


@pytest.mark.parametrize(
    "name", ["decoding", *(pytest.param(name, marks=pytest.mark.slow) for name in ("float32", "float8", "latent"))]
)
def test_a_donated_cache_is_never_copied(name):
    """Memory that grew with the pool would be a copy, a transpose or a widening of it."""
    small, large = (SERVED[name].trace(count).lower().compile().memory_analysis() for count in (512, 2048))
    assert large.temp_size_in_bytes == small.temp_size_in_bytes
    assert large.alias_size_in_bytes == 4 * small.alias_size_in_bytes > 0


ROWS = np.zeros((1, 2), np.int32), np.zeros(1, np.int32), np.ones(1, np.int32)
Q = np.ones((1, 1, 4, 8), np.float32)


def cache(value_dim=8, page_size=4):
    return Pages.empty(2, page_size, 2, 8, value_dim, jnp.float32)


@pytest.mark.parametrize(
    ("message", "mistake"),
    [
        ("power of two, not 6", lambda: cache(page_size=6)),
        ("floating-point, not int8", lambda: Pages.empty(2, 4, 2, 8, 8, jnp.int8)),
        (r"1 to 2\*\*30 slots", lambda: Pages.empty(2**24, 128, 1, 8, 8, jnp.float32)),
        ("takes keys and values of shapes", lambda: cache().write(Q[:, :, :2], None, *ROWS)),
        ("a multiple of 2, 8", lambda: paged_attention(Q[:, :, :3], cache(), *ROWS)),
        ("With 2 rows", lambda: paged_attention(Q[[0, 0]], cache(), *ROWS)),
        ("must be integers", lambda: paged_attention(Q, cache(), ROWS[0] / 1, *ROWS[1:])),
        ("latent cache needs a value_dim", lambda: paged_attention(Q, cache(None), *ROWS)),
        ("value_dim is 4", lambda: paged_attention(Q, cache(), *ROWS, value_dim=4)),
        ("at least 1 or None", lambda: paged_attention(Q, cache(), *ROWS, window=0)),
        ("each of the 4 heads", lambda: paged_attention(Q, cache(), *ROWS, sinks=np.ones(2))),
    ],
)
def test_mistakes_are_named(message, mistake):
    with pytest.raises(ValueError, match=message):
        mistake()


def test_a_kernel_that_cannot_take_the_page_size_is_not_offered():
    with compiling_for(stand_ins.TPU):
        assert "paged_attention.blockwise" in Call([0], [1], page_size=4).trace().lower().as_text(debug_info=True)
        with pytest.raises(ValueError, match="pallas paged attention takes pages of at least 8 tokens"):
            Call([0], [1], page_size=4).trace(platform="pallas")
