import json
import random

import numpy as np
import pytest

from tests.trainers.data.bench import chat, exchange, plain, reply, turn
from tests.trainers.data.tokenizers import write_tokenizer

PARTS = [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
TOOL_TEMPLATE = (
    "{% if tools %}tools {{ tools | tojson }}\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    "{% if 'tool_calls' in m %}{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def share_gpt(*turns):
    return [{"from": speaker, "value": value} for speaker, value in turns]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"messages": chat("Hi", "Yo", "Né?", "Sí")}, exchange("Hi", "Yo") + exchange("Né?", "Sí")),
        ({"messages": chat(PARTS, 7)}, exchange("Hi", "7")),
        ({"messages": json.dumps(chat("Hi", "Yo"))}, exchange("Hi", "Yo")),
        (
            {"system": "Be brief", "conversations": share_gpt(("human", "Hi"), ("gpt", "Yo"))},
            turn("system", "Be brief") + exchange("Hi", "Yo"),
        ),
        (
            {"conversations": share_gpt(("system", "S"), ("Human", "Hi"), ("GPT", "Yo"))},
            turn("system", "S") + exchange("Hi", "Yo"),
        ),
        ({"instruction": "Add", "input": "1 2", "output": 3, "text": "unused"}, exchange("Add\n\n1 2", "3")),
        ({"instruction": "Hi", "input": "", "output": "Yo"}, exchange("Hi", "Yo")),
        (
            {"instruction": "Q", "output": "A", "history": [["Hi", "Yo"]]},
            turn("user", "Hi") + turn("assistant", "Yo") + exchange("Q", "A"),
        ),
        ({"prompt": "Hi", "completion": "Yo"}, exchange("Hi", "Yo")),
        (
            {"prompt": chat("a", "b", "c"), "completion": chat("", "d")[1:]},
            turn("user", "a") + turn("assistant", "b") + exchange("c", "d"),
        ),
        ({"prompt": str(chat("it's } {")), "completion": str(chat("", "Yo")[1:])}, exchange("it's } {", "Yo")),
        ({"messages": str(np.array(chat("Hi", "Yo")))}, exchange("Hi", "Yo")),
        ({"messages": chat(["H", "i"], "Yo")}, exchange("Hi", "Yo")),
        ({"messages": chat("Hi"), "response": "Yo"}, exchange("Hi", "Yo")),
        (
            {"messages": [*chat("a"), {"role": "assistant", "content": "b", "weight": 0}, *chat("c", "d")]},
            turn("user", "a") + turn("assistant", "b") + exchange("c", "d"),
        ),
        ({"instruction": "Add", "context": "c", "question": "1 2", "answer": 3}, exchange("Add\n\nc\n\n1 2", "3")),
        ({"prompt": "Add", "input": "1 2", "output": 3}, exchange("Add\n\n1 2", "3")),
        ({"prompt": "Add 1 2", "input": "1 2", "output": 3}, exchange("Add 1 2", "3")),
        ({" Question": "Hi", "ANSWER ": 0}, exchange("Hi", "0")),
        ({"text": "Once"}, plain("Once")),
        ({"text": "Once<|im_end|>"}, plain("Once")),
        ({"question": None, "answer": None, "text": "Once"}, plain("Once")),
        ({"input_ids": [97, 98, 99]}, "a«bc»"),
        ({"input_ids": [97, 98, 99, 256], "labels": [-100, -100, 99, 256], "attention_mask": [1, 1, 1, 0]}, "ab«c»"),
        ({"input_ids": "[97, 98, 99]", "loss_mask": [0, 1, 0]}, "a«b»c"),
    ],
)
def test_shapes_need_no_configuration(bench, row, expected):
    assert bench.read(bench.write("rows.jsonl", [row])) == [expected]


def test_a_field_may_change_type_between_rows(bench):
    rows = [{"question": "Hi", "answer": answer} for answer in ("x", 7, 2.5, True, PARTS)]
    assert bench.read(bench.write("rows.jsonl", rows)) == [exchange("Hi", a) for a in ("x", "7", "2.5", "true", "Hi")]


@pytest.mark.parametrize(
    ("inform", "row", "expected"),
    [
        (
            {"format_fields": {"Q": "question", "A": "answer"}},
            {"q": "Hi", "A": "Yo", "prompt": "no"},
            exchange("Hi", "Yo"),
        ),
        ({"format_fields": {"prompt": "q", "completion": "a"}}, {"q": "Hi", "a": "Yo"}, exchange("Hi", "Yo")),
        ({"content_field": "body"}, {"body": "Once", "question": "q", "answer": "a"}, plain("Once")),
        (
            {"content_field": "chosen"},
            {"prompt": "Hi", "chosen": chat("Hi", "Yo"), "messages": []},
            exchange("Hi", "Yo"),
        ),
        ({"content_field": "chosen"}, {"prompt": "Hi", "chosen": "Yo", "rejected": "No"}, exchange("Hi", "Yo")),
    ],
)
def test_columns_can_be_named(bench, inform, row, expected):
    assert bench.read([row], inform=inform) == [expected]


def test_a_model_with_no_template_reads_exchanges_as_plain_text(bench):
    write_tokenizer(bench.model, chat_template=None, single="<|bos|> $A")
    rows = [{"prompt": "1+1=", "completion": "2"}, {"question": "Q", "answer": "A"}, {"text": "T"}]
    assert bench.read(rows) == ["<|bos|>1+1=«2<|im_end|>»", "<|bos|>Q\n«A<|im_end|>»", "<|bos|>«T<|im_end|>»"]
    with pytest.raises(ValueError, match=r"row 1: .* has no chat template; set model\.chat_template"):
        bench.read([{"messages": chat("Hi", "Yo")}])


