"""Frozen weights, whole modules, new tokens and NEFTune, against transformers and PEFT."""

import re

import jax
import numpy as np
import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.integrations.neftune import activate_neftune

from easydel.infra.base_module.frozen import freeze
from easydel.infra.base_module.lora.vocabulary import grow_vocabulary
from easydel.modules import load_model, lora
from easydel.trainers import export, train
from easydel.trainers.step.models import trained_count
from tests.models.adapters import adapted
from tests.parity.models import suite
from tests.parity.models.test_lora import CASES, check_saved, our_output, sampled
from tests.parity.models.test_lora_vocabulary import resized, text_outputs
from tests.parity.trainers.test_lora import ROWS, TRAINER, configure
from tests.trainers import tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WHOLE = {
    "untied": ("llama", {"modules_to_save": ["embed_tokens", "lm_head", "norm", "mlp"], "use_rslora": True}),
    "tied": ("qwen2", {"modules_to_save": ["embed_tokens", "lm_head"], "trainable_tokens": [3]}),
    "tied-head": ("qwen2", {"modules_to_save": ["lm_head", "input_layernorm", "q_proj"]}),
    "rows-of-the-head": ("llama", {"modules_to_save": ["embed_tokens"], "trainable_tokens": [3, 4]}),
    "gpt2": ("gpt2", {"modules_to_save": ["wte", "wpe", "c_attn"]}),
    "router": ("mixtral", {"modules_to_save": ["gate"], "use_rslora": True}),
    "renamed-router": ("minimax_m2", {"modules_to_save": ["gate"]}),
    "buffer": ("deepseek_v3", {"modules_to_save": ["gate"]}),
    "nested": ("gpt_oss", {"modules_to_save": ["self_attn"]}),
    "classifier": ("llama-classifier", {"modules_to_save": ["score", "embed_tokens"]}),
    "bert": ("bert", {"modules_to_save": ["word_embeddings", "LayerNorm"]}),
    "projector": ("llava", {"modules_to_save": ["multi_modal_projector"]}),
    "whisper": ("whisper", {"modules_to_save": ["proj_out"]}),
    "scaled": ("gemma3_text", {"modules_to_save": ["embed_tokens"]}),
}


@pytest.mark.parametrize("name", sampled(WHOLE, ("untied", "tied")))
def test_peft_and_we_load_our_whole_modules(name, tmp_path):
    case, options = CASES[WHOLE[name][0]], WHOLE[name][1]
    case.save(tmp_path / "base")
    config, model = case.load_reference(tmp_path / "base").config, adapted(load_model(tmp_path / "base"), **options)
    check_saved(case, model, tmp_path, expected := our_output(case, model, config))
    again = load_model(tmp_path / "base", adapter=tmp_path / "adapter")
    np.testing.assert_allclose(our_output(case, again, config), expected, **suite.TOLERANCE)


GROWN = ("llama", "qwen2", "gpt2", "gemma3_text", "llama-classifier", "bert", "llava")


@pytest.mark.parametrize("name", sampled(GROWN, ()))
def test_peft_loads_an_adapter_with_new_tokens(name, tmp_path):
    CASES[name].save(tmp_path / "base")
    model, reference = load_model(tmp_path / "base"), resized(CASES[name], tmp_path, 3)
    size = len(reference.get_input_embeddings().weight)
    lora.save_adapter(adapted(model, trainable_tokens=grow_vocabulary(model, size)), tmp_path / "ours")
    model.save_pretrained(tmp_path / "export")
    merged = CASES[name].load_reference(tmp_path / "export")
    for theirs in peft.PeftModel.from_pretrained(reference, tmp_path / "ours"), merged:
        np.testing.assert_allclose(*text_outputs(CASES[name], model, theirs, size), **suite.TOLERANCE)


@pytest.mark.parametrize("name", sampled(("mixtral", "deepseek_v3", "gpt_oss", "llava"), ["mixtral"]))
def test_a_pattern_freezes_as_many_values_as_in_transformers(name, tmp_path):
    CASES[name].save(tmp_path)
    ours, theirs = load_model(tmp_path, abstract=True), dict(CASES[name].load_reference(tmp_path).named_parameters())
    for pattern in r"layers\.1\.", "mlp", "down_proj", r"^(?!model\.(language_model\.)?layers)":
        freeze(ours, [pattern])
        expected = sum(weight.numel() for key, weight in theirs.items() if not re.search(pattern, key))
        assert trained_count(ours, text_only=False) == expected, pattern


def test_rslora_has_pefts_scale(made_by_transformers):
    base = made_by_transformers()
    config = peft.LoraConfig(r=9, lora_alpha=6, use_rslora=True, target_modules=["q_proj"])
    theirs, ours = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base), config), load_model(base)
    lora.add_lora(ours, rank=9, alpha=6, use_rslora=True)
    scale = theirs.base_model.model.model.layers[0].self_attn.q_proj.scaling["default"]
    assert set(np.asarray(ours.model.layers.runs[0].mixer.q_proj.adapter.scale[...]).flat) == {scale}


