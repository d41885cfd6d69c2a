"""Published quantized formats, against what each one's own library decodes."""

import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

from easydel.inference import SamplingParams, eSurge
from easydel.infra.base_module.lora.projections import projections
from easydel.modules import load_model, lora
from tests.models import towers
from tests.models.adapters import adapted
from tests.models.devices import run_on_eight
from tests.models.published import FIXTURES, IDS, NAMES, copy, decoded, read, unquantized

QUERY = "model.layers.0.self_attn.q_proj"
ONE_OF_EACH = ["awq", "compressed_int4_channels", "fp8_blocks", "gptq_channels", "mxfp4", "nf4_double"]


def cases(names, quick=(), heavy=()):
    marks = dict.fromkeys(heavy, pytest.mark.heavy) | dict.fromkeys(quick, ())
    return [pytest.param(name, marks=marks.get(name, pytest.mark.slow)) for name in names]


def assert_exports(model, weights, folder):
    model.save_pretrained(folder)
    exported = read(folder)
    assert exported.keys() == weights.keys()
    for name, weight in weights.items():
        np.testing.assert_allclose(exported[name], weight, rtol=3e-7, err_msg=name)
    assert "quantiz" not in (folder / "config.json").read_text()


def gradients(model):
    graph, factors, frozen = nnx.split(model, lora.trainable_filter(model), ...)
    loss = jax.value_and_grad(lambda f, rest: (nnx.merge(graph, f, rest)(IDS).logits ** 2).mean())
    return jax.tree.leaves(jax.jit(loss)(factors, frozen))


def shapes(model):
    return [(path, leaf.shape, leaf.dtype) for path, leaf in jax.tree.leaves_with_path(model)]


@pytest.mark.parametrize("name", cases(NAMES, ONE_OF_EACH, NAMES))
def test_it_stays_packed_and_decodes_as_its_library_does(name, tmp_path):
    model = load_model(FIXTURES / name)
    assert lora.is_quantized(model)
    assert shapes(model) == shapes(load_model(FIXTURES / name, abstract=True))
    assert_exports(model, decoded(name), tmp_path)


@pytest.mark.parametrize("name", cases(NAMES, ["nf4_with_a_wide_layer"], ["gptq_v2", "mxfp4", "nf4_gpt2"]))
def test_widened_it_is_the_unquantized_model(name, tmp_path):
    model = load_model(FIXTURES / name, widen=True)
    assert shapes(model) == shapes(load_model(unquantized(name, tmp_path / "plain"), abstract=True))
    assert_exports(model, decoded(name), tmp_path / "out")


@pytest.mark.parametrize("name", cases([*ONE_OF_EACH, "gptq_reordered"]))
def test_an_adapter_has_the_gradients_that_it_has_on_the_decoded_weights(name, tmp_path):
    packed, plain = (adapted(load_model(folder)) for folder in (FIXTURES / name, unquantized(name, tmp_path / "plain")))
    for ours, expected in zip(gradients(packed), gradients(plain), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "name", cases(["fp8_blocks", "gptq_v2", "mxfp4", "nf4_with_a_wide_layer"], heavy=["fp8_blocks"])
)
def test_single_tokens_follow_the_decoded_weights(name, tmp_path):
    """A token has fewer choices than there are experts, so only those are decoded."""
    tokens = load_model(FIXTURES / name).generate(IDS[:1], max_new_tokens=6, do_sample=False, eos_token_id=[])
    expected = load_model(unquantized(name, tmp_path / "plain"))(tokens).logits.argmax(-1)
    np.testing.assert_array_equal(tokens[:, 8:], expected[:, 7:-1])


@pytest.mark.parametrize("name", cases(["fp8_blocks", "gptq_v2", "mxfp4"]))
def test_the_engine_follows_the_decoded_weights(name, tmp_path):
    prompt, greedy = IDS[0].tolist(), SamplingParams(max_tokens=6, temperature=0, ignore_eos=True)
    engine = eSurge(load_model(FIXTURES / name), max_model_len=16, max_num_seqs=1, precompile=False)
    tokens = engine.generate([prompt], greedy)[0].outputs[0].token_ids
    expected = load_model(unquantized(name, tmp_path / "plain"))(np.array([prompt + tokens])).logits.argmax(-1)
    assert tokens == expected[0, 7:-1].tolist() and len(tokens) == 6


