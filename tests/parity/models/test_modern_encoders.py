"""ModernBERT and XLM-RoBERTa: tiny random ones, and the published base models."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from easydel.modules import load_model
from tests.parity.models import suite
from tests.parity.models.test_encoders import classifier

SIZES = {"vocab_size": 67, "hidden_size": 36, "intermediate_size": 37, "num_attention_heads": 6}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "cls_token_id": 1, "sep_token_id": 2}
MODERN = SIZES | TOKENS | {"num_hidden_layers": 4, "local_attention": 5, "classifier_pooling": "mean"}
VERSION_4 = {"rope_parameters": None, "layer_types": None, "global_attn_every_n_layers": 2}
FAMILIES = {
    "modernbert": replace(
        classifier("modernbert", MODERN), saved=VERSION_4 | {"global_rope_theta": 300.0, "local_rope_theta": 20.0}
    ),
    "xlm-roberta": classifier("xlm-roberta", SIZES | {"num_hidden_layers": 3, "max_position_embeddings": 27}),
}
BIASED = dict.fromkeys(("norm_bias", "attention_bias", "mlp_bias", "classifier_bias"), True)
VARIANTS = {"modernbert-biased": classifier("modernbert", MODERN | BIASED | {"classifier_pooling": "cls"})} | {
    f"{name}-base": replace(case, auto="AutoModel", output="last_hidden_state") for name, case in FAMILIES.items()
}

family = suite.each(FAMILIES | VARIANTS, slow=VARIANTS)


def test_outputs_and_gradients(family, tmp_path):
    suite.check_outputs_and_gradients(family, tmp_path)


def test_export(family, tmp_path):
    suite.check_export(family, tmp_path)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_pretrained_checkpoint_gets_a_new_head_and_keeps_the_rest(name, tmp_path, caplog):
    case = FAMILIES[name]
    replace(case, auto="AutoModelForMaskedLM").save(tmp_path / "pretrained")
    load_model(tmp_path / "pretrained", "sequence-classification", num_labels=5).save_pretrained(tmp_path / "export")
    ours = case.load_reference(tmp_path / "export").state_dict()
    auto = getattr(transformers, case.auto)
    theirs, report = auto.from_pretrained(tmp_path / "pretrained", num_labels=5, output_loading_info=True)
    assert report["missing_keys"]
    for key, tensor in theirs.state_dict().items():
        assert key in caplog.text if key in report["missing_keys"] else torch.equal(ours[key], tensor), key


MODERNBERT, XLM = "answerdotai/ModernBERT-base", "FacebookAI/xlm-roberta-base"


def real_text(name):
    """The long one reaches beyond ModernBERT's window."""
    texts = ["The capital of France is Paris, und der Rhein fließt nach Norden. " * 12, "Short."]
    return dict(transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="np"))


@functools.cache
def hidden_states(name):
    """Of real tokens: ours, transformers', and transformers' in float64."""
    inputs, reference = real_text(name), transformers.AutoModel.from_pretrained(name)
    with torch.no_grad():
        theirs = [reference.to(t)(**suite.tensors(inputs)).last_hidden_state for t in (torch.float32, torch.float64)]
    ours = load_model(name, "base-module")(**inputs).last_hidden_state
    return [np.asarray(hidden)[inputs["attention_mask"] == 1] for hidden in (ours, *theirs)]


@pytest.mark.slow
@pytest.mark.parametrize("name", [MODERNBERT, XLM])
def test_a_published_encoder_classifies_alike(name, tmp_path):
    """The classifier's last layer is new, so both load our export."""
    load_model(name, "sequence-classification", num_labels=3).save_pretrained(tmp_path)
    inputs, reference = real_text(name), transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)
    with torch.no_grad():
        expected = reference(**suite.tensors(inputs)).logits
    np.testing.assert_allclose(load_model(tmp_path)(**inputs).logits, expected, **suite.TOLERANCE)


# Its activations reach 33,000, and transformers' own two forms of attention differ by 5e-3.
ROUNDING = pytest.mark.xfail(reason="2 of 180,480 values differ by up to 4.3e-4", raises=AssertionError, strict=False)


@pytest.mark.slow
@pytest.mark.parametrize("name", [pytest.param(MODERNBERT, marks=ROUNDING), XLM])
def test_a_published_encoder_has_the_same_hidden_states(name):
    ours, theirs, _ = hidden_states(name)
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_the_published_modernbert_is_as_near_to_float64_as_in_transformers():
    ours, theirs, exact = hidden_states(MODERNBERT)
    assert np.linalg.norm(ours - exact) < 1.5 * np.linalg.norm(theirs - exact)