def test_with_frozen_layers_the_losses_and_norms_are_torchs(tmp_path, made_by_transformers):
    base, frozen = made_by_transformers(), ("model.layers.0.", "model.layers.1.mlp.up_proj", "lm_head")
    model = AutoModelForCausalLM.from_pretrained(base)
    trained = [weight for name, weight in model.named_parameters() if not name.startswith(frozen)]
    groups = [{"params": [weight], "weight_decay": 0.1 * (weight.ndim > 1)} for weight in trained]
    optimizer, losses, norms = torch.optim.AdamW(groups, lr=3e-3), [], []
    for batch in ROWS.split(2):
        loss = model(input_ids=batch, labels=batch).loss
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 1.0).item())
        optimizer.step()
        model.zero_grad()
        losses.append(loss.item())

    folder = train(configure(tmp_path, base, trainer=TRAINER | {"frozen_parameters": list(frozen)})).folder
    assert min(norms) > 1 and [line["grad_norm"] for line in tiny.metrics(folder)] == pytest.approx(norms, abs=1e-4)
    assert tiny.losses(folder) == pytest.approx(losses, abs=1e-4)


@pytest.mark.parametrize(
    ("tied", "adapter"),
    [
        (True, {"rank": 4, "use_rslora": True}),
        pytest.param(False, None, marks=pytest.mark.slow),
        pytest.param(True, {"rank": 4, "modules_to_save": ["embed_tokens", "lm_head"]}, marks=pytest.mark.slow),
    ],
)
def test_new_tokens_reach_transformers_and_peft(tied, adapter, tmp_path, made_by_transformers):
    base, text = made_by_transformers(tie_word_embeddings=tied), "a <a>b<end><|im_end|>"
    tokens = {"eos_token": "<end>", "extra_special_tokens": ["<a>", "<|im_start|>"]}
    rows = [{"text": f"{n}<a>" * 3} for n in range(12)]
    result = train(tiny.config(tmp_path, base, rows, model={"special_tokens": tokens}, trainer={"lora": adapter}))
    expected = AutoTokenizer.from_pretrained(base)
    expected.add_special_tokens(tokens)
    out, ids = export(result.folder, tmp_path / "out"), expected(text, return_tensors="pt").input_ids
    ours = np.asarray(result.model(ids.numpy()).logits)
    assert abs(ours[..., -1] - ours[..., -2]).min() > 1e-4  # They began equal.
    for folder in [out, out / "adapter"] if adapter else [out]:
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer(text).input_ids == ids[0].tolist() and tokenizer.eos_token_id == expected.eos_token_id
        assert tokenizer.decode(ids[0], skip_special_tokens=True) == "a b"
        model = AutoModelForCausalLM.from_pretrained(out if folder == out else base)
        if folder == out:
            assert tokenizer.eos_token_id in model.generation_config.eos_token_id
        else:
            model.resize_token_embeddings(len(tokenizer))
            model = peft.PeftModel.from_pretrained(model, folder)
        np.testing.assert_allclose(model(ids).logits.detach(), ours, atol=1e-4)


@pytest.mark.parametrize("name", sampled(("llama", "granite", "gemma3_text", "gpt2"), ("granite",)))
def test_with_the_same_draws_neftune_gives_transformers_logits(name, tmp_path, monkeypatch):
    """Each document of a packed row is given to transformers alone."""
    CASES[name].save(tmp_path)
    ours, theirs = load_model(tmp_path), CASES[name].load_reference(tmp_path)
    ids, segments = np.arange(5, 17)[None], np.array([[1] * 3 + [2] * 9])
    draws = np.random.default_rng(0).uniform(-1, 1, (1, 12, theirs.config.hidden_size)).astype(np.float32)
    plain = ours(ids, segment_ids=segments).logits
    monkeypatch.setattr(jax.random, "uniform", lambda key, shape, minval, maxval: minval + (draws + 1) * maxval)
    ours.model.add_noise(5.0)
    logits = ours(ids, segment_ids=segments).logits
    assert abs(logits - plain).max() > 1e-2
    activate_neftune(theirs, 5.0)
    theirs.get_input_embeddings().train()
    for part in slice(3), slice(3, 12):
        own = torch.from_numpy(draws[:, part])
        monkeypatch.setattr(torch.Tensor, "uniform_", lambda self, low, high, own=own: own * high)
        expected = theirs(torch.from_numpy(ids[:, part])).logits.detach()
        np.testing.assert_allclose(logits[:, part], expected, **suite.TOLERANCE)
