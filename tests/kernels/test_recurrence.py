"""The gated delta rule and Mamba-2's scan, against their definitions in float64."""

import itertools
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh

from easydel.kernels import _trial, compiling_for, gated_delta_rule, mamba2_scan
from easydel.kernels._recurrence.trial import RecurrenceTrial
from tests.kernels import stand_ins
from tests.kernels.compare import Case, assert_exact, over, temporary_bytes

# Documents end inside chunks and on their edges, one has a single token, and an id comes back.
PACKED = np.array(
    [np.repeat([1, 2, 1, 3, 0], [64, 1, 30, 50, 5]), np.repeat([0, 4, 0, 4, 0, 5], [35, 20, 3, 40, 2, 50]), [0] * 150]
)


def recurrence(delta, batch, length, groups, heads, key_dim=8, value_dim=5, decay=0.1, alike=0.0, **options):
    """A case whose result is the outputs and the last state together. `alike` is the share common to all keys."""
    keys, gates, state = (batch, length, groups, key_dim), (batch, length, heads), (batch, heads, key_dim, value_dim)
    shapes = {"q": keys, "k": keys, "v": (*gates, value_dim), "g": gates if delta else (heads,), "rate": gates}

    def edit(arrays):
        k, g, rate = (arrays[name].astype(float) for name in ("k", "g", "rate"))
        k = (1 - alike) * k + alike
        new = {"k": k / np.linalg.norm(k, axis=-1, keepdims=True), "g": -decay * abs(g), "rate": np.tanh(abs(rate))}
        return arrays | {name: x.astype(arrays[name].dtype) for name, x in new.items()}

    size = batch * heads * value_dim * (length + key_dim)
    return Case(shapes | {"state": state}, (size,), options | {"delta": delta}, edit)


def apart(q, k, v, g, rate, delta, **options):
    return gated_delta_rule(q, k, v, g, rate, **options) if delta else mamba2_scan(v, rate, g, k, q, **options)


def operation(**arguments):
    return jnp.concatenate([x.ravel() for x in apart(**arguments)])


