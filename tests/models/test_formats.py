"""A weight format that another package registers, against a model of the rounded weights in NumPy."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

from easydel.infra.elarge_model import build_model
from easydel.modules import load_model
from tests.models import tiny
from tests.models.fp8_columns import FP8Columns

IDS = np.array([[3, 9, 27, 7, 21, 26, 4, 12]])
QUANTIZATION = {"quant_method": "fp8_columns", "modules_to_not_convert": ["o_proj"]}
PACKED = {"base_config": {"quantization": {"model": "fp8_columns"}}}


@pytest.fixture(autouse=True)
def installed(tmp_path, monkeypatch):
    package = tmp_path / "site/acme-1.dist-info"
    package.mkdir(parents=True)
    (package / "METADATA").write_text("Name: acme\nVersion: 1\n")
    point = "fp8_columns = tests.models.fp8_columns:FP8Columns"
    (package / "entry_points.txt").write_text(f"[easydel.weight_formats]\n{point}\n")
    monkeypatch.syspath_prepend(package.parent)


def quantized(skipped="nothing"):
    """The tensors of a quantized checkpoint, and the weights that they stand for."""
    stored, rounded = dict(tiny.WEIGHTS), dict(tiny.WEIGHTS)
    for name in (name for name in tiny.WEIGHTS if "_proj" in name and skipped not in name):
        scale = stored[f"{name}_scale"] = abs(stored[name]).max(1, keepdims=True) / 448
        stored[name] = (stored[name] / scale).astype(ml_dtypes.float8_e4m3fn)
        rounded[name] = stored[name].astype(np.float32) * scale
    return stored, rounded


def assert_is(model, weights, folder):
    np.testing.assert_allclose(model(IDS).logits[0], tiny.logits(IDS[0], weights), atol=1e-4)
    model.save_pretrained(folder)
    exported = load_file(folder / "model.safetensors")
    assert exported.keys() == weights.keys()
    for name, weight in weights.items():
        np.testing.assert_allclose(exported[name], weight, rtol=1e-6, err_msg=name)
    assert "quantization_config" not in json.loads((folder / "config.json").read_text())


def test_a_config_names_it(tmp_path):
    config = {"model": {"name_or_path": str(tiny.save(tmp_path / "in"))}, "quantization": {"model": "fp8_columns"}}
    model = build_model(config | {"loader": {"dtype": "fp32"}})
    assert_is(model, quantized()[1], tmp_path / "out")


@pytest.mark.parametrize("options", [PACKED, {}], ids=["packed", "widened"])
def test_a_checkpoint_arrives_in_it(options, tmp_path):
    stored, rounded = quantized(skipped="o_proj")
    folder = tiny.save(tmp_path / "in", stored, quantization_config=QUANTIZATION)
    model = load_model(folder, **options)
    assert_is(model, rounded, tmp_path / "out")
    for one in (model, load_model(folder, abstract=True, **options)):
        attention = one.model.layers.runs[0].self_attn
        assert attention.o_proj.quantized is None
        query = attention.q_proj.quantized.codes if options else attention.q_proj.kernel
        assert query.get_value().dtype == (ml_dtypes.float8_e4m3fn if options else np.float32)


def test_it_may_multiply_in_its_own_way(tmp_path, monkeypatch):
    def multiply(self, x, kernel, group_sizes, runtime):
        return 2 * (x @ kernel.parts["codes"].astype(x.dtype)) * kernel.parts["scales"]

    monkeypatch.setattr(FP8Columns, "multiply", multiply)
    # Another block size, so that no other test's compiled program serves.
    model = load_model(tiny.save(tmp_path), base_config={"quantization": {"model": "fp8_columns", "block_size": 2}})
    doubled = {name: weight * (1 + ("_proj" in name)) for name, weight in quantized()[1].items()}
    np.testing.assert_allclose(model(IDS).logits[0], tiny.logits(IDS[0], doubled), atol=1e-4)


@pytest.mark.parametrize(
    ("skipped", "config", "message"),
    [
        ("1.mlp.up_proj", {}, r"lacks model.layers.1.mlp.up_proj.weight_scale, which the quantization_config"),
        ("o_proj", {"intermediate_size": 8}, r"codes of model.layers.0.mlp.gate_proj.weight has shape \(16, 24\)"),
        ("nothing", {}, "doesn't use: model.layers.0.self_attn.o_proj.weight_scale"),
        ("o_proj", {"quantization_config": {"quant_method": "hqq"}}, "holds quantized weights"),
        ("o_proj", {"quantization_config": {"quant_method": "int8"}}, "holds quantized weights"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(skipped, config, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_model(tiny.save(tmp_path, quantized(skipped)[0], **{"quantization_config": QUANTIZATION} | config))
