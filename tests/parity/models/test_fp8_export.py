"""Exports in fp8, as the compressed-tensors library decodes them for transformers."""

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from easydel.modules import load_model
from tests.parity.models import suite, test_decoders, test_hybrids, test_vision_language
from tests.parity.trainers.test_gguf import SIZES

IDS = np.arange(40).reshape(2, 20)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 24}
CASES = test_decoders.FAMILIES | test_hybrids.FAMILIES | test_vision_language.FAMILIES | test_vision_language.VARIANTS
WITH_MORE = ("deepseek_v3", "gemma4-causal-with-audio", "mixtral", "qwen3_next", "llava", "qwen2_5_vl", "qwen3_5_moe")


def saved(folder, family, **settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        family, **SIZES | {"vocab_size": 99, "initializer_range": 0.05} | settings
    )
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return load_model(folder)


def assert_rounded(decoded, weight):
    """Half a step of e4m3, whose smallest is 2^-9 of a row's scale, and then bfloat16's rounding."""
    floor = weight.nan_to_num(posinf=0, neginf=0).abs().max().item() / 448 * 2**-9
    torch.testing.assert_close(decoded.float(), weight, rtol=2**-4 + 2**-8, atol=floor)


@pytest.mark.parametrize(
    ("family", "settings"),
    [("qwen2", {"tie_word_embeddings": True}), pytest.param("phi3", {}, marks=pytest.mark.slow)],
)
def test_the_library_decodes_it(family, settings, tmp_path):
    saved(tmp_path / "wide", family, **settings).save_pretrained(tmp_path / "fp8", dtype="fp8")
    wide, stored = (load_file(tmp_path / name / "model.safetensors") for name in ("wide", "fp8"))
    assert {name for name in stored if stored[name].dtype == torch.float8_e4m3fn} == {
        n for n in wide if "proj.weight" in n
    }
    decoding = transformers.CompressedTensorsConfig(dequantize=True)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "fp8", quantization_config=decoding)
    decoded = theirs.state_dict()
    for name, weight in wide.items():
        assert_rounded(decoded[name], weight)


def test_experts_are_quantized_and_their_router_is_not(tmp_path):
    model = saved(tmp_path / "wide", "qwen3_moe", **EXPERTS)
    model.save_pretrained(tmp_path / "fp8", dtype="fp8")
    stored, block = load_file(tmp_path / "fp8/model.safetensors"), "model.layers.1.mlp"
    assert stored[f"{block}.experts.3.down_proj.weight_scale"].shape == (64, 1)
    ignored = transformers.AutoConfig.from_pretrained(tmp_path / "fp8").quantization_config["ignore"]
    assert stored[f"{block}.gate.weight"].dtype == torch.bfloat16 and f"{block}.gate" in ignored
    again, before = (np.ravel(one(IDS).logits) for one in (load_model(tmp_path / "fp8"), model))
    assert np.corrcoef(again, before)[0, 1] > 0.99


@pytest.mark.parametrize("case", suite.sampled({name: CASES[name] for name in WITH_MORE}, WITH_MORE[:2]))
def test_transformers_loads_experts_and_towers(case, tmp_path):
    case.save(tmp_path / "wide")
    load_model(tmp_path / "wide").save_pretrained(tmp_path / "fp8", dtype="fp8")
    options = {"quantization_config": transformers.CompressedTensorsConfig(dequantize=True)} | suite.PLAIN
    theirs, report = getattr(transformers, case.auto).from_pretrained(
        tmp_path / "fp8", output_loading_info=True, **options
    )
    assert not any(report.values()), report
    for name, weight in case.load_reference(tmp_path / "wide").state_dict().items():
        if name.endswith("e_score_correction_bias"):  # Rounded, it would choose other experts.
            assert torch.equal(theirs.state_dict()[name], weight)
        else:
            assert_rounded(theirs.state_dict()[name], weight)


def test_a_family_without_linear_layers_is_refused(tmp_path):
    with pytest.raises(ValueError, match="A gpt2 model can't be exported in fp8"):
        saved(tmp_path / "wide", "gpt2", num_key_value_heads=4).save_pretrained(tmp_path / "fp8", dtype="fp8")
