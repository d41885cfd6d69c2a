# ruff: noqa: RUF001
"""Replies are model-written, after each family's chat template."""

import json
import random
import re
import sys
from itertools import pairwise

import pytest

from easydel.inference.parsers import Content, Reasoning, ReplyFormat, ToolCall, reply_format
from easydel.infra.base_module.text import Tokenizer
from tests.trainers.data.tokenizers import write_tokenizer

PROPERTIES = {
    "city": {"type": "string"},
    "days": {"type": "integer"},
    "exact": {"type": "boolean"},
    "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "zone": {"$ref": "#/$defs/Zone"},
    "loop": {"$ref": "#/properties/loop"},
    "hours": {"type": ["array", "string"]},
}
SCHEMA = {"type": "object", "properties": PROPERTIES, "$defs": {"Zone": {"enum": ["1", "2"]}}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "now"}},
]
BEGIN, SEP, END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
QWEN = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
SPECIAL = ["<|pad|>", "<|pad|>2"]
FORMATS = {
    "hermes": ReplyFormat("", QWEN, SPECIAL),
    "qwen_xml": ReplyFormat("<tool_call>\n<function=", QWEN, SPECIAL),
    "llama3": ReplyFormat("", [], [*SPECIAL, "<|python_tag|>", "<|eom_id|>"]),
    "mistral": ReplyFormat("", [], [*SPECIAL, "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"]),
    "deepseek": ReplyFormat("", [BEGIN, SEP, END, "<think>", "</think>"], SPECIAL),
    "harmony": ReplyFormat("", [], [*SPECIAL, "<|channel|>", "<|message|>"]),
}
OSLO, NOW = ("weather", {"city": "Oslo"}), ("now", {})
ARGS, CALL = '{"city": "Oslo"}', '{"name": "weather", "arguments": {"city": "Oslo"}}'
ANALYSIS, NEXT = "<|channel|>analysis<|message|>Hm.", "<|end|><|start|>assistant"
# The format and the reply; then its reasoning, content and calls.
REPLIES = [
    ("hermes", " a < b, [c] <tool é \n", "", " a < b, [c] <tool é \n", []),
    ("hermes", "<think>\nHm.\n\nSo.\n</think>\n\nYes.\n", "Hm.\n\nSo.", "Yes.\n", []),
    ("hermes", "<think>\n\n</think>\n\nUse <think> or </think>.", "", "Use <think> or </think>.", []),
    ("hermes", f"<think>Try <tool_call>{CALL}</tool_call>", f"Try <tool_call>{CALL}</tool_call>", "", []),
    ("hermes", f'On it.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>{{"name": "now"}}', "", "On it.", [OSLO, NOW]),
    ("hermes", f"A<tool_call>{CALL}</tool_call> B", "", "A B", [OSLO]),
    ("hermes", f'<tool_call>{{"name": "weather", "arguments": {json.dumps(ARGS)}}}</tool_call>', "", "", [OSLO]),
    (
        "hermes",
        '<tool_call>{"name": "now", "arguments": {"a": "\\"</tool_call>\n\\\\"}}</tool_call>',
        *("", "", [("now", {"a": '"</tool_call>\n\\'})]),
    ),
    ("hermes", f"<tool_call>oops</tool_call><tool_call>{CALL}</tool_call>", "", "<tool_call>oops</tool_call>", [OSLO]),
    ("hermes", "<think>a<|pad|>2b</think>c<|pad|>d<|pad", "ab", "cd<|pad", []),
    (
        "qwen_xml",
        '<tool_call>\n<function=weather>\n<parameter=city>\n 5" </tool_call>\n\n</parameter>\n</function>\n</tool_call>'
        "\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
        *("", "", [("weather", {"city": ' 5" </tool_call>\n'}), NOW]),
    ),
    ("llama3", ' {"name": "weather", "parameters": {"city": "Oslo"}}', "", "", [OSLO]),
    ("llama3", f'<|python_tag|>{CALL}; {{"type": "function", "name": "now"}}<|eom_id|>', "", "", [OSLO, NOW]),
    ("llama3", ' {"name": "Ada", "age": 36}', "", ' {"name": "Ada", "age": 36}', []),
    ("llama3", f"Write {CALL}", "", f"Write {CALL}", []),
    ("llama3", "<|python_tag|>print(1)", "", "print(1)", []),
    ("mistral", f'[TOOL_CALLS] [{CALL}, {{"name": "now", "arguments": {{}}}}]\n\nDone.', "", "Done.", [OSLO, NOW]),
    (
        "mistral",
        f"[THINK]Hm.[/THINK]So[TOOL_CALLS]weather[ARGS]{ARGS}[TOOL_CALLS]now[ARGS]{{}}",
        "Hm.",
        "So",
        [OSLO, NOW],
    ),
    ("mistral", f"[TOOL_CALLS]weather[CALL_ID]a1B2c3D4e[ARGS]{ARGS}", "", "", [OSLO]),
    ("mistral", '[TOOL_CALLS]weather[ARGS]{"city": "Os', "", 'weather{"city": "Os', []),
    (
        "deepseek",
        f"So<｜tool▁calls▁begin｜>{BEGIN}function{SEP}weather\n```json\n{ARGS}\n```{END}\n"
        f"{BEGIN}function{SEP}now\n```json\n{{}}\n```{END}<｜tool▁calls▁end｜>",
        *("", "So", [OSLO, NOW]),
    ),
    ("deepseek", f"<｜tool▁calls▁begin｜>{BEGIN}weather{SEP}{ARGS}{END}<｜tool▁calls▁end｜>", "", "", [OSLO]),
    ("deepseek", f"{BEGIN}weather{SEP}{{oops}}{END}", "", "weather{oops}", []),
    ("harmony", f"{ANALYSIS}{NEXT}{ANALYSIS}{NEXT}<|channel|>final<|message|>Yes.", "Hm.\n\nHm.", "Yes.", []),
    (
        "harmony",
        f"{ANALYSIS}{NEXT}<|channel|>commentary<|message|>On it.{NEXT}"
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGS}",
        *("Hm.", "On it.", [OSLO]),
    ),
    ("harmony", f" to=functions.weather<|channel|>commentary json<|message|>{ARGS}<|call|>", "", "", [OSLO]),
    ("harmony", '<|channel|>commentary to=functions.now<|message|>{"a', "", 'functions.now {"a', []),
    ("harmony", f"{ANALYSIS}{NEXT}<|channel|>commentary to=functions.now", "Hm.", "to=functions.now", []),
    ("harmony", f"{ANALYSIS}{NEXT}<|channel|>final", "Hm.", "", []),
    ("harmony", ARGS, "", ARGS, []),
]


