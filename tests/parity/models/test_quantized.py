"""Quantized checkpoints with transformers and PEFT. tests/models/test_published.py has each format's decoding."""

import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

from easydel.infra.base_module.hf.table import entries
from easydel.infra.base_module.lora.projections import linears
from easydel.modules import load_model
from tests.models import published
from tests.models.adapters import adapted
from tests.models.test_published import ONE_OF_EACH, assert_exports
from tests.parity.models import suite
from tests.parity.models.test_lora import check_saved, our_output

FP8 = transformers.FineGrainedFP8Config(weight_block_size=(4, 4))
QUANTIZER = SimpleNamespace(quantization_config=FP8)
QUICK = ("llama4_text", "qwen3_vl_moe", "qwen3_5_text", "gemma4_text-experts")


def pytest_generate_tests(metafunc):
    if "family" in metafunc.fixturenames:
        metafunc.parametrize("family", suite.sampled(suite.families(), QUICK))


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in ("mxfp4", "awq") else pytest.mark.slow) for n in ONE_OF_EACH]
)
def test_transformers_loads_the_export_and_peft_the_adapter(name, tmp_path):
    base = published.unquantized(name, tmp_path / "base")
    config = json.loads((base / "config.json").read_text())
    del config["quantization_config"]
    (base / "config.json").write_text(json.dumps(config | {"dtype": "float32"}))
    model, case = adapted(load_model(published.FIXTURES / name)), suite.Case(config["model_type"], {})
    check_saved(case, model, tmp_path, our_output(case, model, transformers.AutoConfig.from_pretrained(base)))


def quantize(folder, chosen):
    """Puts some of a checkpoint's tensors in FP8, and gives all of them as transformers decodes them."""
    tensors, stored = load_file(folder / "model.safetensors"), {}
    for name, weight in tensors.items():
        if chosen(name):
            rows, columns = weight.shape[-2:]
            padded = torch.nn.functional.pad(weight, (0, -columns % 4, 0, -rows % 4))
            codes, scales = Fp8Quantize(QUANTIZER).convert({name: padded}).values()
            tensors[name] = Fp8Dequantize(QUANTIZER)._dequantize_one(codes, scales)[..., :rows, :columns]
            weight, stored[f"{name}_scale_inv"] = codes[..., :rows, :columns].contiguous(), scales
        stored[name] = weight
    save_file(stored, folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": FP8.to_dict()}))
    return {name: weight.numpy() for name, weight in tensors.items()}


def test_every_projection_of_a_family_stays_packed(family, tmp_path):
    family.save(tmp_path)
    plain = load_model(tmp_path)
    key = plain.weight_table.key
    kernels = {key(name) for e in entries(plain) if e.linear and not e.linear.is_head for _, name in e.tensors()}
    decoded = quantize(tmp_path, lambda name: key(name) in kernels)
    model = load_model(tmp_path)
    assert all(linear.quantized or linear.is_head for _, linear in linears(model))
    assert_exports(model, decoded, tmp_path / "export")
    suite.check_outputs((family, None, family.load_reference(tmp_path / "export"), model))


@pytest.mark.parametrize("widen", [False, True])
@pytest.mark.parametrize("quantized", [r"experts\.\d", r"experts\.1\.up"], ids=["all", "one"])
def test_experts_that_were_taken_apart_are_joined(quantized, widen, tmp_path):
    """Llama 4 in FP8 has a module for each expert, where the unquantized one has [experts, inputs, outputs]."""
    suite.families()["llama4_text"].save(tmp_path)
    tensors, pieces = load_file(tmp_path / "model.safetensors"), {}
    for name in [name for name in tensors if ".experts." in name]:
        (block, _, role), whole = name.rpartition("."), tensors.pop(name)
        roles = ["gate_proj", "up_proj"] if role == "gate_up_proj" else [role]
        pieces[name] = [[f"{block}.{index}.{one}.weight" for one in roles] for index in range(len(whole))]
        for names, expert in zip(pieces[name], whole, strict=True):
            tensors |= {key: half.T.contiguous() for key, half in zip(names, expert.chunk(len(roles), 1), strict=True)}
    save_file(tensors, tmp_path / "model.safetensors")
    decoded = quantize(tmp_path, re.compile(quantized).search)
    for name, experts in pieces.items():
        decoded[name] = np.stack([np.hstack([decoded.pop(key).T for key in names]) for names in experts])
    model = load_model(tmp_path, widen=widen)
    packed = {linear.quantized is not None for _, linear in linears(model) if linear.groups}
    assert packed == {not widen and "up" not in quantized}
    assert_exports(model, decoded, tmp_path / "export")


def test_a_layer_that_passes_through_is_decoded(tmp_path):
    case = suite.families()["deepseek_v3"]
    case.save(tmp_path)
    extra = f"model.layers.{case.config['num_hidden_layers']}.eh_proj.weight"
    save_file(load_file(tmp_path / "model.safetensors") | {extra: torch.randn(6, 10)}, tmp_path / "model.safetensors")
    decoded = quantize(tmp_path, lambda name: name.endswith("_proj.weight"))
    assert_exports(load_model(tmp_path), decoded, tmp_path / "export")
