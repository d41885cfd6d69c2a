import pytest

from easydel.trainers.data import load_tokenizer
from tests.trainers.data.bench import chat, documents, exchange, spell, turn
from tests.trainers.data.tokenizers import CHATML, write_tokenizer

HISTORY = turn("user", "a") + turn("assistant", "b")


@pytest.mark.parametrize(
    ("row", "before"),
    [
        ({"prompt": "Hi", "chosen": "Yes", "rejected": "No"}, ""),
        (
            {"prompt": "Hi", "chosen": chat("Hi", "Yes"), "rejected": chat("Hi", "No"), "messages": chat("Hi", "Yes")},
            "",
        ),
        ({"chosen": chat("a", "b", "Hi", "Yes"), "rejected": chat("a", "b", "Hi", "No")}, HISTORY),
        ({"prompt": chat("a", "b", "Hi"), "chosen": chat("", "Yes")[1:], "rejected": chat("", "No")[1:]}, HISTORY),
        (
            {
                "conversations": [{"from": "human", "value": "Hi"}],
                "chosen": {"from": "gpt", "value": "Yes"},
                "rejected": {"from": "gpt", "value": "No"},
            },
            "",
        ),
        ({"system": "S", "question": "Hi", "chosen": "Yes", "rejected": "No"}, turn("system", "S")),
    ],
)
def test_pairs_train_on_the_two_replies_alone(bench, row, before):
    batch = bench.batch([row], "pairs", 2)
    assert batch["input_ids"].shape == (2, 2, 64)
    assert batch["valid"].tolist() == [1, 0]
    assert documents([batch]) == [before + exchange("Hi", "Yes"), before + exchange("Hi", "No")]


def test_whole_texts_share_their_first_words_as_a_prompt(bench):
    batch = bench.batch([{"chosen": "The sky is blue", "rejected": "The sky is black"}], "pairs")
    assert documents([batch]) == ["The sky is« blue<|im_end|>»", "The sky is« black<|im_end|>»"]


def test_a_long_prompt_loses_its_start_and_a_long_reply_its_end(bench):
    write_tokenizer(bench.model, chat_template=None, single="<|bos|> $A")
    row = {"prompt": "abcdefgh", "chosen": "12345", "rejected": "6"}
    data = bench.prepare([row], "pairs", max_prompt_length=4, max_completion_length=3)
    assert documents(data.train.batches(0, 1)) == ["<|bos|>fgh«123»", "<|bos|>fgh«6<|im_end|>»"]
    assert "1 truncated" in data.summary()


@pytest.mark.parametrize("template", [{}, {"chat_template": None}])
def test_a_sampled_exchange_is_encoded_like_a_pair(bench, template):
    write_tokenizer(bench.model, single="<|bos|> $A", **template)
    batch = bench.batch([{"prompt": "Hi", "chosen": "Yes", "rejected": "No"}], "pairs")
    ids = load_tokenizer({"name_or_path": bench.model}).encode_exchange("Hi", "Yes")
    assert batch["input_ids"][0, 0][batch["segment_ids"][0, 0] > 0].tolist() == ids


def test_judged_replies_borrow_a_real_neighbour_across_processes(bench):
    rows = [{"prompt": p, "completion": p * 2, "label": label} for p, label in (("a", True), ("b", "FALSE"), ("c", 1))]
    split = bench.prepare(rows, "unpaired").train
    first, second = (split.batches(0, 4, 1, (index, 2))[0] for index in range(2))
    assert documents([first, second]) == [exchange(p, c * 2) for p, c in ("aa", "ac", "bb", "ba", "cc", "cb")]
    assert [*first["label"], *second["label"]] == [1, 0, 1, 0]
    assert second["valid"].tolist() == [1, 0]


def test_a_pair_is_two_judged_replies(bench):
    batch = bench.batch([{"prompt": "Hi", "chosen": "Yes", "rejected": "No"}], "unpaired", 2)
    assert documents([batch])[::2] == [exchange("Hi", "Yes"), exchange("Hi", "No")]
    assert batch["label"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"question": "Hi", "answer": 7, "level": 2}, "Hi"),
        ({"messages": chat("Hi", "7"), "level": 2}, chat("Hi")),
        ({"chosen": chat("Hi", "7"), "rejected": chat("Hi", "8"), "level": 2}, chat("Hi")),
    ],
)
def test_prompts_are_padded_on_the_left_and_keep_their_rows(bench, row, prompt):
    batch = bench.batch([row], "prompts", 2)
    length = batch["attention_mask"][0].sum()
    assert batch["attention_mask"][0, -length:].all()
    assert spell(batch["input_ids"][0, -length:]) == turn("user", "Hi") + "<|im_start|>assistant\n"
    assert batch["rows"] == [row | {"prompt": prompt, "answer": "7"}, {}]
    assert batch["valid"].tolist() == [1, 0]


def test_prompts_keep_their_columns_as_the_file_spells_them_too(bench):
    row = {"Frage": "Hi", "Gold-Answer": [1, 2]}
    (kept,) = bench.batch([row], "prompts", 1, inform={"format_fields": {"frage": "question"}})["rows"]
    assert kept == row | {"question": "Hi", "gold_answer": [1, 2], "prompt": "Hi", "answer": None}


def test_a_prompt_is_rendered_with_the_template_s_variables_whatever_is_cached(bench):
    template = "{{ effort }}" + CHATML
    for effort, row in (("a", {}), ("b", {}), ("b", {"chat_template_kwargs": {"effort": "c"}})):
        model = {"chat_template": template, "chat_template_kwargs": {"effort": effort}}
        batch = bench.batch([{"prompt": "Hi"} | row], "prompts", 1, model=model)
        assert spell(batch["input_ids"][batch["attention_mask"] > 0]).startswith(("c" if row else effort) + "<|im_")


def test_a_long_prompt_keeps_its_end(bench):
    batch = bench.batch([{"prompt": "x" * 50 + "yz"}], "prompts", 1, max_prompt_length=16)
    assert spell(batch["input_ids"][0]) == "xyz<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize(
    ("kind", "row", "settings", "cause"),
    [
        ("pairs", {"text": "x"}, {}, "columns 'text'.*chosen and rejected"),
        ("pairs", {"chosen": chat("a", "b"), "rejected": chat("c", "d")}, {}, "the same prompt"),
        ("prompts", {"prompt": "a"}, {"mixture": {"pack_tokens": True}}, "pack"),
        ("unpaired", {"prompt": "a", "completion": "b", "label": "maybe"}, {}, "true or false, not 'maybe'"),
        ("prompts", {"foo": "x"}, {}, "columns 'foo'.*prompt"),
    ],
)
def test_refusals(bench, kind, row, settings, cause):
    with pytest.raises(ValueError, match=cause):
        bench.prepare([row], kind, **settings)
