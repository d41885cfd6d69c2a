"""Published checkpoints give transformers' answers."""

import numpy as np
import pytest
import torch
import transformers

from easydel.infra.elarge_model import build_model

TEXTS = ["The capital of France is", "Once upon a time, in a village by the sea, there"]


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"])
def test_logits_tokens_and_export(name, tmp_path):
    model = build_model({"model": {"name_or_path": name}, "loader": {"dtype": "fp32"}})
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    assert type(model).__name__ == type(reference).__name__
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    real = batch["attention_mask"].bool()

    logits = np.asarray(model(**batch).logits)[real]
    np.testing.assert_allclose(logits, reference(**batch).logits[real], atol=1e-3, rtol=0)
    expected = reference.generate(**batch, max_new_tokens=16, do_sample=False)
    np.testing.assert_array_equal(model.generate(**batch, max_new_tokens=16, do_sample=False), expected)

    model.save_pretrained(tmp_path)
    exported, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())
    np.testing.assert_allclose(logits, exported(**batch).logits.detach()[real], atol=1e-3, rtol=0)
