"""ModernBERT and XLM-RoBERTa: tiny random ones, and the published base models."""

import operator
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch
import transformers

from easydel.modules import load_model
from easydel.modules.layers import Scope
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


@pytest.mark.slow
def test_the_published_xlm_roberta_has_the_same_hidden_states():
    ours, theirs, _ = hidden_states(XLM)
    np.testing.assert_allclose(ours, theirs, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_each_block_of_the_published_modernbert_matches_float64():
    """Each reads the float64 run's input. End to end, transformers' own float32 misses that run by 1.3e-2."""
    inputs, reference = real_text(MODERNBERT), transformers.AutoModel.from_pretrained(MODERNBERT, dtype=torch.float64)
    read, gave = {}, {}

    def record(module, arguments, output):
        read[module], gave[module] = arguments, output[0] if isinstance(output, tuple) else output

    with torch.no_grad(), torch.nn.modules.module.register_module_forward_hook(record):
        reference(**suite.tensors(inputs))
    model, ids, mask = load_model(MODERNBERT, "base-module").model, inputs["input_ids"], inputs["attention_mask"]

    def check(ours, module):
        np.testing.assert_allclose(np.asarray(ours)[mask == 1], gave[module].numpy()[mask == 1], atol=1e-4, rtol=1e-4)

    def input_of(module):
        return read[module][0].float().numpy()

    @jax.jit
    def blocks(layer, x, y, window, angles):
        x = layer.attention_norm(x) if layer.attention_norm else x
        attended, _ = layer.attention(x, Scope(kv_segment_ids=mask, window=window), angles=angles)
        return attended, layer.mlp(layer.mlp_norm(y))

    check(model.input_norm(model.tokens(ids)), reference.embeddings)
    for index, (theirs, (run, row)) in enumerate(zip(reference.layers, model.layers.places(), strict=True)):
        layer = jax.tree.map(operator.itemgetter(row), model.layers.runs[run])
        angles = model.rotaries[index].angles(np.arange(ids.shape[1])[None])
        attended, fed = blocks(layer, input_of(theirs), input_of(theirs.mlp_norm), model.windows[index], angles)
        check(attended, theirs.attn)
        check(fed, theirs.mlp)
    check(model.output_norm(input_of(reference.final_norm)), reference.final_norm)


@pytest.mark.slow
def test_the_published_modernbert_is_as_near_to_float64_as_in_transformers():
    ours, theirs, exact = hidden_states(MODERNBERT)
    assert np.linalg.norm(ours - exact) < 1.5 * np.linalg.norm(theirs - exact)
