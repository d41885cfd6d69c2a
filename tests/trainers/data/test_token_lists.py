"""Tokens that are listed beside tokenizer.json, SentencePiece files, and the ids of an export in transformers."""

import io
import json
import shutil

import pytest
import sentencepiece
import tokenizers

from easydel.infra.etils.notices import warn_once
from easydel.trainers.data import load_tokenizer
from tests.trainers.data.tokenizers import BOS, IM_END, PAD, write_tokenizer

TEXT = "a <x> <y>ab<|im_end|>"
BYTES = [*b"a <x> <y>ab", IM_END]
X = {"content": "<x>", "special": True, "normalized": False}
# tokenizer_config.json, the other files; then the ids of TEXT, and EOS.
CASES = {
    "in the decoder": ({"added_tokens_decoder": {"260": X}}, {}, [97, 32, 260, *BYTES[5:]], IM_END),
    "with flags": ({"added_tokens_decoder": {"260": X | {"lstrip": True}}}, {}, [97, 260, *BYTES[5:]], IM_END),
    "added": ({}, {"added_tokens": {"<y>": 261, "<x>": 260}}, [97, 32, 260, 32, 261, 97, 98, IM_END], IM_END),
    "only named": ({"eos_token": "<x>"}, {}, [97, 32, 260, *BYTES[5:]], 260),
    "additional": ({"additional_special_tokens": ["<x>"]}, {}, [97, 32, 260, *BYTES[5:]], IM_END),
    "the map disagrees": ({}, {"special_tokens_map": {"eos_token": {"content": "<|bos|>"}}}, BYTES, BOS),
    "the older files are superseded": (
        {"added_tokens_decoder": {}},
        {"special_tokens_map": {"eos_token": "<|bos|>"}, "added_tokens": {"<x>": 260}},
        BYTES,
        IM_END,
    ),
}


def write(folder, config, files):
    write_tokenizer(folder, **config)
    for name, values in files.items():
        (folder / f"{name}.json").write_text(json.dumps(values))
    return folder


def load(folder, rules=None, **model):
    return load_tokenizer({"name_or_path": folder, **model}, rules=rules)


def auto(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("case", CASES)
def test_listed_tokens_count_but_not_in_edition_1(tmp_path, case):
    config, files, ids, eos = CASES[case]
    now, released = load(write(tmp_path, config, files)), load(tmp_path, rules=1)
    assert (now.encode(TEXT), now.eos) == (ids, (eos,))
    assert (released.encode(TEXT), released.eos) == (BYTES, () if case == "only named" else (IM_END,))
    assert now.digest == released.digest and now.cache_key != released.cache_key


def test_the_digest_is_the_released_one(tmp_path):
    for name in ("tokenizer.json", "added_tokens.json", "sentencepiece.bpe.model"):
        (tmp_path / name).write_text("{}")
    assert load(tmp_path).digest == "439130c2490852acee0f347567bfb0bc"


def test_the_cache_key_follows_the_template_s_arguments_and_a_date_that_it_reads(tmp_path):
    def keys(**one):
        options = [{}, {"chat_template_date": "2020-01-01"}, {"chat_template_kwargs": {"effort": "high"}}]
        return {load(tmp_path, **one, **other).cache_key for other in options}

    write_tokenizer(tmp_path)
    assert (len(keys()), len(keys(chat_template="{{ strftime_now('%d %Y') }}"))) == (2, 3)


def test_odd_lists(tmp_path, caplog):
    assert load(write_tokenizer(tmp_path, added_tokens_decoder={"300": X})).encode("<x>") == [260]
    assert "'<x>' is listed with the id 300" in caplog.text
    with pytest.raises(ValueError, match=r"A token is malformed in one of tokenizer_config\.json"):
        load(write_tokenizer(tmp_path, added_tokens_decoder={"260": 5})).encode("a")
    write(tmp_path, {"pad_token": "[PAD]"}, {"config": {"vocab_size": 260, "pad_token_id": PAD}})
    assert load(tmp_path).pad_id == PAD


@pytest.mark.heavy
@pytest.mark.parametrize("case", CASES)
def test_transformers_reads_the_lists_alike_and_each_edition_s_export_as_it_was_trained(tmp_path, case):
    config, files, ids, eos = CASES[case]
    theirs = auto(base := write(tmp_path / "base", config, files))
    assert (theirs.encode(TEXT), theirs.eos_token_id) == (ids, eos)
    for rules in (1, 2):
        (ours := load(base, rules)).save_pretrained(tmp_path / str(rules))
        theirs, again = auto(tmp_path / str(rules)), load(tmp_path / str(rules))
        assert theirs.encode(TEXT) == again.encode(TEXT) == ours.encode(TEXT)
        assert theirs.eos_token_id == next(iter(ours.eos), None) and again.eos == ours.eos


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("model_type", "declared"),
    [
        ("llama", "GPT2Tokenizer"),
        ("llama", "CodeGenTokenizerFast"),
        ("gpt2", None),
        ("gpt_neox", "GPTNeoXTokenizer"),
        ("qwen3", "Qwen2Tokenizer"),
        ("gemma2", "GemmaTokenizer"),
        ("roberta", None),
        ("bert", "BertTokenizer"),
    ],
)
def test_a_class_that_rebuilds_itself_does_not_change_an_export_s_ids(tmp_path, model_type, declared):
    base = write(tmp_path / "base", {"tokenizer_class": declared}, {"config": {"model_type": model_type}})
    document = json.loads((base / "tokenizer.json").read_text())
    document["model"]["vocab"]["a1"], document["model"]["merges"] = 256, [["a", "1"]]  # which most classes split
    backend = tokenizers.Tokenizer.from_str(json.dumps(document))
    backend.save(str(base / "tokenizer.json"))
    load(base).save_pretrained(out := tmp_path / "out")
    shutil.copy(base / "config.json", out)
    before, after, text = auto(base), auto(out), "a1 é\n\n<|im_end|>"
    assert after.encode(text) == backend.encode(text).ids == load(out).encode(text)
    assert (after.padding_side, after.chat_template) == (before.padding_side, before.chat_template)
    assert after("a", "a").keys() == before("a", "a").keys()
    assert after.eos_token_id == backend.token_to_id("<|im_end|>") and len(after) == backend.get_vocab_size()


