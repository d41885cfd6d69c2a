"""lm-eval's tasks on the engine, against lm-eval's own `hf` model through `simple_evaluate`."""

import json
from unittest import mock

import numpy as np
import pytest
import torch
import transformers
from lm_eval import simple_evaluate
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

from easydel.inference import harness
from easydel.infra.elarge_model import load_settings
from tests.inference.tasks import NAMES, write_tasks
from tests.trainers.data.tokenizers import CHATML, write_tokenizer
from tests.trainers.tiny import write_model

CHAT = {"apply_chat_template": True, "system_instruction": "Be brief.", "num_fewshot": 1}


class Reference(HFLM):
    def loglikelihood_rolling(self, requests):
        """torch's float32 log_softmax is about 5e-6 a token too high on SmolLM2's vocabulary, which a document sums."""
        with mock.patch.object(self, "softmax_dtype", torch.float64):
            return super().loglikelihood_rolling(requests)


def check(model, folder, names, max_length, **options):
    # AutoTokenizer would drop SmolLM2's splitting of digits, which its tokenizer.json has.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(model)
    reference = Reference(str(model), tokenizer=tokenizer, dtype="float32", device="cpu", max_length=max_length)
    manager = TaskManager(include_path=folder, include_defaults=False)
    expected = simple_evaluate(model=reference, tasks=names, task_manager=manager, **options)
    config = {
        "model": {"name_or_path": str(model)},
        "loader": {"dtype": "fp32", "param_dtype": "fp32"},
        "esurge": {"max_model_len": max_length, "max_num_seqs": 4, "max_num_batched_tokens": 128, "page_size": 32},
        "eval": {"include_path": str(folder), "log_samples": True, **options},
        "actions": [],
    }
    results = harness.evaluate(load_settings(config), names, output_path=folder / "report.json")
    found = json.loads((folder / "report.json").read_text())
    assert found["n-shot"] == expected["n-shot"] and found["samples"].keys() == expected["samples"].keys()
    for name, samples in expected["samples"].items():
        for ours, theirs in zip(found["samples"][name], samples, strict=True):
            assert ours["arguments"] == json.loads(json.dumps(theirs["arguments"]))
            if isinstance(theirs["resps"][0][0], str):
                assert ours["resps"] == theirs["resps"]
            else:
                np.testing.assert_allclose(ours["resps"], theirs["resps"], rtol=0, atol=1e-3, err_msg=name)
        assert results[name] == pytest.approx(expected["results"][name], abs=1e-4)


@pytest.mark.parametrize(
    ("names", "options"), [(["sums"], {}), (["sums_words", "sums_reply", "sums_begun"], CHAT)], ids=["plain", "chat"]
)
def test_a_tiny_model_whose_context_is_too_short_for_some_rows(tmp_path, names, options):
    model = write_model(tmp_path / "model", initializer_range=0.3)
    write_tokenizer(model, single="<|bos|> $A", chat_template="{{ bos_token }}" + CHATML)
    check(model, write_tasks(tmp_path / "tasks"), names, 160 + 96 * bool(options), **options)


def test_every_learned_position_is_used(tmp_path):
    sizes = {"n_positions": 64, "n_embd": 32, "n_layer": 2, "n_head": 4, "bos_token_id": 257, "eos_token_id": 259}
    transformers.set_seed(0)
    config = transformers.GPT2Config(vocab_size=260, initializer_range=0.3, **sizes)
    transformers.GPT2LMHeadModel(config).save_pretrained(model := write_tokenizer(tmp_path / "model"))
    check(model, write_tasks(tmp_path / "tasks", 3), ["sums_text", "sums_letters"], 64)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "names", "options"),
    [("SmolLM2-135M", NAMES, {}), ("SmolLM2-135M-Instruct", ["sums_words", "sums_reply", "sums_begun"], CHAT)],
    ids=["base", "chat"],
)
def test_a_real_model(tmp_path, model, names, options):
    check(f"HuggingFaceTB/{model}", write_tasks(tmp_path, new_tokens=24), names, 192, **options)
