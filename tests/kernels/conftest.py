import importlib.util

import jax
import pytest

from tests.kernels import stand_ins

HAS_TRITON = importlib.util.find_spec("jax_triton") is not None
collect_ignore = [] if HAS_TRITON else ["test_triton_lowering.py"]


def pytest_collection_modifyitems(config, items):
    """Leave out the back ends that belong to another environment or device."""

    def belongs_elsewhere(item):
        name = item.callspec.params.get("back_end") if hasattr(item, "callspec") else None
        return (name == "triton" and not HAS_TRITON) or (name == "pallas" and jax.default_backend() == "gpu")

    config.hook.pytest_deselected(items=list(filter(belongs_elsewhere, items)))
    items[:] = [item for item in items if not belongs_elsewhere(item)]


@pytest.fixture
def back_end(request, monkeypatch):
    """The keywords that select a back end: on its own device if that is here, otherwise through a stand-in.

    "accelerator" is the JAX platform as it runs on a GPU.
    """
    name, on_cpu = request.param, jax.default_backend() == "cpu"
    monkeypatch.setattr("easydel.kernels._attention.blockwise.CPU_BLOCK", 128)  # Short cases span several blocks.
    if on_cpu and name in ("triton", "cudnn", "accelerator"):
        monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    if on_cpu and name == "triton":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setattr("easydel.kernels._triton.launch", stand_ins.interpret_triton)
    if on_cpu and name == "cudnn":
        monkeypatch.setattr("easydel.kernels._attention.cudnn._generation", lambda: 9)
        monkeypatch.setattr(jax.nn, "dot_product_attention", stand_ins.cudnn_through_xla)
    return {
        "jax": {"platform": "jax"},
        "accelerator": {"platform": "jax"},
        "pallas": {"platform": "pallas", "interpret": on_cpu},
        "triton": {"platform": "triton"},
    }.get(name, {"mechanism": name})