@pytest.mark.parametrize(
    ("name", "settings", "bits"),
    [
        ("fp8_tensors", {"weight_block_size": [128, 128]}, 8 + 32 / 128),
        ("nf4_double", {}, 4 + 32 / 64),
        ("awq", {"group_size": 128}, 4 + 40 / 128),
        ("mxfp4", {}, 4 + 8 / 32),
    ],
)
def test_a_weight_takes_its_code_and_a_share_of_a_scale(name, settings, bits, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 512}
    mlp = load_model(copy(name, tmp_path / "in", None, settings, **sizes), abstract=True).model.layers.runs[0].mlp
    kernel = getattr(mlp, "experts", mlp).down_proj.quantized
    assert 8 * sum(part.size * part.dtype.itemsize for part in kernel.parts.values()) == bits * np.prod(kernel.shape)


def test_a_layer_that_was_left_wide_does_not_widen_the_others():
    layers = load_model(FIXTURES / "nf4_with_a_wide_layer").model.layers
    assert [layers.runs[run].mlp.up_proj.quantized is None for run, _ in layers.places()] == [False, True, False]


@pytest.mark.parametrize(
    ("family", "skipped"),
    [
        ("mistral3", ["model.vision_tower", "model.multi_modal_projector", "model.language_model.layers.1.mlp"]),
        ("mistral3", ["vision_tower", "multi_modal_projector", "language_model.model.layers.1.mlp"]),
        ("gemma3", ["model.vision_tower.vision_model.encoder", "model.language_model.layers.1.mlp"]),
        ("qwen2_vl", ["model.visual", "model.language_model.layers.1.mlp"]),
    ],
)
def test_skipped_modules_go_by_their_names_in_any_version_of_transformers(family, skipped, tmp_path):
    text = towers.ARCHITECTURES[family][1]["text_config"] | {"num_hidden_layers": 3}
    quantization = {"quant_method": "fp8", "weight_block_size": None, "modules_to_not_convert": skipped}
    folder = towers.describe(tmp_path, family, text_config=text, quantization_config=quantization)
    found = list(projections(load_model(folder, abstract=True)))
    wide = {one.name for one in found if one.linear.quantized is None}
    assert wide == {one.name for one in found if "language_model" not in one.name or "layers.1.mlp" in one.name}


@pytest.mark.heavy
def test_the_tensors_decide_where_the_config_is_silent(tmp_path, caplog):
    model = load_model(copy("nf4_with_a_wide_layer", tmp_path / "in", None, {"llm_int8_skip_modules": None}))
    assert "only some of their layers or experts are quantized: model.layers.*.mlp.gate_proj.weight" in caplog.text
    assert_exports(model, decoded("nf4_with_a_wide_layer"), tmp_path / "out")


@pytest.mark.heavy
def test_it_may_be_held_in_another_format(tmp_path):
    int8 = {"base_config": {"quantization": {"model": "int8"}}}
    load_model(unquantized("gptq_channels", tmp_path / "plain"), **int8).save_pretrained(tmp_path / "expected")
    assert_exports(load_model(FIXTURES / "gptq_channels", **int8), read(tmp_path / "expected"), tmp_path / "out")


def test_from_scratch_only_the_sizes_count(tmp_path):
    model = load_model(copy("awq", tmp_path / "in", None, {"quant_method": "hqq"}), from_scratch=True)
    assert not lora.is_quantized(model)


