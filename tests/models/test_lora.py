"""LoRA without PEFT at hand: what is trained, what it computes, and what is refused."""

import json
import re
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from easydel.infra.factory import TaskType
from easydel.modules import load_model, lora
from easydel.modules.layers import Dropout
from tests.models.adapters import IDS, adapted, logits, tiny

FILE = "adapter_model.safetensors"
QUERY = "base_model.model.model.layers.0.self_attn.q_proj"


def trainable(model):
    state = nnx.to_flat_state(nnx.state(model, lora.trainable_filter(model)))
    return {".".join(map(str, path)): np.asarray(weight.get_value()) for path, weight in state}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """A folder with base/, adapter/ and export/, and the model that they came from."""
    folder, model = tmp_path_factory.mktemp("saved"), tiny()
    model.save_pretrained(folder / "base")
    lora.save_adapter(adapted(model, dropout=0.5), folder / "adapter")
    model.save_pretrained(folder / "export")
    return folder, model


def edited(saved, target, config=None, tensors=None):
    """A copy of the adapter with changes. A tensor of None is removed."""
    folder = shutil.copytree(saved[0] / "adapter", target / "edited")
    values = json.loads((folder / "adapter_config.json").read_text()) | (config or {})
    (folder / "adapter_config.json").write_text(json.dumps(values))
    changed = load_file(folder / FILE) | (tensors or {})
    save_file({name: tensor for name, tensor in changed.items() if tensor is not None}, folder / FILE)
    return folder


def test_a_new_adapter_covers_all_but_the_head_and_changes_nothing():
    model = tiny()
    assert len(trainable(model)) == len(jax.tree.leaves(nnx.state(model, nnx.Param)))
    before = logits(model)
    lora.add_lora(model, rank=4, dropout=0.5)
    np.testing.assert_allclose(logits(model), before, atol=1e-6)
    per_rank = 2 * (32 + 32) + 2 * (32 + 16) + 3 * (32 + 48)
    assert sum(weight.size for weight in trainable(model).values()) == 2 * 4 * per_rank
    first, second = trainable(model)["model.layers.runs.0.mlp.down_proj.adapter.a"]
    assert 0.9 * 48**-0.5 < abs(first).max() <= 48**-0.5
    assert not np.allclose(first, second)


def test_factors_are_float32_and_a_task_head_trains_whole():
    model = tiny(task=TaskType.SEQUENCE_CLASSIFICATION, param_dtype="bfloat16")
    lora.add_lora(model, target_modules=".*q_proj|score")
    query = "model.layers.runs.0.self_attn.q_proj.adapter"
    dtypes = {name: weight.dtype for name, weight in trainable(model).items()}
    assert dtypes == {f"{query}.a": "float32", f"{query}.b": "float32", "score.kernel": "bfloat16"}


def test_the_export_is_the_base_plus_the_scaled_product(saved):
    folder, model = saved
    expected, factors = load_file(folder / "base/model.safetensors"), load_file(folder / "adapter" / FILE)
    for name in [name for name in expected if name.endswith("_proj.weight")]:
        a, b = (factors.pop(f"base_model.model.{name[:-7]}.lora_{side}.weight").astype(float) for side in "AB")
        expected[name] = expected[name] + 6 / 4 * b @ a
    assert not factors
    exported = load_file(folder / "export/model.safetensors")
    assert exported.keys() == expected.keys()
    for name, tensor in exported.items():
        np.testing.assert_allclose(tensor, expected[name], atol=1e-7, rtol=1e-6, err_msg=name)
    np.testing.assert_allclose(logits(model), logits(load_model(folder / "export")), atol=1e-4)


def test_without_adapter_is_the_base_in_evaluation_mode_on_the_same_arrays():
    model = tiny(config={"attention_dropout": 0.5})
    expected = logits(model)
    adapted(model).train()
    np.testing.assert_allclose(jax.jit(lambda m: lora.without_adapter(m)(IDS).logits)(model), expected, atol=1e-5)
    view = lora.without_adapter(model)
    assert view.lm_head.kernel.get_value() is model.lm_head.kernel.get_value()
    assert (lora.has_adapter(model), lora.has_adapter(view), model.model.dropout.deterministic) == (True, False, False)