@pytest.mark.parametrize("arguments", [{"x": 1}, '{"x":1}'])
def test_tool_calls_in_either_spelling(bench, arguments):
    write_tokenizer(bench.model, chat_template=TOOL_TEMPLATE)
    call = {"name": "f", "arguments": arguments}
    openai = {
        "tools": [{"type": "function", "function": {"name": "f"}}],
        "messages": [
            {"role": "user", "content": "Go", "tool_calls": None},
            {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": call}]},
            {"role": "tool", "content": "5"},
            {"role": "assistant", "content": "Five"},
        ],
    }
    turns = ("human", "Go"), ("function_call", json.dumps(call)), ("observation", "5"), ("gpt", "Five")
    expected = (
        'tools [{"type": "function", "function": {"name": "f"}}]\n'
        + exchange("Go", 'f{"x": 1}')
        + turn("tool", "5")
        + reply("Five")
    )
    assert bench.read([openai, {"tools": '[{"name": "f"}]', "conversations": share_gpt(*turns)}]) == [expected] * 2


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"foo": 1, "Bar": 2}, "columns 'foo', 'bar'.*messages.*ShareGPT.*Alpaca.*format_fields"),
        ({"question": "Hi", "answer": None}, "'answer' is empty"),
        ({"question": "Hi", "answer": {"a": 1}}, "'answer' must be text"),
        ({"question": "Hi", "answer": ["Paris", "paris"]}, "not a list of 2 values"),
        ({"role": "user", "content": "Hi"}, "the row is one message"),
        ({"messages": "[{'role': open('x')}]"}, "'messages' must be a list"),
        ({"messages": "hello"}, "'messages' must be a list"),
        ({"messages": []}, "'messages' is empty"),
        ({"messages": [{"role": "narrator", "content": "x"}]}, "role 'narrator' is unknown"),
        ({"messages": [{"speaker": "user"}]}, "needs role and content"),
        ({"messages": chat("Hi", None)}, "'content' is missing"),
        ({"messages": chat([{"type": "image"}], "Yo")}, "holds an image"),
        ({"text": "\ud83d"}, "surrogate"),
        ({"input_ids": [1, 260]}, "id 260 is outside"),
        ({"input_ids": [1, 2.5]}, "list of integers"),
        ({"input_ids": [1, 2], "labels": [2, -100]}, "unshifted"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "1 values"),
        ([1, 2], "must be an object"),
    ],
)
def test_a_broken_row_is_named_or_skipped(bench, row, cause):
    path = bench.write("rows.jsonl", [{"text": "ok"}, row])
    with pytest.raises(ValueError, match=f"rows.jsonl, line 2: .*{cause}"):
        bench.prepare(path)
    summary = bench.prepare(path, mixture={"skip_broken_rows": True}).summary()
    assert "2 rows: 1 kept, 0 truncated, 0 dropped, 1 skipped" in summary
    assert "rows.jsonl, line 2" in summary


def test_a_tokenizer_that_is_not_the_model_s(bench):
    with pytest.raises(ValueError, match="gives the id 259, but the model's vocab_size is 200"):
        bench.prepare([{"text": "a"}], hf_config={"vocab_size": 200})


def test_no_row_crashes_a_kind(bench):
    """Whatever the columns hold, a row is kept, dropped, or skipped as broken."""
    write_tokenizer(bench.model, chat_template=TOOL_TEMPLATE)
    rng = random.Random(0)
    atoms = [None, "", "a", "[", "[]", "1", 0, 1.5, True, [], {}, [1, 2], [None], chat("a", "b"), chat("a"), PARTS]
    keys = ["role", "content", "from", "value", "tool_calls", "function", "name", "arguments", "type", "text"]
    groups = [
        ("messages", "tools", "system", "label"),
        ("prompt", "completion", "history", "label"),
        ("instruction", "input", "output"),
        ("prompt", "chosen", "rejected"),
        ("input_ids", "labels", "text"),
    ]

    def value(depth=0):
        if depth == 3 or rng.random() < 0.5:
            return rng.choice(atoms)
        item = {"role": rng.choice(["user", "assistant", "tool"])} | {k: value(depth + 1) for k in rng.sample(keys, 3)}
        return rng.choice([item, [item], [*chat("a"), item], [item, *chat("a", "b")]])

    rows = [{name: value() for name in rng.choice(groups) if rng.random() < 0.8} | {"id": 1} for _ in range(1500)]
    for kind in ("tokens", "pairs", "unpaired", "prompts", "seq2seq"):
        assert "1500 rows" in bench.prepare(rows, kind, mixture={"skip_broken_rows": True}).summary()
    # Labels of every sort don't show what is to be learnt, so the config must say.
    options = {"mixture": {"skip_broken_rows": True}, "hf_config": {"problem_type": "single_label_classification"}}
    assert "1500 rows" in bench.prepare(rows, "labelled", **options).summary()


def test_a_template_s_syntax_error_is_not_blamed_on_a_row(bench):
    with pytest.raises(ValueError, match=r"^model\.chat_template: .*syntax error"):
        bench.prepare([{"messages": chat("a", "b")}], model={"chat_template": "{{ oops"})
