"""Adapters go both ways between PEFT and every kind of layer, and merge into what transformers loads."""

import json
import warnings
from dataclasses import replace

import jax
import numpy as np
import peft
import pytest
import torch
from flax import nnx
from safetensors.numpy import load_file

from easydel.modules import load_model, lora
from tests.models.adapters import adapted
from tests.parity.models import suite, test_encoder_decoders, test_encoders, test_vision_language
from tests.parity.models.test_decoders import FAMILIES, HEADS

OTHERS = test_encoders.FAMILIES | test_encoder_decoders.FAMILIES | test_vision_language.FAMILIES
OTHERS |= {"whisper-classifier": test_encoders.FAMILIES["whisper"], "bert-base": test_encoders.VARIANTS["bert-base"]}
OTHERS |= {"gemma4-audio": test_vision_language.VARIANTS["gemma4-causal-with-audio"]}
CASES = FAMILIES | HEADS | OTHERS
ATTENTION = ["q_proj", "v_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
FROM_PEFT = {
    "all-linear": ("llama", {"target_modules": "all-linear", "task_type": "CAUSAL_LM"}),
    "conv1d": ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True}),
    "uneven": (
        "llama",
        {
            "target_modules": r".*(1\.mlp\.up|[qv])_proj",
            "rank_pattern": {"0.self_attn.q_proj": 2, "v_proj": 7},
            "alpha_pattern": {"1.self_attn.v_proj": 3},
            "use_rslora": True,
        },
    ),
    "head": ("gpt_neox", {"target_modules": ["query_key_value", "embed_out", "lm_head"]}),
    "whole": (
        "llama",
        {"target_modules": ATTENTION, "modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]},
    ),
    "classifier": ("llama-classifier", {"target_modules": ATTENTION, "task_type": "SEQ_CLS"}),
    "experts": ("mixtral", {"target_modules": ["q_proj", "w1", "w2", "w3"]}),
    "packed-experts": ("gpt_oss", {"target_modules": ATTENTION, "target_parameters": EXPERTS}),
    "renamed": ("vit", {"target_modules": ["q_proj", "fc1"], "modules_to_save": ["classifier"]}),
    "nested": ("llava", {"target_modules": "all-linear"}),
    "pooled": ("bert", {"target_modules": "all-linear", "task_type": "SEQ_CLS"}),
}
# Between them they have every kind of projection.
QUICK = ("llama", "gpt2", "gpt_neox", "phi3", "mixtral", "deepseek_v3", "gpt_oss", "roberta", "vit", "llava")


def sampled(cases, quick):
    return [pytest.param(name, marks=() if name in quick else pytest.mark.slow) for name in cases]


def their_output(case, model):
    inputs = case.inputs(model.config)
    output = getattr(model(**suite.tensors(inputs)), case.output).detach().numpy()
    return output * suite.real_positions(output, inputs)


def our_output(case, model, config):
    inputs = case.inputs(config)
    output = np.asarray(getattr(model(**inputs), case.output))
    return output * suite.real_positions(output, inputs)


def with_peft(case, base, adapter, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|no parameter was matched)")
        return peft.PeftModel.from_pretrained(case.load_reference(base), adapter, **options)


def check_saved(case, model, folder, expected=None):
    """PEFT with our adapter gives what transformers gives with our merged export."""
    lora.save_adapter(model, folder / "adapter")
    model.save_pretrained(folder / "export")
    merged = their_output(case, case.load_reference(folder / "export"))
    reference = with_peft(case, folder / "base", folder / "adapter")
    np.testing.assert_allclose(their_output(case, reference), merged, **suite.TOLERANCE)
    assert abs(merged - their_output(case, case.load_reference(folder / "base"))).max() > 1e-2
    if expected is not None:
        np.testing.assert_allclose(merged, expected, **suite.TOLERANCE)


@pytest.mark.parametrize("name", sampled(CASES, QUICK))
def test_peft_loads_our_default_adapter(name, tmp_path):
    CASES[name].save(tmp_path / "base")
    check_saved(CASES[name], adapted(load_model(tmp_path / "base"), dropout=0.1), tmp_path)


@pytest.mark.parametrize(
    ("name", "targets"),
    [("llama", r".*\.1\.mlp.*|lm_head"), ("gpt_oss", ["experts.down_proj"]), ("deepseek_v3", ".*shared_experts.*")],
)
def test_peft_loads_our_adapter_for_some_layers(name, targets, tmp_path):
    CASES[name].save(tmp_path / "base")
    check_saved(CASES[name], adapted(load_model(tmp_path / "base"), target_modules=targets), tmp_path)


