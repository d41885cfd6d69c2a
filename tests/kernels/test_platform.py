import logging
import re
import subprocess
import sys
from functools import partial
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from easydel.infra.etils import EasyDeLBackends, EasyDeLPlatforms
from easydel.kernels import (
    Device,
    _choice,
    attention,
    check_platform,
    compiling_for,
    current_device,
    grouped_matmul,
    linear_cross_entropy,
    rms_norm,
)
from tests.kernels import stand_ins

X = np.ones((2, 2), np.float32)
CALLS = [
    partial(attention, *[X[None, None]] * 3),
    partial(linear_cross_entropy, X, X, np.arange(2)),
    partial(rms_norm, X, X[0]),
    partial(grouped_matmul, X, X[None], np.int32([2])),
]


@pytest.fixture
def choices(caplog):
    """A function that gives the choices logged so far."""
    _choice.announce.cache_clear()
    caplog.set_level(logging.INFO, "easydel.kernels")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "easydel.kernels"]


def test_enums_and_upstream_names_are_accepted(choices):
    check_platform(EasyDeLPlatforms.JAX, EasyDeLBackends.CPU, "sdpa")
    x = jax.ShapeDtypeStruct((1, 256, 1, 8), "float32")
    for mechanism in "sdpa", "flash_attn2", "vanilla", "blocksparse":
        jax.eval_shape(partial(attention, mechanism=mechanism, interpret=True), x, x, x)
    assert choices() == [f"attention: {name} kernel on cpu" for name in ("blockwise", "vanilla", "splash")]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"platform": "cuda"}, "Choose from jax, pallas, triton"),
        ({"backend": "tt"}, "Tenstorrent's JAX plug-in"),
        ({"backend": "tpu"}, r"easydel-kernels\[tpu\]"),
        ({"mechanism": "cudnn"}, "needs a GPU"),
        ({"mechanism": "splash"}, "needs a TPU"),
        ({"mechanism": "ragged_page_attention_v3"}, "no kernel here. Choose from auto"),
        ({"mechanism": "vanilla", "platform": "triton"}, "belongs to platform 'jax', not 'triton'"),
    ],
)
def test_a_choice_that_cannot_run_says_why(settings, message):
    with pytest.raises(ValueError, match=message):
        check_platform(**settings)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize(("platform", "device"), [("pallas", "TPU"), ("triton", "GPU")])
def test_an_explicit_platform_never_falls_back(call, platform, device):
    with pytest.raises(ValueError, match=f"needs a {device}, and the backend is 'cpu'"):
        call(platform=platform)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "jax_triton", None)
    with compiling_for(stand_ins.H100), pytest.raises(ImportError, match=r"easydel-kernels\[triton\]"):
        check_platform("triton")


def test_a_triton_that_cannot_be_imported_is_left_out(tmp_path, monkeypatch, caplog, choices):
    (tmp_path / "jax_triton.py").write_text("from jax import gone")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "jax_triton", raising=False)
    with compiling_for(stand_ins.H100):
        jax.eval_shape(attention, *[jax.ShapeDtypeStruct((1, 520, 1, 8), "float32")] * 3)
    assert "jax-triton can't be imported" in caplog.text and choices() == ["attention: blockwise kernel on gpu"]


DEVICES = {"cpu": Device("cpu"), "gpu": stand_ins.H100, "tpu": stand_ins.TPU}


@pytest.mark.parametrize(
    ("backend", "dtype", "length", "options", "expected"),
    [
        ("cpu", "float32", 1, {}, "vanilla"),
        ("cpu", "bfloat16", 512, {}, "blockwise"),
        ("gpu", "bfloat16", 512, {"segment_ids": np.ones((1, 512), int)}, "cudnn"),
        ("gpu", "bfloat16", 16384, {"segment_ids": np.ones((1, 16384), int)}, "blockwise"),
        ("gpu", "bfloat16", 512, {"softcap": 30.0}, "blockwise"),
        ("gpu", "float32", 512, {}, "blockwise"),
        ("tpu", "bfloat16", 512, {}, "splash"),
        ("tpu", "bfloat16", 512, {"q_offset": -1}, "pallas"),
        ("tpu", "bfloat16", 512, {"platform": "jax"}, "blockwise"),
        ("tpu", "float32", 512, {"precision": "highest"}, "pallas"),
    ],
)
def test_the_order_of_preference_without_triton(monkeypatch, choices, backend, dtype, length, options, expected):
    monkeypatch.setitem(sys.modules, "jax_triton", None)
    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_ins.cudnn_through_xla)
    with compiling_for(DEVICES[backend]):
        jax.eval_shape(partial(attention, **options), *[jax.ShapeDtypeStruct((1, length, 1, 8), dtype)] * 3)
    assert choices() == [f"attention: {expected} kernel on {backend}"]


@pytest.mark.parametrize(("backend", "experts"), [("cpu", "tiled"), ("gpu", "batched"), ("tpu", "megablox")])
def test_each_choice_is_logged_once(monkeypatch, choices, backend, experts):
    monkeypatch.setitem(sys.modules, "jax_triton", None)
    with compiling_for(DEVICES[backend]):
        for call in CALLS[1:] * 2:
            jax.eval_shape(lambda call=call: call())
    chosen = "loss: jax", "rms_norm: jax", f"grouped_matmul: {experts}"
    assert choices() == [f"{choice} kernel on {backend}" for choice in chosen]


@pytest.mark.parametrize("call", [CALLS[0], CALLS[1], CALLS[3]])
@pytest.mark.parametrize(("asked", "expected"), [(None, "HIGHEST"), ("default", "DEFAULT"), ("high", "HIGH")])
def test_float32_on_a_gpu_is_not_tf32_unless_asked(call, asked, expected):
    with compiling_for(stand_ins.H100):
        text = jax.jit(lambda: call(platform="jax", precision=asked)).lower().as_text()
    assert set(re.findall(r"precision = \[(\w+),", text)) == {expected}


def test_a_target_and_a_backend_must_agree():
    with compiling_for(stand_ins.TPU), pytest.raises(ValueError, match="backend is 'gpu', but the target is a TPU"):
        check_platform(backend="gpu")


def test_import_starts_no_device_and_loads_no_optional_back_end():
    check = "assert not {'triton', 'torch', 'jax.experimental.pallas'} & set(sys.modules)"
    program = f"import sys, jax; jax.config.update('jax_platforms', 'absent'); import easydel.kernels; {check}"
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    "kind, backend", [("cpu", "cpu"), ("TPU v6 lite", "tpu"), ("TPU7x", "tpu"), ("NVIDIA H100 80GB HBM3", "gpu")]
)
def test_a_mesh_names_its_device_by_what_every_jax_gives(monkeypatch, kind, backend):
    mesh = SimpleNamespace(abstract_device=SimpleNamespace(device_kind=kind, num_cores=None))  # All of JAX 0.10.0's.
    monkeypatch.setattr(jax.sharding, "get_abstract_mesh", lambda: mesh)
    assert (current_device().backend, current_device().kind) == (backend, kind)