def test_a_qwen2_model_with_another_tokenizer_is_warned_of(tmp_path, caplog):
    warn_once.cache_clear()
    load(write(tmp_path, {}, {"config": {"model_type": "qwen2"}})).contents()
    assert "load it with PreTrainedTokenizerFast" in caplog.text


BPE = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity", "vocab_size": 300}
T5 = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "vocab_size": 40}
SENTENCE = "The  cat, sat on 12 mats."


def pieces(folder, file, options, model_type, **config):
    model, lines = io.BytesIO(), [SENTENCE, "the rat sat on the cat", "That hat's on 21 cats!"] * 9
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_writer=model, minloglevel=2, hard_vocab_limit=False, **options
    )
    (folder / file).write_bytes(model.getvalue())
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue()).encode


@pytest.fixture
def own_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))


@pytest.mark.heavy
@pytest.mark.usefixtures("own_cache")
@pytest.mark.parametrize("family", ["llama", "t5", "siglip", "roberta"])
def test_a_sentencepiece_file_alone(tmp_path, family):
    if family == "llama":
        settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "added_tokens_decoder": {}}
        encode = pieces(tmp_path, "tokenizer.model", BPE | {"remove_extra_whitespaces": False}, family, **settings)
        (tmp_path / "special_tokens_map.json").write_text('{"eos_token": "<s>"}')  # superseded
        expected, eos = [1, *encode(SENTENCE)], 2
    elif family == "roberta":
        encode = pieces(tmp_path, "sentencepiece.bpe.model", {}, family, tokenizer_class="XLMRobertaTokenizer")
        expected, eos = [0, *(token + 1 for token in encode(SENTENCE)), 2], 2
    else:
        encode = pieces(tmp_path, "spiece.model", T5, family)
        expected, eos = [*encode(SENTENCE if family == "t5" else "the cat sat on 12 mats"), 1], 1
    tokenizer = load(tmp_path)
    assert (tokenizer.encode(SENTENCE), tokenizer.eos) == (expected, (eos,))
    tokenizer.save_pretrained(out := tmp_path / "out")
    shutil.copy(tmp_path / "config.json", out)
    assert auto(out).encode(SENTENCE) == load(out).encode(SENTENCE) == expected


@pytest.mark.heavy
@pytest.mark.usefixtures("own_cache")
def test_a_damaged_sentencepiece_file(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "tokenizer.model").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(ValueError, match=r"can't make a tokenizer of .*tokenizer\.model\. If it is damaged"):
        load(tmp_path)
