"""Whatever a message holds is trained on, named in a warning, or breaks its row.

Each `released` value is what the first release gave for that row, which edition 1 of the rules must still give.
"""

import datetime
import json
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from easydel.infra.etils.notices import warn_once
from easydel.trainers.data import load_tokenizer, prepare_data
from tests.trainers.data.bench import chat, exchange, reply, spell, turn
from tests.trainers.data.tokenizers import CHATML, write_tokenizer

# Like DeepSeek-R1: every reply loses its reasoning, and a call is written only if its content is null.
R1 = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ m.content }}"
    "{% elif m.role != 'assistant' %}<U>{{ m.content }}"
    "{% elif m.content is none %}<A>{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}{% endfor %}"
    "{% else %}<A>{{ m.content.split('</think>')[-1] }}<|im_end|>{% endif %}{% endfor %}"
    "{{ '<A><think>\n' if add_generation_prompt }}"
)
# Like GLM: the next speaker's token ends a reply, and null content is printed.
GLM = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt }}"
)
EFFORT = "{{ effort | default('medium') }},{{ tone | default('dry') }}\n" + CHATML
TOKENS = ["<U>", "<A>", "<|user|>", "<|assistant|>", "<|tool|>"]
CALL = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Oban"}}}
CALLING = {"role": "assistant", "content": None, "tool_calls": [CALL]}
RESULT = {"role": "tool", "content": "14:05"}


@pytest.fixture
def read(bench):
    """The documents of some rows, with «» around their targets."""

    def read(template, *rows, kind="tokens", rules=2, mixture=(), **settings):
        warn_once.cache_clear()
        write_tokenizer(bench.model, chat_template=template, extra_tokens=TOKENS)
        rows = [row if isinstance(row, dict | str) else {"messages": row} for row in rows]
        data = rows[0] if isinstance(rows[0], str) else rows
        cfg = bench.config(data, kind, mixture={"rules": rules, **dict(mixture)}, **settings)
        tokenizer, found = load_tokenizer(cfg.model, cfg.loader, rules), []
        batch = prepare_data(cfg, tokenizer, kind, {}).train.batches(0, 4)[0]
        arrays = (batch[name].reshape(-1, batch[name].shape[-1]) for name in ("input_ids", "segment_ids", "targets"))
        for ids, segments, targets in zip(*arrays, strict=True):
            text = ""
            marked = zip(ids[segments > 0], np.roll(targets[segments > 0] != -100, 1), strict=True)
            for is_target, run in groupby(marked, key=lambda pair: pair[1]):
                words = tokenizer.decode((token for token, _ in run), skip_special_tokens=False)
                text += f"«{words}»" if is_target else words
            found += [text] if text else []
        return found[0] if len(found) == 1 else found

    return read


def replying(**keys):
    return [*chat("a"), {"role": "assistant", "content": "5", **keys}]


@pytest.mark.parametrize(
    ("messages", "released"),
    [
        (replying(content="<think>\nwhy\n</think>\n\n5"), "<U>a<A>«\n\n5<|im_end|>»"),
        *[(replying(**{key: "why"}), "<U>a<A>«5<|im_end|>»") for key in ("reasoning_content", "thinking", "reasoning")],
    ],
)
def test_the_last_reply_keeps_its_reasoning(read, messages, released):
    assert read(R1, messages) == "<U>a<A><think>\n«why\n</think>\n\n5<|im_end|>»"
    assert read(R1, messages, rules=1) == released


def test_reasoning_is_kept_in_pairs_and_with_loss_on_everything(read):
    pair = {"prompt": "a", "chosen": "<think>\nso</think>5", "rejected": "no</think>6"}
    assert read(R1, pair, kind="pairs") == ["<U>a<A><think>\n«so</think>5<|im_end|>»", "<U>a<A>«no</think>6<|im_end|>»"]
    assert read(R1, chat("a", "so</think>5"), assistant_only_loss=False) == "<U>«a<A>so</think>5<|im_end|>»"


