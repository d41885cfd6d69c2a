"""Text from tokens, one byte each."""

import pytest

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