def pieces_of(form, chunks, prompt="", tools=TOOLS):
    parser = form.parser(prompt, tools)
    return [piece for chunk in chunks for piece in parser.feed(chunk)] + parser.finish()


def parse(name, *chunks, **options):
    pieces = pieces_of(FORMATS[name], chunks, **options)
    reasoning, content = ("".join(p.text for p in pieces if isinstance(p, kind)) for kind in (Reasoning, Content))
    return reasoning, content, [(p.name, json.loads(p.arguments)) for p in pieces if isinstance(p, ToolCall)]


@pytest.mark.parametrize(("name", "reply", "reasoning", "content", "calls"), REPLIES)
def test_replies_whole_and_by_character(name, reply, reasoning, content, calls):
    assert parse(name, reply) == parse(name, *reply) == (reasoning, content, calls)
    assert parse(name, reply, tools=None)[2] == []


@pytest.mark.parametrize("name", FORMATS)
def test_any_cuts_of_any_splice_of_replies_give_one_result(name):
    rng, replies, called = random.Random(0), [reply for own, reply, *_ in REPLIES if own == name], 0
    for _ in range(300):
        chosen = rng.choices([*replies, "<|pad|>", " \n"], k=rng.randint(1, 3))
        text = "".join(r if rng.random() < 0.5 else r[rng.randrange(len(r)) :][: rng.randrange(60)] for r in chosen)
        cuts = sorted(rng.choices(range(len(text) + 1), k=rng.randrange(30)))
        options = {"prompt": rng.choice(["", "", "<think>\n"]), "tools": rng.choice([TOOLS, TOOLS, None])}
        whole = parse(name, text, **options)
        assert parse(name, *(text[a:b] for a, b in pairwise([0, *cuts, len(text)])), **options) == whole, text
        assert not re.search(r"<\|(pad|channel|message|python_tag)\|>|\[ARGS]|" + SEP, whole[0] + whole[1]), text
        called += bool(whole[2])
    assert called > 20


def test_words_and_calls_come_as_soon_as_they_are_certain():
    parser = FORMATS["hermes"].parser("", TOOLS)
    assert parser.feed("<think>Hm") == [Reasoning("Hm")]
    assert parser.feed("</think>a <") == [Content("a")]
    assert parser.feed("b") == [Content(" <b")]
    assert parser.feed(f"<tool_call>{CALL}") == []
    assert [call.arguments for call in parser.feed("</tool_call>")] == [ARGS]
    assert parser.finish() == []


@pytest.mark.parametrize(
    ("prompt", "reply", "expected"),
    [
        ("assistant\n<think>\n", "Hm.\n</think>\n\nYes.", ("Hm.", "Yes.", [])),
        ("assistant\n<think>\n", "<think>\nHm.</think>Yes.", ("Hm.", "Yes.", [])),
        ("assistant\n<think>\n\n</think>\n\n", "Yes.", ("", "Yes.", [])),
        ("user\nWhat is <think>?\nassistant\n", "A tag.", ("", "A tag.", [])),
    ],
)
def test_the_prompt_may_open_the_reasoning(prompt, reply, expected):
    assert parse("hermes", reply, prompt=prompt) == expected