@pytest.mark.parametrize("targets", [pytest.param(["down_proj"], marks=pytest.mark.slow), ["lm_head"]])
def test_dropout_has_a_switch_of_its_own(targets):
    @nnx.jit
    def draw(model):
        lora.set_adapter_dropout(model, True)
        return model(IDS).logits

    model = adapted(tiny(), dropout=0.5, target_modules=targets)
    assert abs(draw(model) - draw(model)).max() > 0.01
    lora.set_adapter_dropout(model, False)
    assert not any(part.active for _, part in nnx.iter_modules(model) if isinstance(part, Dropout))


def test_a_layer_that_is_left_out_gets_no_gradient_and_is_not_saved(tmp_path):
    model = adapted(tiny(), target_modules=["1.self_attn.v_proj"])
    graph, factors, frozen = nnx.split(model, lora.trainable_filter(model), ...)
    gradients = jax.jit(jax.grad(lambda f, rest: nnx.merge(graph, f, rest)(IDS).logits.sum()))(factors, frozen)
    assert [np.any(g, axis=(1, 2)).tolist() for g in jax.tree.leaves(gradients)] == [[False, True]] * 2
    lora.save_adapter(model, tmp_path)
    assert {name.split(".lora_")[0] for name in load_file(tmp_path / FILE)} == {
        "base_model.model.model.layers.1.self_attn.v_proj"
    }


@pytest.mark.parametrize(
    "settings",
    [
        {"base_config": {"quantization": {"model": "nf4"}}},
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"dtype": "bfloat16"}, marks=pytest.mark.slow),
    ],
    ids=["nf4", "float32", "bfloat16"],
)
def test_the_compiled_step_neither_differentiates_nor_keeps_a_frozen_kernel(settings, tmp_path):
    tiny(config={"num_hidden_layers": 1}).save_pretrained(tmp_path)
    sizes = {"num_hidden_layers": 32, "hidden_size": 256, "intermediate_size": 768}
    model = load_model(tmp_path, abstract=True, **sizes, **settings)
    lora.add_lora(model, rank=2)
    graph, factors, frozen = nnx.split(model, lora.trainable_filter(model), ...)
    loss = jax.grad(lambda f, rest: nnx.merge(graph, f, rest)(IDS[:1, :3]).logits.sum())
    step = jax.jit(loss).lower(factors, frozen)
    products = set(re.findall(r"dot_general.*-> tensor<(\d+x\d+)x\w?f\d+>", step.as_text()))
    assert "3x768" in products
    assert not products & {"256x768", "768x256", "256x256", "256x128", "128x256", "256x67", "67x256"}
    kernels = 32 * 256 * (3 * 768 + 2 * 256 + 2 * 128)
    assert step.compile().memory_analysis().temp_size_in_bytes < kernels / 2


@pytest.mark.parametrize(
    ("model_type", "config", "options", "message"),
    [
        ("llama", {}, {"target_modules": ["q_proj", "qproj"]}, "qproj names no linear layer.*o_proj, q_proj"),
        ("llama", {}, {"target_modules": "proj"}, "names no linear layer"),
        ("llama", {}, {"target_modules": "*.q_proj"}, "not a regular expression"),
        ("llama", {}, {"target_modules": []}, "is empty"),
        ("llama", {}, {"rank": 0}, "rank of at least 1"),
        ("llama", {}, {"dropout": 1.0}, "below 1"),
        ("llama", {"tie_word_embeddings": True}, {"target_modules": ["q_proj", "lm_head"]}, "lm_head and .* are tied"),
        ("mixtral", {}, {"target_modules": ["w1", "w2"]}, "both w1 and w3"),
    ],
)
def test_bad_settings_leave_the_model_as_it_was(model_type, config, options, message):
    model = tiny(model_type, config=config)
    with pytest.raises(ValueError, match=message):
        lora.add_lora(model, **options)
    assert not lora.has_adapter(model)