def test_reasoning_takes_the_place_of_an_empty_block(read):
    template = R1.replace("<A>{{ m.content", "<A><think></think>{{ m.content")
    assert read(template, chat("a", "<think>\nso</think>5")) == "<U>a<A><think>\n«so</think>5<|im_end|>»"


def test_earlier_replies_lose_their_reasoning_with_a_warning(read, caplog):
    text = read(R1, chat("a", "x</think>b", "c", "y</think>d"))
    assert text == "<U>a<A>«b<|im_end|>»<U>c<A>«y</think>d<|im_end|>»"
    assert "reasoning of earlier replies" in caplog.text


def test_reasoning_reaches_a_template_under_the_name_that_it_reads(read):
    template = CHATML.replace("message['content']", "message.get('thinking', '') + message['content']")
    assert read(template, replying(reasoning_content="why ")) == exchange("a", "why 5")


def test_a_row_s_template_variables_win_over_the_model_s(read, bench):
    model = {"chat_template_kwargs": {"effort": "low", "tone": "warm"}}
    rows = [{"messages": chat("a", "b"), "chat_template_kwargs": one} for one in ({"effort": "high"}, {"tone": "icy"})]
    expected = [start + exchange("a", "b") for start in ("high,warm\n", "low,icy\n")]
    assert read(EFFORT, *rows, model=model) == expected
    pq.write_table(pa.Table.from_pylist(rows), bench.folder / "rows.parquet")  # Arrow fills the gaps with nulls.
    assert read(EFFORT, "rows.parquet", model=model) == expected
    assert read(EFFORT, rows[0], rules=1) == "medium,dry\n" + exchange("a", "b")


def test_template_variables_of_pairs_and_prompts(read, bench):
    row = {"prompt": "a", "chosen": "b", "rejected": "c", "chat_template_kwargs": json.dumps({"effort": "high"})}
    assert read(EFFORT, row, kind="pairs") == ["high,dry\n" + exchange("a", side) for side in "bc"]
    batch = bench.batch([row], "prompts", 1)
    assert (
        spell(batch["input_ids"][batch["attention_mask"] != 0])
        == "high,dry\n" + turn("user", "a") + "<|im_start|>assistant\n"
    )


def test_variables_that_change_the_prompt_change_the_targets(read):
    template = R1.replace("<A>{{ m.content", "<A></think>{{ m.content").replace("'<A><think>\n'", "'<A>' ~ off")
    rows = [{"messages": chat("a", "b"), "chat_template_kwargs": one} for one in ({"off": "</think>"}, None)]
    assert read(template, *rows) == ["<U>a<A></think>«b<|im_end|>»", "<U>a<A>«</think>b<|im_end|>»"]


@pytest.mark.parametrize(("kwargs", "cause"), [([1], "must be an object"), ({"messages": []}, "may not set")])
def test_faulty_template_variables(read, kwargs, cause):
    with pytest.raises(ValueError, match=f"row 1: .*{cause}"):
        read(EFFORT, {"messages": chat("a", "b"), "chat_template_kwargs": kwargs})


@pytest.mark.parametrize(
    ("template", "released"),
    [
        (R1, "<U>a<A>«<|im_end|>»<U>14:05<A>«The tide.<|im_end|>»"),
        (CHATML, exchange("a", "") + turn("tool", "14:05") + reply("The tide.")),
    ],
)
def test_a_call_that_the_template_leaves_out_breaks_the_row(read, template, released):
    said = {"human": "a", "function_call": json.dumps(CALL["function"]), "observation": "14:05", "gpt": "The tide."}
    row = {"conversations": [{"from": speaker, "value": value} for speaker, value in said.items()]}
    with pytest.raises(ValueError, match=r"row 1: the chat template leaves out a tool call \('tide'\)"):
        read(template, row)
    assert read(template, row, rules=1) == released


def test_a_second_call_that_the_template_leaves_out_breaks_the_row(read):
    with pytest.raises(ValueError, match="leaves out a tool call"):
        read(GLM.replace("in m.tool_calls", "in m.get('tool_calls', [])[:1]"), replying(tool_calls=[CALL, CALL]))


