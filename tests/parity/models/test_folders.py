"""What transformers makes of our folders, and what we make of its class names."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from transformers.models.auto import modeling_auto

from easydel.infra.base_module import generation_settings
from easydel.infra.base_module.generation.sampling import Sampler
from easydel.infra.factory import TaskType, registry
from easydel.infra.factory.hub import ModelFiles
from easydel.infra.factory.inference import infer_task
from easydel.modules import load_model
from easydel.trainers.data import load_tokenizer
from tests.models import tiny
from tests.trainers.data.tokenizers import write_tokenizer

AUTO_CLASSES = {
    TaskType.AUDIO_CLASSIFICATION: "AUDIO_CLASSIFICATION",
    TaskType.CAUSAL_LM: "CAUSAL_LM",
    TaskType.IMAGE_CLASSIFICATION: "IMAGE_CLASSIFICATION",
    TaskType.IMAGE_TEXT_TO_TEXT: "IMAGE_TEXT_TO_TEXT",
    TaskType.SEQUENCE_CLASSIFICATION: "SEQUENCE_CLASSIFICATION",
    TaskType.SEQUENCE_TO_SEQUENCE: "SEQ_TO_SEQ_CAUSAL_LM",
    TaskType.SPEECH_SEQUENCE_TO_SEQUENCE: "SPEECH_SEQ_2_SEQ",
    TaskType.ZERO_SHOT_IMAGE_CLASSIFICATION: "ZERO_SHOT_IMAGE_CLASSIFICATION",
}


@pytest.mark.parametrize("task", AUTO_CLASSES)
def test_a_class_has_the_task_of_its_auto_class(task):
    names = getattr(modeling_auto, f"MODEL_FOR_{AUTO_CLASSES[task]}_MAPPING_NAMES")
    families = [family for family in registry.model_types() if task in registry.classes(family) and family in names]
    assert families
    for family in families:
        config = transformers.AutoConfig.for_model(family).to_dict() | {"architectures": [names[family]]}
        assert infer_task(config, registry) is infer_task(config, registry, as_saved=True) is task, family


def test_transformers_chats_with_a_saved_folder(tmp_path):
    base = write_tokenizer(tiny.save(tmp_path / "base", vocab_size=260))
    model = load_model(base, from_scratch=True, initializer_range=0.3)
    model.save_pretrained(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    ids = tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], return_tensors="np")["input_ids"]
    assert tokenizer.decode(ids[0]) == "<|im_start|>user\nHi<|im_end|>\n"
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")(torch.tensor(ids)).logits
    torch.testing.assert_close(theirs, torch.tensor(model(ids).logits.tolist()), atol=1e-4, rtol=0)


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PUBLISHED = [
    SMOL,
    "HuggingFaceTB/SmolVLM-256M-Instruct",
    "distilbert/distilgpt2",
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "google/flan-t5-small",
    "openai/whisper-tiny",
    "google-bert/bert-base-cased",
    "FacebookAI/roberta-base",
]
TEXTS = ["\n\n1.", "In 2024,  I'LL pay   12345 €. ", " Café ﬁ 中文\t<|im_end|> </s> a <mask> [MASK] <extra_id_0>"]


@pytest.mark.parametrize("name", PUBLISHED)
def test_an_exported_tokenizer_gives_the_trained_ids_and_keeps_its_other_ways(name, tmp_path):
    ours = load_tokenizer({"name_or_path": name})
    ours.save_pretrained(tmp_path)
    shutil.copy(ModelFiles(name).find("config.json"), tmp_path)
    before, after = map(transformers.AutoTokenizer.from_pretrained, (name, tmp_path))
    released = load_tokenizer({"name_or_path": name}, rules=1)
    for text in TEXTS:
        assert after.encode(text) == ours.encode(text) == released.encode(text)
    assert after.special_tokens_map == before.special_tokens_map
    for key in ("padding_side", "truncation_side", "model_max_length", "chat_template"):
        assert getattr(after, key) == getattr(before, key)
    assert set(after.all_special_ids) == set(before.all_special_ids) and len(after) == len(before)
    pair = after("A cat", "sat down")
    assert dict(pair) == dict(before("A cat", "sat down"))
    assert after.decode(pair["input_ids"]) == before.decode(pair["input_ids"])
    if (tmp_path / "preprocessor_config.json").exists():
        one, other = map(transformers.AutoProcessor.from_pretrained, (name, tmp_path))
        given = {"text": "A <image>", "images": np.zeros((8, 8, 3), np.uint8)} if "VLM" in name else {"text": "A"}
        assert one(**given)["input_ids"] == other(**given)["input_ids"]


def test_a_saved_model_brings_the_trained_ids(tmp_path):
    ours = load_tokenizer({"name_or_path": SMOL})
    base = tiny.save(tmp_path / "base")
    for path in ours.sources:
        if not path.name.startswith(("config", "generation")):
            shutil.copy(path, base)
    load_model(base).save_pretrained(tmp_path / "out")
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").encode("\n\n1.") == ours.encode("\n\n1.")


@pytest.mark.parametrize("name", [*PUBLISHED, "google/vit-base-patch16-224"])
def test_a_published_config_has_no_slips(name):
    values = ModelFiles(name).config()
    assert not list(registry.get_config(values["model_type"])(**values).misspelt())


@pytest.mark.parametrize("family", registry.model_types())
def test_a_config_that_transformers_writes_has_no_slips(family):
    config = transformers.AutoConfig.for_model(family)
    for values in (config.to_dict(), config.to_diff_dict()):
        assert not list(registry.get_config(family)(**values).misspelt())


def test_every_generation_setting_is_accounted_for():
    known = {key for key in vars(transformers.GenerationConfig()) if key[0] != "_"} - {"transformers_version"}
    assert known == generation_settings.KEYS


def test_generation_settings_in_config_json(tmp_path):
    base = tiny.save(tmp_path / "base", repetition_penalty=3.0, suppress_tokens=[4, 9], max_length=14, eos_token_id=0)
    ours, prompt = load_model(base), [[3, 9, 27, 7, 21]]
    ours.save_pretrained(tmp_path / "out")
    assert json.loads((tmp_path / "out/generation_config.json").read_text())["max_length"] == 14
    for folder in (base, tmp_path / "out"):
        theirs = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor(prompt))
        assert theirs.tolist() == ours.generate(prompt).tolist()


@pytest.mark.parametrize("top_h", [0.2, 0.5, 0.8])
def test_top_h_keeps_the_same_tokens(top_h):
    logits = np.random.default_rng(0).normal(0, 1, (1, 300)).astype(np.float32)
    scores = torch.tensor(logits) / 0.8
    for step in (transformers.TopHLogitsWarper(top_h), transformers.TopKLogitsWarper(50)):
        scores = step(None, scores)
    given = {"do_sample": True, "top_h": top_h, "temperature": 0.8}
    drawn = Sampler.from_settings(generation_settings.DEFAULTS | given, 0)(np.tile(logits, (4000, 1)), None, 0)
    assert np.unique(drawn).tolist() == scores[0].isfinite().nonzero()[:, 0].tolist()