def compressed(**weights):
    return {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}}


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("awq", {"quant_method": "hqq"}, "the quant_method 'hqq', which is not supported"),
        ("awq", {"quant_method": None}, "has no quant_method"),
        ("awq", {"version": "GEMV"}, "'awq' with version 'GEMV'"),
        ("awq", {"backend": "llm-awq"}, "'awq' with backend 'llm-awq'"),
        ("awq", {"group_size": 0}, "'awq' with group_size 0"),
        ("awq", {"modules_to_not_convert": ["("]}, "for awq is malformed"),
        ("gptq_v2", {"bits": 8}, "'gptq' with bits 8"),
        ("gptq_v2", {"checkpoint_format": "marlin"}, "'gptq' with checkpoint_format 'marlin'"),
        ("gptq_v2", {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "'gptq' with other settings for .* under dynamic"),
        ("nf4_double", {"bnb_4bit_quant_type": "fp4"}, "'bitsandbytes' with bnb_4bit_quant_type 'fp4'"),
        ("nf4_double", {"load_in_8bit": True}, "'bitsandbytes' with load_in_8bit True"),
        ("fp8_blocks", {"expert_dtype": "fp4"}, "'fp8' with expert_dtype 'fp4'"),
        ("compressed_int4", {"format": "nvfp4-pack-quantized"}, "with format 'nvfp4-pack-quantized'"),
        ("compressed_int4", compressed(num_bits=8, type="int"), "with int8 weights"),
        ("compressed_int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "'sparse-24-bitmask'"),
        ("compressed_int4", {"transform_config": {"config_groups": {}}}, "with a transform_config"),
        ("compressed_int4", {"config_groups": None}, "for compressed-tensors is malformed"),
    ],
)
def test_another_scheme_is_refused_by_name_before_any_weight_is_sought(name, changes, named, tmp_path):
    (copy(name, tmp_path / "in", None, changes) / "model.safetensors").unlink()
    for abstract in False, True:
        with pytest.raises(ValueError, match=named):
            load_model(tmp_path / "in", abstract=abstract)


@pytest.mark.parametrize(
    ("name", "tensors", "changes", "message"),
    [
        ("awq", {f"{QUERY}.qzeros": None}, {}, f"{QUERY}.weight is not as .* says: it lacks its 'zeros'"),
        ("awq", {f"{QUERY}.scales": None}, {}, f"lacks weights .*{QUERY}.weight"),
        ("awq", {f"{QUERY}.bias": np.ones(32, "f")}, {}, f"doesn't use: {QUERY}.bias"),
        ("awq", {}, {"group_size": 32}, r"its zeros come to uint8 \(2, 1, 32\), not uint8 \(1, 1, 32\)"),
        ("gptq_reordered", {}, {"desc_act": False}, "its g_idx reorders the inputs, though act-order is off"),
        ("gptq_reordered", {f"{QUERY}.g_idx": np.arange(32)}, {}, "its g_idx doesn't put 32 inputs in 2 groups"),
        ("fp8_blocks", {}, {"weight_block_size": [16, 16]}, "don't make . tiles of 16"),
        ("fp8_tensors", {f"{QUERY}.weight": np.ones((32, 32), "i1")}, {}, "its codes come to int8"),
        ("fp8_tensors", {f"{QUERY}.weight_scale_inv": None}, {}, "is stored as F8_E4M3, with no scales"),
        ("nf4_with_a_wide_layer", {f"{QUERY}.weight.quant_map": np.ones(16, "f")}, {}, "levels of NF4"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(name, tensors, changes, message, tmp_path):
    stored = {key: value for key, value in (read(FIXTURES / name) | tensors).items() if value is not None}
    with pytest.raises(ValueError, match=message):
        load_model(copy(name, tmp_path / "in", stored, changes))


def check_on_a_mesh(name, folder):
    mesh = {"axis_names": ("fsdp", "ep", "tp"), "axis_dims": (2, 2, 2)}
    assert_exports(load_model(FIXTURES / name, sharding=mesh, widen=True), decoded(name), folder / "widened")
    sharded, alone = (load_model(FIXTURES / name, sharding=on) for on in (mesh, None))
    assert_exports(sharded, decoded(name), folder / "packed")
    codes = [leaf for path, leaf in jax.tree.leaves_with_path(sharded) if "codes" in jax.tree_util.keystr(path)]
    assert 2 * sum(leaf.addressable_shards[0].data.size for leaf in codes) < sum(leaf.size for leaf in codes)
    for ours, expected in zip(gradients(adapted(sharded)), gradients(adapted(alone)), strict=True):
        np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", cases(["fp8_blocks", "gptq_v2", "mxfp4", "nf4_with_a_wide_layer"], heavy=["gptq_v2"]))
def test_on_eight_devices(name, tmp_path):
    run_on_eight("tests.models.test_published", name, tmp_path)


if __name__ == "__main__":
    check_on_a_mesh(sys.argv[1], Path(sys.argv[2]))