def test_calls_are_spelt_as_the_template_needs_them(read):
    ending = R1.replace("{% endfor %}{% else %}", "{% endfor %}<|im_end|>{% else %}")
    assert read(ending, replying(content="", tool_calls=[CALL])) == '<U>a<A>«tide{"port": "Oban"}<|im_end|>»'
    choosy = GLM.replace("arguments | tojson", "arguments | tojson if c.function.arguments is mapping")
    messages = replying(tool_calls=[{"name": "f", "arguments": '{"x":1}'}])
    assert read(choosy, messages) == '<|user|>a<|assistant|>«5f{"x": 1}<|tool|>»'


def test_what_follows_a_result_is_no_target_whatever_its_id(read):
    template = CHATML.replace(
        "message['content']", "message.content ~ message.tool_call_id ~ (message.tool_calls or [''])[0].function"
    )
    calls = [[CALLING | {"content": ""}, RESULT | {"tool_call_id": f" id {n}"}] for n in (1, 2)]
    text = read(template, [*chat("a"), *calls[0], *calls[1], {"role": "assistant", "content": "b"}])
    assert text.endswith(turn("tool", "14:05 id 2") + reply("b"))


def test_null_content_is_no_word_and_an_open_reply_is_ended(read):
    messages = [*chat("a"), CALLING, RESULT, {"role": "assistant", "content": "b"}]
    call = '<|user|>a<|assistant|>«tide{"port": "Oban"}<|tool|>»'
    assert read(GLM, messages) == call + "14:05<|assistant|>«b<|user|>»"
    assert read(GLM, messages[:2]) == call
    released = '<|user|>a<|assistant|>«Nonetide{"port": "Oban"}»<|tool|>14:05<|assistant|>«b»'
    assert read(GLM, messages, rules=1) == released


def test_generation_stops_where_the_next_speaker_starts(read, bench):
    assert read(GLM, chat("a", "b", "c", "d")) == "<|user|>a<|assistant|>«b<|user|>»c<|assistant|>«d<|user|>»"
    assert read(GLM, chat("a", "b"), assistant_only_loss=False) == "<|user|>«a<|assistant|>b<|user|>»"
    tokenizer = load_tokenizer({"name_or_path": bench.model})
    assert tokenizer.backend.token_to_id("<|user|>") in tokenizer.stop_ids


def test_a_chat_that_the_assistant_opens(read):
    messages = [{"role": "system", "content": "S"}, {"role": "assistant", "content": "hi"}, *chat("a", "b")]
    assert read(R1, messages) == "S<A>«hi<|im_end|>»<U>a<A>«b<|im_end|>»"
    headless = "{{ bos_token }}" + R1.replace("<A>{{ m.content", "{{ '<A>' if not loop.first }}{{ m.content")
    assert read(headless, messages[1:]) == "<|bos|>«hi<|im_end|>»<U>a<A>«b<|im_end|>»"
    with pytest.raises(ValueError, match="replies can't be found"):
        read(R1, messages, rules=1)


def test_every_way_to_mark_a_reply_as_untrained(read, caplog):
    def marked(**keys):
        return [*replying(**keys), *chat("c", "d")]

    marks = [{key: False} for key in ("train", "training", "trainable", "learn", "loss")]
    marks += [{key: 0} for key in ("weight", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask")]
    marks += [{"masked": True}, {"mask": 1}, {"weight": "0"}, {"weight": 0.0}, {"train": "False"}]
    for some in (marks[start : start + 4] for start in range(0, len(marks), 4)):
        texts = read(CHATML, *(marked(**mark) for mark in some))
        assert texts == [turn("user", "a") + turn("assistant", "5") + exchange("c", "d")] * len(some)
    trained = exchange("a", "5") + exchange("c", "d")
    assert read(CHATML, marked(train=True), marked(weight=1), marked(masked=False)) == [trained] * 3
    assert not caplog.text
    assert read(CHATML, marked(train=False), rules=1) == trained


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"content": [{"type": "video", "video": "kettle.mp4", "text": "5"}]}, "holds 'video', which is media"),
        ({"content": [{"type": "text", "text": "5", "audio_url": "a.wav"}]}, "holds 'audio_url', which is media"),
        ({"images": ["a.png"]}, "holds 'images', which is media"),
        ({"content": [{"type": "text", "text": "5", "train": False}]}, "whole or not at all"),
        ({"train_detail": [{"begin_offset": 0, "end_offset": 1, "train": False}]}, "whole or not at all"),
    ],
)
def test_what_no_template_can_honour_breaks_the_row(read, keys, cause):
    with pytest.raises(ValueError, match=f"row 1: .*{cause}"):
        read(CHATML, replying(**keys))
    assert read(CHATML, replying(**keys), rules=1) == exchange("a", "5")


