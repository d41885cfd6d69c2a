"""Adapters that resize the vocabulary, or train the embedding, the head or some of their rows, against PEFT."""

import json

import jax
import numpy as np
import peft
import pytest
import torch

from easydel.modules import load_model, lora
from tests.models.adapters import adapted, perturb
from tests.parity.models import suite
from tests.parity.models.test_lora import CASES, check_gradients, check_saved, our_output, sampled, their_output

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

BOTH = {"modules_to_save": ["embed_tokens", "lm_head"]}
LAST = {"trainable_token_indices": [-1, 5, -2]}  # counted from the new end
LAST_OF_BOTH = {"trainable_token_indices": {"embed_tokens": [-1, -2, 5], "lm_head": [-2, -1]}}
BARE = {"save_embedding_layers": False}
UNTIED, TIED = "llama", "qwen2"
# The family, the number of new tokens, and PEFT's options.
FROM_PEFT = {
    "untied-whole": (UNTIED, 3, BOTH),
    "tied-frozen": (TIED, 3, {}),
    "tied-whole": (TIED, 3, BOTH),
    "tied-rows": (TIED, 3, LAST),
    "untied-rows": (UNTIED, 3, LAST_OF_BOTH),
    "kept-tied": (TIED, 3, BOTH | {"ensure_weight_tying": True}),
    "shrunk-factors-on-the-head": (UNTIED, -4, {"target_modules": ["q_proj", "lm_head"]}),
    "untied-frozen": (UNTIED, 3, {}),
    "untied-embedding": (UNTIED, 3, {"modules_to_save": ["embed_tokens"]}),
    "untied-embedding-rows": (UNTIED, 3, LAST),
    "tied-head": (TIED, 0, {"modules_to_save": ["lm_head"]}),
    "tied-embedding": (TIED, 0, {"modules_to_save": ["embed_tokens"]}),
    "grown-tied-head": (TIED, 3, {"modules_to_save": ["lm_head"]}),
    "tied-other-rows": (TIED, 0, LAST_OF_BOTH),
    "shrunk-tied": (TIED, -4, {}),
    "bare-whole": (UNTIED, 3, BOTH | BARE),
    "bare-rows": (TIED, 2, LAST | BARE),
    "bare-shrunk": (UNTIED, -4, {"modules_to_save": ["lm_head"]} | BARE),
    "gpt2": ("gpt2", 3, {"target_modules": ["c_attn"], "modules_to_save": ["wte", "lm_head"]}),
    "gpt_neox": ("gpt_neox", 3, {"target_modules": ["query_key_value"], "modules_to_save": ["embed_in"]}),
    "scaled": ("gemma3_text", 3, LAST),
    "classifier": ("llama-classifier", 3, {"task_type": "SEQ_CLS", "modules_to_save": ["embed_tokens"]}),
    "bert": ("bert", 3, {"target_modules": ["query"], "task_type": "SEQ_CLS"}),
    "t5": ("t5", 3, {"target_modules": ["q"]}),
    "whisper": ("whisper", 3, {}),
    "llava": ("llava", 3, BOTH | {"save_embedding_layers": True}),
    "qwen2_vl": ("qwen2_vl", 3, BOTH | {"save_embedding_layers": True}),
}


def resized(case, folder, extra):
    """Its new rows are random each time, as they are for someone who loads the adapter."""
    model = case.load_reference(folder / "base")
    model.resize_token_embeddings(len(model.get_input_embeddings().weight) + extra, mean_resizing=False)
    return model


def trained_by_peft(case, folder, extra, options):
    case.save(folder / "base")
    base, options = resized(case, folder, extra), {"target_modules": ["q_proj"]} | options
    size, saving = len(base.get_input_embeddings().weight), options.pop("save_embedding_layers", "auto")
    options = jax.tree.map(lambda value: value % size if type(value) is int else value, options)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **options)).eval()
    with torch.no_grad():
        for weight in filter(lambda weight: weight.requires_grad, model.parameters()):
            weight.add_(0.1 * torch.randn_like(weight))
    model.save_pretrained(folder / "theirs", save_embedding_layers=saving)
    return model, size