@pytest.mark.parametrize("name", FROM_PEFT)
def test_we_load_pefts_adapter_and_save_it_again(name, tmp_path):
    family, options = FROM_PEFT[name]
    case = CASES[family]
    case.save(tmp_path / "base")
    config = peft.LoraConfig(r=4, lora_alpha=6, **options)
    reference = peft.get_peft_model(case.load_reference(tmp_path / "base"), config).eval()
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, reference.parameters()):
            weight.add_(0.1 * torch.randn_like(weight))
    reference.save_pretrained(tmp_path / "theirs")
    expected = their_output(case, reference)

    model = load_model(tmp_path / "base", adapter=tmp_path / "theirs")
    np.testing.assert_allclose(our_output(case, model, reference.config), expected, **suite.TOLERANCE)
    check_saved(case, model, tmp_path, expected)
    if name == "whole":
        with reference.disable_adapter():
            base = our_output(case, lora.without_adapter(model), reference.config)
            np.testing.assert_allclose(base, their_output(case, reference), **suite.TOLERANCE)


def test_experts_that_peft_does_not_join_are_saved_joined(tmp_path):
    case = CASES["qwen3_5_moe"]
    case.save(tmp_path / "base")
    check_saved(case, adapted(load_model(tmp_path / "base"), target_modules=[*ATTENTION, *EXPERTS]), tmp_path)
    lora.save_adapter(load_model(tmp_path / "base", adapter=tmp_path / "adapter"), tmp_path / "again")
    first, again = (load_file(tmp_path / name / "adapter_model.safetensors") for name in ("adapter", "again"))
    np.testing.assert_equal(again, first)


def check_gradients(case, model, folder, ids):
    """Against PEFT's model with our adapter, which it returns."""
    lora.save_adapter(model, folder / "adapter")
    reference = with_peft(case, folder / "base", folder / "adapter", is_trainable=True).eval()
    reference(input_ids=torch.from_numpy(ids)).logits.square().mean().backward()

    graph, factors, frozen = nnx.split(model, lora.trainable_filter(model), ...)
    loss = jax.jit(jax.grad(lambda factors, frozen: (nnx.merge(graph, factors, frozen)(ids).logits ** 2).mean()))
    lora.save_adapter(nnx.merge(graph, loss(factors, frozen), frozen), folder / "gradients")
    ours = load_file(folder / "gradients" / "adapter_model.safetensors")
    theirs = {name.replace(".default", ""): p.grad for name, p in reference.named_parameters() if p.requires_grad}
    assert ours.keys() == theirs.keys()
    for name, gradient in theirs.items():
        np.testing.assert_allclose(ours[name], gradient, atol=1e-6, rtol=1e-4, err_msg=name)
    return reference


def test_gradients_and_greedy_tokens_are_pefts(tmp_path):
    case = CASES["llama"]
    case.save(tmp_path / "base")
    model = adapted(load_model(tmp_path / "base"), target_modules=".*_proj|lm_head")
    reference = check_gradients(case, model, tmp_path, np.random.default_rng(0).integers(3, 67, (1, 12)))
    suite.check_greedy_tokens((case, None, reference, model), repetition_penalty=1.5, suppress_tokens=[0])


def test_auto_classes_find_the_base_and_a_new_head(tmp_path):
    CASES["llama"].save(tmp_path / "base")
    model = adapted(load_model(tmp_path / "base", "sequence-classification", num_labels=3))
    lora.save_adapter(model, tmp_path / "adapter", base_model=str(tmp_path / "base"))
    reference = peft.AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "adapter", num_labels=3)
    case = replace(CASES["llama"], auto="AutoModelForSequenceClassification")
    ours = our_output(case, model, reference.config)
    np.testing.assert_allclose(ours, their_output(case, reference), **suite.TOLERANCE)
    assert json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())["modules_to_save"] == ["score"]


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("llama", {"use_dora": True}, "use_dora=True"),
        ("llama", {"bias": "all"}, "bias='all'"),
        ("llama", {"lora_bias": True}, "lora_bias=True"),
        ("llama", {"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ("t5", {"target_modules": ["q"], "trainable_token_indices": [3]}, "trainable_token_indices"),
        ("gpt2", {"target_modules": ["c_attn"], "trainable_token_indices": {"wpe": [3]}}, "trainable_token_indices"),
        ("llama", {"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens.lora_embedding"),
        ("mixtral", {"target_modules": "all-linear"}, r"mlp\.gate is not a linear layer"),
        ("qwen2", {"target_modules": ["lm_head"]}, "are tied"),
        ("whisper", {"modules_to_save": ["proj_out"]}, "are tied"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_what_we_lack_is_refused_by_name(family, options, named, tmp_path):
    CASES[family].save(tmp_path / "base")
    config = peft.LoraConfig(**{"target_modules": ATTENTION} | options)
    peft.get_peft_model(CASES[family].load_reference(tmp_path / "base"), config).save_pretrained(tmp_path / "theirs")
    with pytest.raises(ValueError, match=named):
        load_model(tmp_path / "base", adapter=tmp_path / "theirs")
