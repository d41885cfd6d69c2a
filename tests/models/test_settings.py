"""What config.json says besides the weights' shapes: generation settings, overrides, slips, and what is refused."""

import errno
import json
import resource

import numpy as np
import pytest

from easydel.infra.base_module.text import Tokenizer
from easydel.infra.factory import registry
from easydel.modules import load_model
from tests.models import tiny, towers
from tests.trainers.data.tokenizers import write_tokenizer

A = [3, 9, 27, 7, 21]


def test_generation_settings_in_config_json_are_used_and_exported(tmp_path):
    settings = {"repetition_penalty": 3.0, "max_new_tokens": 14, "length_penalty": 2.0}
    model = load_model(tiny.save(tmp_path / "old", **settings))
    assert model.generate([A])[0, 5:].tolist() == tiny.greedy(A, 14, 3.0) != tiny.greedy(A, 14)
    model.save_pretrained(tmp_path / "out")
    assert settings.items() <= json.loads((tmp_path / "out/generation_config.json").read_text()).items()
    newer = load_model(tiny.save(tmp_path / "new", generation={"max_new_tokens": 9}, **settings))
    assert newer.generate([A])[0, 5:].tolist() == tiny.greedy(A, 9)


def test_a_decoder_s_settings_count_unless_the_whole_model_has_its_own(tmp_path):
    towers.describe(tmp_path, "llava", text_config=towers.CHATS["text_config"] | {"top_k": 3, "top_p": 0.5}, top_k=4)
    settings = load_model(tmp_path, abstract=True).generation_config
    assert (settings.top_k, settings.top_p) == (4, 0.5)


@pytest.mark.parametrize("setting", [{"num_beams": 4}, {"max_time": 1.5}, {"watermarking_config": {"bias": 2}}])
def test_a_setting_that_is_not_honoured_is_refused_in_either_file(tmp_path, setting):
    for folder in (tiny.save(tmp_path / "old", **setting), tiny.save(tmp_path / "new", generation=setting)):
        with pytest.raises(ValueError, match=f"doesn't support {next(iter(setting))}=.*; pass "):
            load_model(folder, abstract=True).generate([A])


@pytest.mark.heavy
def test_without_the_model_s_defaults_only_its_token_ids_count(tmp_path):
    plain = load_model(tiny.save(tmp_path / "plain"))
    saved = {"min_p": 0.9, "top_h": 0.1, "num_beams": 4, "suppress_tokens": [1, 2, 3], "eos_token_id": 5}
    shaped = load_model(tiny.save(tmp_path / "shaped", generation=saved))
    ids = shaped.generate([A] * 32, do_sample=True, max_new_tokens=4, use_model_defaults=False)
    assert (ids == plain.generate([A] * 32, do_sample=True, max_new_tokens=4, eos_token_id=5)).all()
    assert len(np.unique(ids, axis=0)) > 24 and 5 in ids


@pytest.mark.parametrize(
    ("family", "changes", "key", "near"),
    [
        ("llama", {"num_hiden_layers": 1}, "num_hiden_layers", "num_hidden_layers"),
        ("llama", {"rope-theta": 1e6}, "rope-theta", "rope_theta"),
        ("llama", {"rms_eps": 1e-5}, "rms_eps", "rms_norm_eps"),
        ("llama", {"temprature": 0.5}, "temprature", "temperature"),
        ("llama", {"rope_scaling": {"type": "yarn", "facter": 2}}, "rope_scaling.facter", "factor"),
        ("llava", {"vision_config": towers.VISION | {"hiden_act": "relu"}}, "vision_config.hiden_act", "hidden_act"),
        ("qwen2_vl", {"rms_norm_esp": 1e-6}, "rms_norm_esp", "rms_norm_eps"),
    ],
)
def test_a_slip_in_config_json_is_named_with_the_nearest_key(tmp_path, caplog, family, changes, key, near):
    tiny.save(tmp_path, **changes) if family == "llama" else towers.describe(tmp_path, family, **changes)
    load_model(tmp_path, abstract=True)
    assert caplog.messages == [f"Nothing reads {key} in the {family} config. Did you mean {near!r}?"]


def test_a_slip_in_an_override(tmp_path, caplog):
    towers.describe(tmp_path, "llava")
    with pytest.raises(ValueError, match=r"no key 'num_hiden_layers'\. Did you mean 'num_hidden_layers'"):
        load_model(tmp_path, abstract=True, text_config={"num_hiden_layers": 1})
    load_model(tmp_path, abstract=True, text_config={"rope_scaling": {"rope_type": "yarn", "beta_fsat": 2}})
    assert "text_config.rope_scaling.beta_fsat in the llava config. Did you mean 'beta_fast'" in caplog.text


