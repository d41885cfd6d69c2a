"""NF4 and int8 kernels, against their definitions."""

import sys
from pathlib import Path
from statistics import NormalDist

import jax
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from easydel.modules import load_model, lora
from tests.models.adapters import IDS, adapted, logits, tiny
from tests.models.devices import run_on_eight

EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}


def quantized(name, block_size=32):
    return {"base_config": {"quantization": {"model": name, "block_size": block_size}}}


def levels(name):
    if name == "int8":
        return np.arange(-127, 128) / 127
    # The QLoRA paper's: evenly spaced quantiles of a normal distribution, seven below zero and eight above.
    edge, quantile = 1 - (1 / 30 + 1 / 32) / 2, np.vectorize(NormalDist().inv_cdf)
    return np.r_[-quantile(np.linspace(edge, 0.5, 8)), quantile(np.linspace(0.5, edge, 9))[1:]] / quantile(edge)


def rounded(weight, name):
    """Each run of 32 inputs goes to the nearest levels, scaled to its largest value. `weight` is [outputs, inputs]."""
    blocks = []
    for block in np.split(weight.astype(float), range(32, weight.shape[1], 32), axis=1):
        grid = abs(block).max(1)[:, None] * levels(name)
        blocks.append(np.take_along_axis(grid, abs(block[..., None] - grid[:, None]).argmin(-1), 1))
    return np.concatenate(blocks, 1)


@pytest.mark.parametrize("name", ["nf4", "int8"])
def test_projections_take_the_nearest_level_and_the_rest_is_untouched(name, tmp_path):
    tiny().save_pretrained(tmp_path / "base")
    model = load_model(tmp_path / "base", **quantized(name))
    model.save_pretrained(tmp_path / "rounded")
    exported = load_file(tmp_path / "rounded/model.safetensors")
    for key, weight in load_file(tmp_path / "base/model.safetensors").items():
        expected = rounded(weight, name) if "_proj" in key else weight
        np.testing.assert_allclose(exported[key], expected, atol=1e-6, err_msg=key)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["mixtral", "gpt_oss"])
def test_quantized_experts_compute_what_their_export_does(model_type, tmp_path):
    model = adapted(tiny(model_type, config=EXPERTS | {"head_dim": 8}, **quantized("int8")))
    model.save_pretrained(tmp_path)
    np.testing.assert_allclose(logits(model), logits(load_model(tmp_path)), atol=1e-4)


@pytest.mark.slow
def test_generation_with_an_adapter_gives_the_merged_models_tokens(tmp_path):
    model = adapted(tiny(**quantized("nf4")), dropout=0.5)
    model.save_pretrained(tmp_path)
    model.train()
    tokens = model.generate(IDS[:, :6], max_new_tokens=6, do_sample=False)
    np.testing.assert_array_equal(load_model(tmp_path)(tokens).logits.argmax(-1)[:, 5:-1], tokens[:, 6:])


@pytest.mark.parametrize(("name", "bits"), [("nf4", 4.5), ("int8", 8.5)])
def test_a_weight_takes_its_code_and_a_share_of_a_scale(name, bits, tmp_path):
    tiny().save_pretrained(tmp_path)
    model = load_model(tmp_path, abstract=True, hidden_size=128, intermediate_size=256, **quantized(name, None))
    mlp = model.model.layers.runs[0].mlp
    assert sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(mlp)) * 8 == bits * 2 * 3 * 128 * 256
    assert not nnx.state(mlp, lora.trainable_filter(model))


@pytest.mark.parametrize(("name", "size", "message"), [("nf8", 64, "nf4 or int8"), ("nf4", 7, "even")])
def test_bad_settings_are_refused(name, size, message):
    with pytest.raises(ValueError, match=message):
        tiny(**quantized(name, size))


def test_without_eformer_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "eformer.ops.quantization", None)
    monkeypatch.delitem(sys.modules, "easydel.infra.base_module.quant.blockwise", raising=False)
    with pytest.raises(ImportError, match=r"easydel-models\[quant\]"):
        tiny(**quantized("int8"))


def on_a_mesh_and_on_one_device(folder):
    tiny("mixtral", config=EXPERTS | {"num_hidden_layers": 1}).save_pretrained(folder)
    assert "eformer" not in sys.modules
    mesh = {"axis_names": ("fsdp", "ep", "tp"), "axis_dims": (2, 2, 2)}
    return [adapted(load_model(folder, sharding=on, **quantized("nf4", 8))) for on in (mesh, None)]


def codes_and_factors_are_sharded_like_the_kernel(folder):
    models = on_a_mesh_and_on_one_device(folder)
    assert not {"ray", "google.cloud.storage", "eformer.paths"} & sys.modules.keys()
    up = models[0].model.layers.runs[0].mlp.experts.up_proj
    parts = [part.get_value().addressable_shards[0].data for part in (up.quantized.codes, up.adapter.a, up.adapter.b)]
    assert [part.shape for part in parts] == [(1, 2, 2, 4, 24), (1, 2, 4, 16), (1, 2, 4, 24)]
    for index, model in enumerate(models):
        lora.save_adapter(model, folder / str(index))
    assert len({path.read_bytes() for path in folder.glob("?/adapter_model.safetensors")}) == 1


def gradients_match_one_device(folder):
    def gradients(model):
        graph, factors, frozen = nnx.split(model, lora.trainable_filter(model), ...)
        loss = jax.grad(lambda f, rest: (nnx.merge(graph, f, rest)(IDS).logits ** 2).mean())
        return jax.tree.leaves(jax.jit(loss)(factors, frozen))

    for sharded, alone in zip(*map(gradients, on_a_mesh_and_on_one_device(folder)), strict=True):
        np.testing.assert_allclose(sharded, alone, atol=1e-5)


@pytest.mark.parametrize(
    "check",
    [codes_and_factors_are_sharded_like_the_kernel, pytest.param(gradients_match_one_device, marks=pytest.mark.slow)],
)
def test_on_eight_devices(check, tmp_path):
    run_on_eight("tests.models.test_quantization", check.__name__, tmp_path)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
