"""ModernBERT and XLM-RoBERTa: tiny random ones, and the published base models."""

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


@pytest.mark.slow
@pytest.mark.parametrize("name", ["answerdotai/ModernBERT-base", "FacebookAI/xlm-roberta-base"])
def test_a_published_encoder(name, tmp_path):
    """The long text reaches beyond ModernBERT's window. The classifier's last layer is new, so both load our export."""
    texts = ["The capital of France is Paris, und der Rhein fließt nach Norden. " * 12, "Short."]
    inputs = dict(transformers.AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="np"))
    real = inputs["attention_mask"] == 1
    load_model(name, "sequence-classification", num_labels=3).save_pretrained(tmp_path)
    with torch.no_grad():
        hidden = transformers.AutoModel.from_pretrained(name)(**suite.tensors(inputs)).last_hidden_state
        logits = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path)(
            **suite.tensors(inputs)
        ).logits
    ours = load_model(name, "base-module")(**inputs).last_hidden_state
    print(name, abs(ours[real] - hidden.numpy()[real]).max(), abs(hidden).max())
    np.testing.assert_allclose(ours[real], hidden[real], atol=1e-4, rtol=1e-4)
    np.testing.assert_allclose(load_model(tmp_path)(**inputs).logits, logits, **suite.TOLERANCE)
