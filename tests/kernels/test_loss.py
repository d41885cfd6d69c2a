import re
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from easydel.kernels import linear_cross_entropy, token_logprobs
from easydel.kernels._loss import reference, tiled
from tests.kernels import oracle
from tests.kernels.cases import LOSS, MORE_LOSS, loss_case, total
from tests.kernels.compare import assert_as_good_as_plain, assert_exact, on, over, temporary_bytes

everywhere = on("jax", "pallas", "triton")


def plain_total(hidden, weight, labels, softcap=None, chunk_size=None):
    return -reference.token_logprobs(hidden, weight, labels, softcap).sum()


@everywhere
@over(LOSS, slow=MORE_LOSS)
def test_cross_entropy(back_end, case):
    assert_exact(replace(case, result=()), partial(total, **back_end), oracle.cross_entropy)


@everywhere
@over({"ragged": LOSS["ragged"]}, slow={"all_ignored": LOSS["all_ignored"], **MORE_LOSS})
def test_token_logprobs(back_end, case):
    assert_exact(case, partial(token_logprobs, **back_end), oracle.token_logprobs)


@on("accelerator")
def test_with_the_tiles_of_an_accelerator(back_end):
    assert_exact(replace(LOSS["ragged"], result=()), partial(total, **back_end), oracle.cross_entropy)


@everywhere
def test_bfloat16(back_end):
    case = replace(LOSS["ragged"], result=())
    assert_as_good_as_plain(case, partial(total, **back_end), plain_total, oracle.cross_entropy)


def test_worked_example():
    hidden, weight = np.float32([[0.0], [np.log(3)], [np.nan]]), np.float32([[1.0], [0.0]])
    loss, count = jax.jit(linear_cross_entropy)(hidden, weight, np.int32([0, 1, -100]))
    assert (loss, count) == (pytest.approx(np.log(2) + np.log(4)), 2)
    assert loss.dtype == count.dtype == np.float32


def test_only_chunks_of_labelled_tokens_reach_the_head(monkeypatch):
    chunks, forward = [], tiled.forward

    def counting(hidden, *rest):
        jax.debug.callback(lambda hidden: chunks.append(len(hidden)), hidden)
        return forward(hidden, *rest)

    monkeypatch.setattr(tiled, "forward", counting)
    labels = np.where(np.arange(1024) % 5, -100, 1)
    jax.jit(partial(total, chunk_size=128))(np.ones((1024, 4)), np.ones((3, 4)), labels).block_until_ready()
    jax.effects_barrier()
    assert chunks == [128, 128]


@pytest.mark.parametrize(("function", "products"), [(total, 3), (token_logprobs, 4)])
def test_a_frozen_weight_spares_its_product(function, products):
    arrays = np.ones((4, 8)), np.ones((5, 8))

    def count(argnums):
        gradient = jax.grad(lambda *arrays: function(*arrays, np.arange(4)).sum(), argnums)
        return len(re.findall("dot_general", str(jax.make_jaxpr(gradient)(*arrays))))

    assert (count((0, 1)), count(0)) == (products, products - 1)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_memory_is_a_fifth_of_the_plain_version(dtype):
    shapes = [jax.ShapeDtypeStruct(*x) for x in [((8192, 1024), dtype), ((128256, 1024), dtype), ((8192,), jnp.int32)]]
    ours, plain = (temporary_bytes(jax.value_and_grad(loss, (0, 1)), *shapes) for loss in (total, plain_total))
    assert ours <= plain / 5


def test_a_label_outside_the_vocabulary_is_never_silent():
    arrays, _ = loss_case((3,), 4, 5).draw()
    labels = np.int32([5, 0, -1])
    with pytest.raises(ValueError, match="Label 5 is outside the vocabulary of 5"):
        total(**arrays, labels=labels)
    assert np.isnan(jax.jit(total)(**arrays, labels=labels))
    assert np.isnan(jax.jit(token_logprobs)(**arrays, labels=labels)).tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"weight": np.ones((4, 5))}, r"weight \[vocabulary, width\]"),
        ({"labels": np.ones(2, int)}, r"labels \[...\]"),
        ({"labels": np.ones(3)}, "must be integers"),
        ({"chunk_size": 0}, "chunk_size must be at least 1"),
        ({"softcap": -1.0}, "softcap must be positive"),
    ],
)
def test_bad_arguments(change, message):
    with pytest.raises(ValueError, match=message):
        total(**{"hidden": np.ones((3, 4)), "weight": np.ones((5, 4)), "labels": np.ones(3, int)} | change)