def test_a_model_has_one_adapter_at_most(saved, tmp_path):
    folder, model = saved
    with pytest.raises(ValueError, match="already has an adapter"):
        lora.load_adapter(model, folder / "adapter")
    with pytest.raises(ValueError, match="no adapter to save"):
        lora.save_adapter(tiny(), tmp_path)


def test_a_loaded_adapter_is_saved_again_byte_for_byte(saved, tmp_path):
    folder, model = saved
    loaded = load_model(folder / "base", adapter=folder / "adapter")
    np.testing.assert_array_equal(logits(loaded), logits(model))
    lora.save_adapter(loaded, tmp_path)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["adapter_config.json", FILE]
    for path in tmp_path.iterdir():
        assert path.read_bytes() == (folder / "adapter" / path.name).read_bytes()
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    assert [config[key] for key in ("r", "lora_alpha", "lora_dropout", "task_type")] == [4, 6, 0.5, "CAUSAL_LM"]


def test_sixteen_bit_tensors_and_an_edited_config_load(saved, tmp_path):
    narrow = {name: t.astype(ml_dtypes.bfloat16) for name, t in load_file(saved[0] / "adapter" / FILE).items()}
    folder = edited(saved, tmp_path, {"a_later_option": None, "another": False}, narrow)
    text = (folder / "adapter_config.json").read_text()
    (folder / "adapter_config.json").write_text(text.replace(", ", ",\r\n"), encoding="utf-8-sig")
    lora.save_adapter(load_model(saved[0] / "base", adapter=folder), tmp_path / "again")
    np.testing.assert_equal(load_file(tmp_path / "again" / FILE), {n: t.astype("f") for n, t in narrow.items()})


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({"peft_type": "IA3"}, {}, "peft_type='IA3'"),
        ({"a_later_option": 3}, {}, "a_later_option=3"),
        ({"lora_alpha": "16"}, {}, "lora_alpha in adapter_config.json must be a positive number"),
        ({"r": 8}, {}, "has rank 4, but adapter_config.json says 8"),
        ({"alpha_pattern": {"(": 1}}, {}, "not a regular expression"),
        ({}, {f"{QUERY}.lora_B.weight": None}, "q_proj must have the two matrices"),
        ({}, {f"{QUERY}.lora_A.weight": np.ones((4, 64), "f")}, "is this its base model"),
        ({}, {"base_model.model.score.weight": np.ones((2, 32), "f")}, "no place for .*score.weight"),
        ({}, {"base_model.model.lm_head.base_layer.weight": np.ones((67, 32), "f")}, "another base model"),
    ],
)
def test_an_adapter_that_does_not_fit_leaves_the_model_as_it_was(saved, tmp_path, config, tensors, message):
    model = tiny()
    with pytest.raises(ValueError, match=message):
        lora.load_adapter(model, edited(saved, tmp_path, config, tensors))
    assert not lora.has_adapter(model)


def test_a_wrong_or_damaged_folder_is_named_before_any_weight_is_read(saved, tmp_path):
    shutil.copy(saved[0] / "base/config.json", tmp_path)
    with pytest.raises(FileNotFoundError, match=r"did you mean .*adapter\?"):
        load_model(tmp_path, adapter=saved[0])
    folder = edited(saved, tmp_path)
    (folder / FILE).write_bytes((folder / FILE).read_bytes()[:-9])
    with pytest.raises(OSError, match="cut short"):
        load_model(tmp_path, adapter=folder)
    (folder / FILE).rename(folder / "adapter_model.bin")
    with pytest.raises(ValueError, match="pickled"):
        load_model(tmp_path, adapter=folder)


def test_an_adapter_brings_its_task_head(saved, tmp_path, caplog):
    options = {"task": "sequence-classification", "num_labels": 3}
    model = adapted(load_model(saved[0] / "base", **options))
    lora.save_adapter(model, tmp_path)
    caplog.clear()
    np.testing.assert_equal(trainable(load_model(saved[0] / "base", adapter=tmp_path, **options)), trainable(model))
    assert "Newly initialised" not in caplog.text
    with pytest.raises(ValueError, match="set num_labels"):
        load_model(saved[0] / "base", "sequence-classification", adapter=tmp_path)
