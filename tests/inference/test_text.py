"""Text from tokens, one byte each."""

import pytest
import tokenizers
from tokenizers import decoders, models

from easydel.inference.text import TextStream
from easydel.infra.base_module.text import Tokenizer
from tests.trainers.data.tokenizers import IM_START, write_tokenizer


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return Tokenizer.from_pretrained(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


def pieces(tokenizer, ids, stops=(), before=b"", special=False):
    stream, found = TextStream(tokenizer, list(before), stops, special), []
    for token in ids:
        found.append(stream.add(token))
        if stream.stopped:
            break
    return [text for text in (*found, stream.finish()) if text]


def test_characters_come_whole(tokenizer):
    assert pieces(tokenizer, "aé你🙂".encode(), before="你好".encode()) == ["a", "é", "你", "🙂"]
    assert pieces(tokenizer, b"a\xff" + "b你".encode()[:-1]) == ["a", "\ufffdb", "\ufffd"]


def test_a_stop_string_never_shows_and_a_false_start_does(tokenizer):
    assert pieces(tokenizer, b"a<b<<end>c", ["<end>"]) == ["a", "<b", "<"]
    assert pieces(tokenizer, b"a<en", ["<end>"]) == ["a", "<en"]
    assert pieces(tokenizer, b"xabcd", ["abcd", "bc"]) == ["x", "a"]


def test_special_tokens_show_only_if_asked_for(tokenizer):
    assert pieces(tokenizer, [97, IM_START, 98]) == ["a", "b"]
    assert pieces(tokenizer, [97, IM_START, 98], special=True) == ["a", "<|im_start|>", "b"]


@pytest.mark.parametrize("before", ["你好", "🙂\n", "🙂"])
def test_sentencepiece_bytes_after_a_prompt_that_ends_in_bytes(tmp_path, before):
    """Llama 2's decoder gives up on a whole run of bytes if one of them is out of place."""
    backend = tokenizers.Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁a": 256}, []))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    backend.decoder = decoders.Sequence(steps)
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = Tokenizer.from_pretrained(tmp_path)
    assert pieces(tokenizer, [*"\n你".encode(), 256], before=before.encode()) == ["\n", "你", " a"]
    assert pieces(tokenizer, [256], before=before.encode()) == [" a"]