def text_outputs(case, ours, theirs, size):
    """For a text that has the newest tokens, if text is all that the model reads."""
    if not {"input_ids", "attention_mask"} >= case.inputs(theirs.config).keys():
        return our_output(case, ours, theirs.config), their_output(case, theirs)
    ids = np.array([[5, size - 1, 7, size - 2, size - 3, 9]])
    return ours(ids).logits, theirs(input_ids=torch.from_numpy(ids)).logits.detach()


@pytest.mark.parametrize("name", sampled(FROM_PEFT, list(FROM_PEFT)[:7]))
def test_pefts_adapter_gives_its_logits_and_goes_back(name, tmp_path):
    family, extra, options = FROM_PEFT[name]
    case = CASES[family]
    reference, size = trained_by_peft(case, tmp_path, extra, options)
    model = load_model(tmp_path / "base", adapter=tmp_path / "theirs")

    def check(ours, theirs):
        np.testing.assert_allclose(*text_outputs(case, ours, theirs, size), **suite.TOLERANCE)

    check(model, reference)
    if options.get("save_embedding_layers", True) and "task_type" not in options:  # We keep a trained task head.
        with reference.disable_adapter():
            check(lora.without_adapter(model), reference)
    declared = load_model(tmp_path / "base", adapter=tmp_path / "theirs", abstract=True)
    assert [leaf.shape for leaf in jax.tree.leaves(declared)] == [leaf.shape for leaf in jax.tree.leaves(model)]

    lora.save_adapter(perturb(model), tmp_path / "ours")
    model.save_pretrained(tmp_path / "export")
    merged = case.load_reference(tmp_path / "export")
    assert merged.config.get_text_config().vocab_size == size
    check(model, merged)
    check(model, peft.PeftModel.from_pretrained(resized(case, tmp_path, extra), tmp_path / "ours"))
    again = load_model(tmp_path / "base")
    lora.load_adapter(again, tmp_path / "ours")
    check(again, merged)


def test_new_rows_that_the_folder_lacks_are_not_made_up(tmp_path):
    trained_by_peft(CASES[UNTIED], tmp_path, 3, {"modules_to_save": ["lm_head"]} | BARE)
    with pytest.raises(ValueError, match=r"lacks new rows of model\.embed_tokens.*save_embedding_layers=True"):
        load_model(tmp_path / "base", adapter=tmp_path / "theirs")


OURS = ("gpt2", "gpt_neox", "gemma3_text", "granite", "llama-classifier", "bert", "whisper", "llava", "qwen2_vl")


@pytest.mark.parametrize("name", sampled((UNTIED, TIED, *OURS), (UNTIED, TIED)))
def test_peft_loads_our_trained_tokens(name, tmp_path):
    case = CASES[name]
    case.save(tmp_path / "base")
    model = adapted(load_model(tmp_path / "base"), trainable_tokens=range(3, 14))
    check_saved(case, model, tmp_path, our_output(case, model, case.load_reference(tmp_path / "base").config))
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["trainable_token_indices"]


@pytest.mark.parametrize(
    ("name", "count", "targets"),
    [(UNTIED, 3, None), (TIED, 3, None), (TIED, 40, None), (UNTIED, 3, ["q_proj", "lm_head"])],
)
def test_the_gradients_of_trained_tokens_are_pefts(name, count, targets, tmp_path):
    case = CASES[name]
    case.save(tmp_path / "base")
    model = adapted(load_model(tmp_path / "base"), trainable_tokens=range(4, 4 + count), target_modules=targets)
    check_gradients(case, model, tmp_path, np.array([[5, 4, 50, 5, 6, 9]]))
