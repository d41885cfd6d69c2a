import contextlib
import importlib.util

import jax
import pytest

from easydel.kernels import compiling_for
from easydel.kernels._attention.back_ends import PREFERENCE
from tests.kernels import stand_ins

HAS_TRITON = importlib.util.find_spec("jax_triton") is not None
collect_ignore = [] if HAS_TRITON else ["test_triton_lowering.py"]


def pytest_collection_modifyitems(config, items):
    """Leave out the back ends that belong to another environment or device."""

    def belongs_elsewhere(item):
        name = item.callspec.params.get("back_end") if hasattr(item, "callspec") else None
        for_tpus = name in ("pallas", "our_pallas", "ragged_dot")
        return (name == "triton" and not HAS_TRITON) or (for_tpus and jax.default_backend() == "gpu")

    config.hook.pytest_deselected(items=list(filter(belongs_elsewhere, items)))
    items[:] = [item for item in items if not belongs_elsewhere(item)]


@pytest.fixture
def back_end(request, monkeypatch):
    """The keywords that select a back end: on its own device if that is here, otherwise through a stand-in.

    "accelerator" is the JAX platform as it runs on a GPU, and "ragged_dot" as on a TPU. "pallas" prefers JAX's own
    kernels, which "our_pallas" leaves out.
    """
    name, on_cpu = request.param, jax.default_backend() == "cpu"
    monkeypatch.setattr("easydel.kernels._attention.blockwise.CPU_BLOCK", 128)  # Short cases span several blocks.
    if name == "our_pallas":
        monkeypatch.setitem(PREFERENCE, "pallas", ["pallas"])
        monkeypatch.setattr("easydel.kernels._attention.pallas.BLOCK", 128)
    if on_cpu and name == "triton":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
        monkeypatch.setattr("easydel.kernels._triton.launch", stand_ins.interpret_triton)
    if on_cpu and name == "cudnn":
        monkeypatch.setattr(jax.nn, "dot_product_attention", stand_ins.cudnn_through_xla)
    pretended = dict.fromkeys(("triton", "cudnn", "accelerator"), stand_ins.A100) | {"ragged_dot": stand_ins.TPU}
    pallas = {"platform": "pallas", "interpret": on_cpu}
    keywords = {one: {"platform": "jax"} for one in ("jax", "accelerator", "ragged_dot")}
    keywords |= {"pallas": pallas, "our_pallas": pallas, "triton": {"platform": "triton"}}
    with compiling_for(pretended[name]) if on_cpu and name in pretended else contextlib.nullcontext():
        yield keywords.get(name, {"mechanism": name})