def oracle(d_out, q, k, v, g, rate, state, delta, segment_ids=None, **_):
    """Each head and token in turn, and then backwards by hand."""
    arrays = {"q": q, "k": k, "v": v, "g": g, "rate": rate, "state": state}
    d = {name: np.zeros_like(x) for name, x in arrays.items()}
    out, last = np.zeros_like(v), np.zeros_like(state)
    d_out, d_last = d_out[: v.size].reshape(v.shape), d_out[v.size :].reshape(state.shape)
    for row, head in np.ndindex(state.shape[:2]):
        ids = np.ones(v.shape[1]) if segment_ids is None else segment_ids[row]
        s, steps, real = state[row, head], [], np.flatnonzero(ids)
        for before, t in itertools.pairwise([*real[:1], *real]):
            own, shared = (row, t, head), (row, t, head * q.shape[2] // v.shape[2])
            kept = (ids[t] == ids[before]) * np.exp(g[own] if delta else g[head] * rate[own])
            news = v[own] - delta * kept * k[shared] @ s
            steps.append((own, shared, kept, kept * s, news, s := kept * s + np.outer(k[shared], rate[own] * news)))
            out[own] = q[shared] @ s
        last[row, head], d_s = s, d_last[row, head]
        for own, shared, kept, decayed, news, s in reversed(steps):
            d["q"][shared] += s @ d_out[own]
            d_s = d_s + np.outer(q[shared], d_out[own])
            d["rate"][own], d["v"][own] = k[shared] @ d_s @ news, rate[own] * k[shared] @ d_s
            d["k"][shared] += d_s @ (rate[own] * news) - delta * decayed @ d["v"][own]
            d_s = d_s - delta * np.outer(k[shared], d["v"][own])
            d_log = (d_s * decayed).sum()
            d["g"][own if delta else head] += d_log * (1 if delta else rate[own])
            d["rate"][own] += 0 if delta else d_log * g[head]
            d_s = kept * d_s
        d["state"][row, head] = d_s
    return np.concatenate([out.ravel(), last.ravel()]), d


def both(**cases):
    kinds = {"delta": True, "mamba": False}
    return {f"{kind}-{name}": make(delta) for name, make in cases.items() for kind, delta in kinds.items()}


packed = partial(recurrence, batch=3, length=150, groups=2, heads=6, segment_ids=PACKED)
plain = partial(recurrence, batch=1, length=70, groups=2, heads=2)
QUICK = both(packed=packed, one_token=partial(plain, length=1))
SLOW = both(
    reference=partial(packed, mechanism="reference"),
    odd_chunks=partial(packed, chunk_size=7),
    short=partial(plain, length=3),
    alike_keys=partial(plain, alike=0.99, decay=0.001, chunk_size=64),
    fast_decay=partial(plain, decay=2.0),
    published_heads=partial(plain, key_dim=128, value_dim=128, heads=4),
)


@over(QUICK, SLOW)
def test_float32(case):
    assert_exact(case, operation, oracle)


@pytest.mark.heavy
@over(both(packed=partial(packed, chunk_size=16)))
def test_several_spans_of_several_chunks(case, monkeypatch):
    for name in "CPU_SIZES", "ACCELERATOR_SIZES":
        monkeypatch.setattr(f"easydel.kernels._recurrence.trial.{name}", (16, 4))
    assert_exact(case, operation, oracle)


@pytest.mark.heavy
@over(both(packed=partial(packed, key_dim=64, value_dim=32)))
def test_bfloat16(case):
    """An operand is rounded by up to 2 ** -8, and a few such errors meet in each result."""
    found = case.run(operation, "bfloat16")
    for name, expected in case.expect(oracle, "bfloat16").items():
        assert np.linalg.norm(found[name] - expected) < 3 * 2**-8 * np.linalg.norm(expected), name


@over(both(packed=packed))
def test_changing_one_document_moves_no_bit_of_another(case):
    arrays, run = case.draw()[0], jax.jit(partial(apart, **case.options))
    changed = {name: x.copy() for name, x in arrays.items()}
    for x in (x for x in changed.values() if x.shape[:2] == PACKED.shape):
        x[0, 65:95] *= 0.5
        x[PACKED == 0] = np.nan
    moved = np.asarray(run(**arrays)[0] != run(**changed)[0]).any((2, 3))
    assert np.argwhere(moved).tolist() == [[0, index] for index in range(65, 95)]


def test_an_endless_decay_forgets_everything():
    ones, gates = np.ones((1, 3, 1, 1), np.float32), np.ones((1, 3, 1), np.float32)
    out, _ = jax.jit(gated_delta_rule)(ones, ones, 4 * ones, np.array([[[0], [-np.inf], [0]]]), gates / 2)
    np.testing.assert_allclose(out.ravel(), [2, 2, 3], rtol=1e-6)


@pytest.mark.heavy
@pytest.mark.parametrize("delta", [True, False])
def test_memory_is_linear_in_length_and_far_below_a_state_for_each_token(delta):
    def needed(length):
        case = recurrence(delta, 1, length, 2, 4, 128, 128)
        shapes = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in case.shapes.items()}
        return temporary_bytes(jax.grad(lambda arrays: (operation(**arrays, delta=delta) ** 2).sum()), shapes)

    short, long = needed(8192), needed(32_768)
    assert long <= 4.1 * short and long < 32_768 * 4 * 128 * 128 * 4 / 8


@pytest.mark.heavy
@over(both(wide=partial(packed, key_dim=128, value_dim=128)))
def test_a_tpu_is_given_only_plain_products(case):
    with compiling_for(stand_ins.TPU):
        text = case.lower(operation, "bfloat16", "tpu")
    assert "dot_general" in text and "custom_call" not in text and "triangular_solve" not in text


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("delta", [True, False])
def test_the_check_before_first_use_passes(delta, dtype):
    trial = RecurrenceTrial(delta, (1, 4096, 16, 2), (128, 128), dtype, "highest" if dtype == "float32" else None)
    assert _trial.check(trial, "chunked") is None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"v": np.ones((1, 70, 3, 5))}, "groups divides heads"),
        ({"g": np.ones(5)}, r"\(5,\)"),
        ({"state": np.ones((1, 2, 5, 8))}, r"state must have shape \(1, 2, 8, 5\)"),
        ({"segment_ids": np.ones(70, int)}, r"segment_ids must have shape \(1, 70\)"),
        ({"mechanism": "fused"}, "not among auto, chunked, reference"),
        ({"chunk_size": 0}, "chunk_size must be positive"),
    ],
)
@over(both(plain=plain))
def test_refusals(case, change, message):
    with pytest.raises(ValueError, match=message):
        apart(**case.draw()[0] | case.options | change)


@pytest.mark.heavy
def test_on_a_mesh():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "8"}
    command = [sys.executable, "-m", "tests.kernels.test_recurrence"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    # The devices of tp take a group each, and those of sp share its heads. Then sizes that divide less well.
    with jax.set_mesh(Mesh(np.reshape(jax.devices(), (2, 2, 2)), ("fsdp", "tp", "sp"))):
        assert_exact(packed(True, batch=2, heads=4, segment_ids=PACKED[:2]), operation, oracle)
        assert_exact(packed(False, groups=1), operation, oracle)
