"""Tensors that a model doesn't run reach its export as they were."""

import json
import shutil

import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from easydel.modules import load_model

DEEPSEEK = {
    "model_type": "deepseek_v3",
    "architectures": ["DeepseekV3ForCausalLM"],
    **dict.fromkeys(("vocab_size", "hidden_size", "intermediate_size", "q_lora_rank", "kv_lora_rank"), 8),
    **dict.fromkeys(("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "num_attention_heads"), 2),
    "num_hidden_layers": 1,
}
PREDICTION = {
    "model.layers.1.eh_proj.weight": np.arange(128, dtype=np.float32).reshape(8, 16).astype(jnp.bfloat16),
    "model.layers.1.enorm.weight": np.linspace(0, 1, 8, dtype=np.float16),
    "model.layers.1.steps": np.array(3),
}


def with_tensors(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "more", {"format": "pt"})
    (folder / "more").replace(folder / "model.safetensors")
    return folder


def assert_holds(folder, tensors):
    found = {name: one for path in folder.glob("*.safetensors") for name, one in load_file(path).items()}
    for name, tensor in tensors.items():
        np.testing.assert_array_equal(found[name], tensor, err_msg=name, strict=True)
    return found


@pytest.fixture
def source(tmp_path):
    (folder := tmp_path / "source").mkdir()
    (folder / "config.json").write_text(json.dumps(DEEPSEEK))
    load_model(folder, from_scratch=True).save_pretrained(folder)
    return with_tensors(folder, PREDICTION)


def test_they_keep_their_types_and_outlive_their_folder(source, tmp_path):
    model = load_model(source, param_dtype="bfloat16")
    shutil.rmtree(source)
    model.save_pretrained(tmp_path / "out", max_shard_bytes=300)
    found = assert_holds(tmp_path / "out", PREDICTION)
    assert (
        json.loads((tmp_path / "out" / "model.safetensors.index.json").read_text())["weight_map"].keys() == found.keys()
    )


def test_fp8_tells_readers_that_they_are_not_quantized(source, tmp_path):
    load_model(source).save_pretrained(tmp_path / "out", dtype="fp8")
    ignored = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["ignore"]
    assert "model.layers.1.eh_proj" in ignored


def test_a_model_is_saved_over_its_source_again_and_again(source):
    model, before = load_model(source), load_file(source / "model.safetensors")
    for _ in range(2):
        model.save_pretrained(source)
        assert assert_holds(source, before).keys() == before.keys()


def test_a_source_that_was_written_over_is_refused(source, tmp_path):
    model = load_model(source)
    (source / "model.safetensors").write_bytes(b"other")
    with pytest.raises(OSError, match="has changed since the model was loaded"):
        model.save_pretrained(tmp_path / "out")
    assert not list(tmp_path.glob("out/*"))


def test_quantized_ones_are_widened_as_the_others_are(source, tmp_path):
    name, codes = "model.layers.1.self_attn.o_proj.weight", np.arange(-8, 8, dtype=np.float32).reshape(4, 4)
    scales = np.array([[0.5, 2], [1, 4]], np.float32)
    with_tensors(source, {name: codes.astype(jnp.float8_e4m3fn), f"{name}_scale_inv": scales})
    quantization = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [2, 2]}
    (source / "config.json").write_text(json.dumps(DEEPSEEK | {"quantization_config": quantization}))
    load_model(source, widen=True).save_pretrained(tmp_path / "out")
    found = assert_holds(tmp_path / "out", PREDICTION | {name: codes * np.kron(scales, np.ones((2, 2), np.float32))})
    assert f"{name}_scale_inv" not in found