BASES = {"full_attention": {"rope_theta": 7.0}, "sliding_attention": {"rope_theta": 7.0}}
UNSCALED = {"rope_type": "default", "rope_theta": 7.0}


@pytest.mark.parametrize(
    ("family", "saved", "override", "layer", "frequencies"),
    [
        ("gpt_neox", {"rotary_pct": 1.0}, {"rope_theta": 100.0}, 0, [1, 0.1]),
        ("gpt_neox", {"rotary_pct": 1.0}, {"partial_rotary_factor": 0.5}, 0, [1]),
        ("gpt_neox", {"rope_parameters": UNSCALED}, {"rotary_emb_base": 100.0, "rotary_pct": 1.0}, 0, [1, 0.1]),
        ("gemma3_text", {"rope_parameters": BASES}, {"rope_local_base_freq": 100.0}, 0, [1, 0.1]),
        ("gpt_oss", {"rope_parameters": UNSCALED}, {"rope_theta": 100.0}, 0, [1, 0.1]),
        ("ministral3", {"rope_parameters": UNSCALED}, {"rope_theta": 100.0}, 0, [1, 0.1]),
        ("modernbert", {"rope_parameters": BASES}, {"global_rope_theta": 100.0}, "full_attention", [1, 0.1]),
        ("modernbert", {"rope_parameters": BASES}, {"local_rope_theta": 100.0}, "sliding_attention", [1, 0.1]),
    ],
)
def test_a_rotary_override_wins_over_the_file_s_other_spelling(family, saved, override, layer, frequencies):
    cls, sizes = registry.get_config(family), {"hidden_size": 8, "num_attention_heads": 2, "head_dim": 4}
    config = cls.with_overrides(sizes | saved, override)
    for one in config, cls(**config.exported()):
        rotary = one.rotary_spec(layer)
        assert rotary.frequencies == pytest.approx(frequencies) and rotary.magnitude == 1


def test_a_size_s_override_wins_over_the_file_s_other_spelling():
    config = registry.get_config("qwen3_moe").with_overrides({"num_local_experts": 16}, {"num_experts": 9})
    assert config.mlp_spec(0).router.experts == 9
    assert (
        registry.get_config("gpt2").with_overrides({"n_layer": 2, "num_hidden_layers": 2}, {"n_layer": 1}).n_layer == 1
    )


@pytest.mark.parametrize(
    ("family", "tower"),
    [("llama", ""), ("t5", ""), ("whisper", ""), ("qwen2_vl", ""), ("llava", "text_config"), ("clip", "text_config")],
)
def test_a_causal_network_that_is_to_read_both_ways_is_refused(tmp_path, family, tower):
    def given(value, others=None):
        return {tower: (others or {}) | {"is_causal": value}} if tower else {"is_causal": value}

    changes = given(False, towers.TEXT)
    tiny.save(tmp_path, **changes) if family == "llama" else towers.describe(tmp_path, family, **changes)
    with pytest.raises(ValueError, match=r"is_causal in config\.json is false"):
        load_model(tmp_path, abstract=True)
    assert load_model(tmp_path, abstract=True, **given(True)).config.model_type == family


def test_an_encoder_may_say_that_it_reads_both_ways(tmp_path):
    assert not load_model(towers.describe(tmp_path, "bert", is_causal=False), abstract=True).model.spec.attention.causal


def test_keys_that_published_configs_hold_raise_no_alarm(tmp_path, caplog):
    keys = """pretraining_tp is_llama_config rope_interleaved use_cache max_sequence_length _name_or_path eod_token_id
    eos_token_ids sep_token_id output_past n_ctx use_mrope max_window_layers sliding_window_size hidden_dropout"""
    load_model(tiny.save(tmp_path, **dict.fromkeys(keys.split(), 0)), abstract=True)
    assert not caplog.messages


def test_new_weights_can_go_without_a_warning(tmp_path, caplog):
    load_model(tiny.save(tmp_path), "sequence-classification", warn_of_new_weights=False)
    assert not caplog.messages
    load_model(tmp_path, "sequence-classification")
    assert "Newly initialised" in caplog.text


@pytest.mark.parametrize("what", ["weights", "a model's other files", "a tokenizer"])
def test_a_failed_write_names_the_folder_and_leaves_it_as_it_was(tmp_path, what):
    base = write_tokenizer(tiny.save(tmp_path / "base"), chat_template="{{ 1 }}" * 9000)
    saved = Tokenizer.from_pretrained(base) if what == "a tokenizer" else load_model(base)
    (out := tmp_path / "out").mkdir()
    (out / "config.json").write_text("{}")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000 if what == "weights" else 50_000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"Can't write to {out}: File too large") as raised:
            saved.save_pretrained(out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert raised.value.errno == errno.EFBIG
    assert {path.name: path.read_text() for path in out.iterdir()} == {"config.json": "{}"}
