import json
import shutil

import jax
import ml_dtypes
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file, save_file

from easydel.infra.base_module.hf import loading
from easydel.infra.factory import ModuleRegistration, registry
from easydel.modules import load_model
from easydel.modules.families.llama import LlamaForCausalLM
from tests.models import tiny

IDS = np.array([[3, 9, 27, 7, 21, 26, 4, 12]])
EMBEDDING = tiny.WEIGHTS["model.embed_tokens.weight"]


def without(name):
    return {key: value for key, value in tiny.WEIGHTS.items() if key != name}


def assert_logits(model, weights=tiny.WEIGHTS):
    np.testing.assert_allclose(model(IDS).logits[0], tiny.logits(IDS[0], weights), atol=1e-4)


@pytest.fixture
def folder(tmp_path):
    return tiny.save(tmp_path / "model")


def test_shards_are_read_in_blocks(folder, monkeypatch):
    monkeypatch.setattr(loading, "_BLOCK", 100)
    monkeypatch.setattr(loading, "_TILE", 4)
    (folder / "model.safetensors").unlink()
    files = {name: f"part-{index % 3}.safetensors" for index, name in enumerate(tiny.WEIGHTS)}
    for file in set(files.values()):
        save_file({name: tiny.WEIGHTS[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    assert_logits(load_model(folder))
    (folder / "part-1.safetensors").unlink()
    with pytest.raises(FileNotFoundError, match=r"lacks the file part-1\.safetensors"):
        load_model(folder)


def test_16_bit_checkpoint(tmp_path):
    weights = {name: value.astype(ml_dtypes.bfloat16) for name, value in tiny.WEIGHTS.items()}
    assert_logits(load_model(tiny.save(tmp_path, weights)), weights)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_config_as_windows_saves_it(folder, encoding):
    (folder / "config.json").write_text(json.dumps(tiny.CONFIG, indent=1), encoding=encoding, newline="\r\n")
    assert_logits(load_model(folder))


@pytest.mark.parametrize("kept", [["lm_head"], ["model.embed_tokens"], ["lm_head", "model.embed_tokens"]])
def test_a_tied_weight_under_either_name(tmp_path, kept):
    tied = tiny.WEIGHTS | {"lm_head.weight": EMBEDDING.copy()}
    weights = {k: v for k, v in tied.items() if len(v) != tiny.VOCABULARY or k.removesuffix(".weight") in kept}
    assert_logits(load_model(tiny.save(tmp_path, weights, tie_word_embeddings=True)), tied)


@pytest.mark.parametrize(
    ("weights", "config", "message"),
    [
        (without("model.layers.1.mlp.up_proj.weight"), {}, r"lacks weights .*: model.layers.1.mlp.up_proj.weight$"),
        (without("lm_head.weight"), {}, r"lacks weights .*: lm_head.weight$"),
        (tiny.WEIGHTS | {"model.extra": EMBEDDING}, {}, "doesn't use: model.extra"),
        (tiny.WEIGHTS, {"num_hidden_layers": 1}, "doesn't use: model.layers.1"),
        (tiny.WEIGHTS, {"intermediate_size": 8}, r"has shape \(24, 16\), but config.json implies \(8, 16\)"),
        (tiny.WEIGHTS, {"tie_word_embeddings": True}, "set tie_word_embeddings to false"),
        (tiny.WEIGHTS | {"lm_head.weight": EMBEDDING.astype(np.int8)}, {}, "stored as I8"),
        (tiny.WEIGHTS, {"model_type": "lama"}, "'lama', which is not supported; see llama"),
        (tiny.WEIGHTS, {"quantization_config": {"bits": 4}}, "holds quantized weights"),
        (tiny.WEIGHTS, {"rope_scaling": {"type": "magic"}}, "rotary scaling 'magic'"),
        (tiny.WEIGHTS, {"rope_parameters": {"rope_type": "linear"}}, "needs factor"),
        (tiny.WEIGHTS, {"partial_rotary_factor": 0.5}, "a llama model can't use"),
        (tiny.WEIGHTS, {"hidden_act": "sine"}, "activation 'sine'"),
        (tiny.WEIGHTS, {"num_key_value_heads": 3}, "4 attention heads can't share 3"),
        (tiny.WEIGHTS, {"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers .* for each layer"),
        (tiny.WEIGHTS, {"hidden_size": 0}, "hidden_size in config.json must be a positive integer"),
        (tiny.WEIGHTS, {"rms_norm_eps": "small"}, "rms_norm_eps in config.json must be"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(tmp_path, weights, config, message):
    with pytest.raises(ValueError, match=message):
        load_model(tiny.save(tmp_path, weights, **config))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_label": 3}, "no key 'num_label'. Did you mean 'num_labels'"),
        ({"task": "audio-classification"}, "can't do the task audio-classification"),
        ({"dtype": "float64"}, "dtype 'float64' is not supported"),
        ({"sharding": {"axis_dims": (1, 3, 1, 1, 1)}}, "doesn't fit the number of devices"),
        ({"base_config": {"partition_axis": {"colour": "tp"}}}, "'colour' is not a logical axis"),
        ({"base_config": {"gradient_checkpointing_targets": ["all"]}}, r"\['all'\] are not among attn_query"),
        ({"base_config": {"platform": "pallas"}}, "pallas"),
    ],
)
def test_bad_options(folder, options, message):
    with pytest.raises(ValueError, match=message):
        load_model(folder, **options)


def test_broken_folders(folder):
    weights = folder / "model.safetensors"
    with pytest.raises(NotADirectoryError, match="name the model's folder"):
        load_model(weights)
    weights.write_bytes(weights.read_bytes()[:-10])
    with pytest.raises(OSError, match=r"model\.safetensors is cut short"):
        load_model(folder)
    weights.unlink()
    with pytest.raises(FileNotFoundError, match="from_scratch"):
        load_model(folder)
    (folder / "pytorch_model.bin").touch()
    with pytest.raises(ValueError, match="only pickled weights"):
        load_model(folder)
    (folder / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config\.json is not valid JSON"):
        load_model(folder)
    (folder / "config.json").unlink()
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        load_model(folder)
    shutil.rmtree(folder)
    with pytest.raises(FileNotFoundError, match="no model folder"):
        load_model(folder)


def test_a_new_head_is_announced_and_a_saved_one_is_kept(folder, tmp_path, caplog):
    model = load_model(folder, "sequence-classification", id2label={0: "no", 1: "maybe", 2: "yes"})
    assert "Newly initialised" in caplog.text and "score.weight" in caplog.text
    assert model.score.kernel.shape == (tiny.WIDTH, 3) and model.score.kernel.head
    model.save_pretrained(tmp_path / "classifier")
    caplog.clear()
    again = load_model(tmp_path / "classifier", seed=1)
    assert not caplog.text and again.config.label2id == {"no": 0, "maybe": 1, "yes": 2}
    np.testing.assert_array_equal(again.score.kernel[...], model.score.kernel[...])
    assert load_model(tmp_path / "classifier", num_labels=5).score.kernel.shape == (tiny.WIDTH, 5)


def test_from_scratch_needs_only_the_config(folder):
    (folder / "model.safetensors").unlink()
    first, same, other = (load_model(folder, from_scratch=True, seed=s, initializer_range=0.5) for s in (1, 1, 2))
    kernels = [np.asarray(model.model.layers.runs[0].mlp.up_proj.kernel[...]) for model in (first, same, other)]
    assert kernels[0].std() == pytest.approx(0.5, rel=0.1)
    assert (kernels[0] == kernels[1]).all() and (kernels[0] != kernels[2]).all()
    assert (kernels[0][0] != kernels[0][1]).all()
    assert (np.asarray(first.model.norm.weight[...]) == 1).all()


def test_random_weights_are_not_exported_as_quantized(tmp_path):
    config = tiny.CONFIG | {"quantization_config": {"quant_method": "awq"}}
    LlamaForCausalLM.from_config(config).save_pretrained(tmp_path)
    assert "quantization_config" in config.keys() - json.loads((tmp_path / "config.json").read_text()).keys()


def test_an_abstract_70b_llama_has_its_published_size(folder):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64, "num_key_value_heads": 8}
    model = load_model(folder, abstract=True, num_hidden_layers=80, vocab_size=128256, **sizes)
    assert sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, nnx.Param))) == 70_553_706_496


def test_a_registration_survives_json():
    registration = registry.get_module_registration("causal-language-model", "gpt2")
    assert ModuleRegistration.from_json(registration.to_json()) == registration


def test_export_replaces_what_the_folder_held(folder, tmp_path):
    model, out = load_model(folder), tmp_path / "out"
    model.save_pretrained(out)
    (out / "tokenizer.json").write_text("{}")
    model.save_pretrained(out, max_shard_bytes=8000)
    assert not (out / "model.safetensors").exists() and len(list(out.glob("*.safetensors"))) > 2
    assert_logits(load_model(out))
    model.save_pretrained(out)
    files = {"config.json", "generation_config.json", "model.safetensors", "tokenizer.json"}
    assert {path.name for path in out.iterdir()} == files
    np.testing.assert_equal(load_file(out / "model.safetensors"), tiny.WEIGHTS)


def test_a_failed_export_loses_nothing(folder, monkeypatch):
    def full_disk(tensors, path, metadata):
        path.write_bytes(b"half")
        raise OSError("No space left on device")

    model, before = load_model(folder), {path.name: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.setattr("easydel.infra.base_module.hf.export.save_file", full_disk)
    with pytest.raises(OSError, match="No space"):
        model.save_pretrained(folder)
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_export_is_in_the_parameter_dtype_with_no_tied_head(tmp_path):
    folder = tiny.save(tmp_path / "in", without("lm_head.weight"), tie_word_embeddings=True)
    load_model(folder, param_dtype="bfloat16").save_pretrained(tmp_path / "out")
    expected = {name: value.astype(ml_dtypes.bfloat16) for name, value in without("lm_head.weight").items()}
    exported = load_file(tmp_path / "out" / "model.safetensors")
    assert {name: v.tobytes() for name, v in exported.items()} == {name: v.tobytes() for name, v in expected.items()}
    assert json.loads((tmp_path / "out" / "config.json").read_text())["dtype"] == "bfloat16"


def test_every_stop_id_is_exported(tmp_path):
    folder = tiny.save(tmp_path / "in", generation={"eos_token_id": [5, 2], "temperature": 0.6}, eos_token_id=7)
    load_model(folder).save_pretrained(tmp_path / "out", stop_ids=[2, 9])
    exported = json.loads((tmp_path / "out" / "generation_config.json").read_text())
    assert exported == {"eos_token_id": [5, 2, 7, 9], "temperature": 0.6}


@pytest.mark.parametrize(
    "spelling",
    [
        {"rope_theta": 500.0, "rope_scaling": {"rope_type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_theta": 500.0, "rope_type": "linear", "factor": 2.0}},
    ],
)
def test_rotary_settings_are_written_in_both_spellings(tmp_path, spelling):
    load_model(tiny.save(tmp_path / "in", **spelling)).save_pretrained(tmp_path / "out")
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config["rope_theta"] == 500 and config["rope_scaling"] == {"rope_type": "linear", "factor": 2}
    assert config["rope_parameters"] == {"rope_theta": 500, "rope_type": "linear", "factor": 2}
    for name in ("in", "out"):
        overridden = load_model(tmp_path / name, abstract=True, rope_theta=100.0)
        assert overridden.model.spec.rotaries[0].frequencies == pytest.approx((1 / 2, 1 / 20))