@pytest.mark.parametrize(
    "body",
    [
        "",
        "[]",
        "[1]",
        CALL + "}",
        '{"name": "unknown", "arguments": {}}',
        '{"name": ["now"]}',
        '{"name": "now", "arguments": [1]}',
        '{"name": "now", "argument": {"a": 1}}',
        *(f'{{"name": "now", "arguments": {{"a": {value}}}}}' for value in ("NaN", "1e999", '"\\ud800"', "9" * 5000)),
        *(f'{{"name": "now", "arguments": {{"a": {"[" * n}{"]" * n}}}}}' for n in (100, 20_000)),
        "<function=now>a</function>",
        "<function=now>\n<parameter=a>\n1\n</function>",
        "<function=now>\n<parameter=a>\n1\n<parameter=b>\n2\n</parameter>\n</function>",
    ],
    ids=lambda body: body[:50],
)
@pytest.mark.parametrize("name", ["hermes", "qwen_xml"])
def test_a_malformed_call_is_content(name, body):
    reply = f"So\n<tool_call>\n{body}\n</tool_call>\n"
    assert parse(name, reply) == ("", reply, [])


def test_a_call_that_is_cut_off_or_has_no_tools_is_content():
    reply = f"<tool_call>\n{CALL}\n</tool_call>"
    assert parse("hermes", reply, tools=[]) == ("", reply, [])
    for end in range(reply.index("}}") + 2):
        assert parse("hermes", reply[:end]) == ("", reply[:end], [])


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("city", "7", "7"),
        ("city", "null", "null"),
        ("city", '"a"', '"a"'),
        ("city", "", ""),
        ("days", "7", 7),
        ("days", "seven", "seven"),
        ("exact", "True", True),
        ("exact", "false", False),
        ("note", "None", None),
        ("note", "7", "7"),
        ("zone", "1", "1"),
        ("loop", "1", 1),
        ("hours", "[1, 2]", [1, 2]),
        ("other", '{"a": 1.5, "b": "None\'s"}', {"a": 1.5, "b": "None's"}),
        ("other", repr(value := {"a": [None, "True", '"a" b\'s\n\\']}), value),
    ],
)
def test_xml_values_take_the_type_of_their_schema(key, text, value):
    reply = f"<tool_call>\n<function=weather>\n<parameter={key}>\n{text}\n</parameter>\n</function>\n</tool_call>"
    assert [call.arguments for call in pieces_of(FORMATS["qwen_xml"], [reply])] == [json.dumps({key: value})]


def test_ids_differ_and_mistral_takes_its_own_back():
    ids = {call.id for call in pieces_of(FORMATS["mistral"], ["[TOOL_CALLS]now[ARGS]{}"] * 50)}
    assert len(ids) == 50
    assert all(re.fullmatch("[A-Za-z0-9]{9}", one) for one in ids)


@pytest.mark.parametrize(
    ("start", "unit"), [("", " "), ("", "<tool"), ('<tool_call>{"', "</tool_call>"), ("", QWEN[0])]
)
def test_work_is_linear_in_the_length(start, unit):
    """Work is counted as the calls made, and the characters of the texts that they are given."""

    def work(repeats):
        total = 0

        def count(frame, event, _):
            nonlocal total
            names = frame.f_code.co_varnames[: frame.f_code.co_argcount] if event == "call" else ()
            total += 1 + sum(len(value) for value in map(frame.f_locals.get, names) if isinstance(value, str))

        sys.setprofile(count)
        try:
            pieces_of(FORMATS["hermes"], [start, *[unit] * repeats])
        finally:
            sys.setprofile(None)
        return total

    assert work(800) < 4.1 * work(200)


@pytest.mark.parametrize(
    ("template", "tokens", "name", "special_tokens"),
    [
        ("{{ 1 }}", [], "plain", False),
        (None, [], "plain", False),
        ("{{ '</think>' }}", [], "plain", True),
        ("{{ 1 }}", ["[TOOL_CALLS]"], "mistral", True),
        (f"{{{{ '{BEGIN}' }}}}", QWEN, "deepseek", True),  # as R1's distillations into Qwen
        ("{{ '<tool_call>' }}", ["<|python_tag|>"], "hermes", True),
        ([{"name": "default", "template": "a"}, {"name": "tool_use", "template": "<tool_call>"}], [], "hermes", True),
    ],
)
def test_the_template_tells_the_format_and_then_the_tokens(tmp_path, template, tokens, name, special_tokens):
    folder = write_tokenizer(tmp_path / "gpt-oss", chat_template=template, extra_tokens=tokens)
    form = reply_format(Tokenizer.from_pretrained(folder))
    assert (form.name, form.special_tokens) == (name, special_tokens)
    text = "a<|im_start|>" if special_tokens else "a"
    assert pieces_of(form, [text]) == [Content("a")]
