import json

import pytest

from easydel.trainers.data import load_tokenizer
from tests.trainers.data.bench import chat, spell, turn
from tests.trainers.data.tokenizers import BOS, CHATML, IM_END, IM_START, PAD, write_tokenizer


def load(folder, **model):
    return load_tokenizer({"name_or_path": folder, **model})


def test_text_and_prompts(tmp_path):
    tokenizer = load(write_tokenizer(tmp_path, single="<|bos|> $A"))
    assert tokenizer.encode("aé") == [BOS, 97, 195, 169]
    assert tokenizer.decode([97, IM_END]) == "a"
    assert tokenizer.encode_prompt("Hi") == tokenizer.encode_prompt(chat("Hi"))
    assert spell(tokenizer.encode_prompt("Hi")) == turn("user", "Hi") + "<|im_start|>assistant\n"
    assert load(write_tokenizer(tmp_path, chat_template=None)).encode_prompt("Hi") == list(b"Hi")


def test_every_stop_id_survives_disagreement(tmp_path):
    write_tokenizer(tmp_path, eos_token={"content": "<|bos|>"}, pad_token=None)
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": PAD}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [IM_START, PAD]}))
    tokenizer = load(tmp_path)
    assert tokenizer.stop_ids == [BOS, IM_START, PAD, IM_END]
    assert tokenizer.pad_id == BOS


def test_a_template_given_as_text_a_file_or_a_model_is_used_and_saved(tmp_path):
    base = write_tokenizer(tmp_path / "base", chat_template="{{ 'old' }}")
    (tmp_path / "own.jinja").write_text(CHATML)
    for setting in (CHATML, str(tmp_path / "own.jinja"), str(write_tokenizer(tmp_path / "other"))):
        tokenizer = load(base, chat_template=setting)
        tokenizer.save_pretrained(tmp_path / "saved")
        for one in (tokenizer, load(tmp_path / "saved")):
            assert spell(one.encode_prompt("Hi")).startswith(turn("user", "Hi"))
    with pytest.raises(FileNotFoundError, match=r"missing\.jinja"):
        load(base, chat_template="missing.jinja")


def test_another_model_s_tokenizer(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(FileNotFoundError, match=r"set model\.tokenizer"):
        load(tmp_path).encode("a")
    assert load(tmp_path, tokenizer=write_tokenizer(tmp_path / "other")).encode("a") == [97]


def test_a_damaged_tokenizer(tmp_path):
    (write_tokenizer(tmp_path) / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match=r"tokenizer\.json is not a tokenizer"):
        load(tmp_path).encode("a")


def test_a_model_that_reads_no_text_has_only_its_processor_to_save(tmp_path):
    (tmp_path / "preprocessor_config.json").write_text("{}")
    tokenizer = load(tmp_path)
    assert (tokenizer.stop_ids, tokenizer.uses_date) == ([], False)
    assert tokenizer.contents() == {"preprocessor_config.json": b"{}"}