@pytest.mark.parametrize("kind", ["video", "video_url", "input_audio", "file"])
def test_media_parts_are_refused(read, kind):
    with pytest.raises(ValueError, match=f"row 1: a message holds '{kind}', which is media"):
        read(CHATML, chat([{"type": kind, kind: "kettle"}, {"type": "text", "text": "What?"}], "A kettle."))


def test_a_column_of_videos_is_refused(read):
    with pytest.raises(ValueError, match=r"row 1: 'videos' holds media"):
        read(CHATML, {"messages": chat("<video>What?", "A kettle."), "videos": ["kettle.mp4"]})


def test_a_reply_that_the_template_leaves_out_breaks_the_row(read):
    with pytest.raises(ValueError, match="leaves out a reply's words"):
        read(CHATML.replace("message['content']", "('' if message.name else message.content)"), replying(name="x"))


@pytest.mark.parametrize(
    ("row", "named"),
    [
        (replying(name="Ann"), "'name' of assistant messages"),
        (replying(reasoning_content="why"), "'reasoning_content', 'thinking' or 'reasoning' of a last reply"),
        (replying(weight=0.5), "'weight' is neither 0 nor 1"),
        (replying(content=""), "replies are empty"),
        (replying(content=[{"type": "text", "text": "5", "cite": "x"}]), "'cite' in a part"),
        ([{"role": "user", "content": "a", "train": True}, *replying()[1:]], "'train' of a user message"),
        ([{"role": "system", "content": "5"}, *replying()], "'content' of some system messages"),
        ([*chat("a"), CALLING | {"weight": 0}, *replying()], "leaves tool calls out"),
        ({"messages": replying(), "tools": [CALL]}, "list of 'tools'"),
        ({"messages": replying(), "chat_template_kwargs": {"efort": 1}}, "'efort', which the chat template doesn't"),
    ],
)
def test_what_is_left_out_is_named(read, caplog, row, named):
    read(CHATML.replace("in messages", "in messages if message.role != 'system'"), row)
    assert named in caplog.text


def test_what_is_used_is_not_warned_of(read, caplog):
    template = "{{ tools }}" + GLM.replace("{{ m.content }}", "{{ m.name }}{{ m.reasoning_content }}{{ m.content }}")
    messages = [*chat("a"), CALLING, RESULT | {"tool_call_id": "1"}, replying(name="Ann", reasoning_content="why")[1]]
    read(template, {"messages": messages, "tools": [CALL]})
    assert not caplog.text


def test_the_date_is_the_run_s(read, bench):
    template, today = "{{ strftime_now('%d %b %Y %H:%M') }}" + CHATML, datetime.date.today()
    text = read(template, chat("a", "b"), model={"chat_template_date": "2024-02-29"})
    assert text == "29 Feb 2024 00:00" + exchange("a", "b")
    assert read(template, chat("a", "b"))[:11] in {f"{day:%d %b %Y}" for day in (today, datetime.date.today())}
    assert load_tokenizer({"name_or_path": bench.model}).template().uses_date


def test_a_template_past_a_limit_is_not_skipped_row_after_row(read):
    with pytest.raises(OSError, match="past the limit of 100,000 numbers"):
        read("{{ range(10**6) }}" + CHATML, chat("a", "b"), mixture={"skip_broken_rows": True})
