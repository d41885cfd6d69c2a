"""Whatever a row holds is used, or named in a warning, or the row is broken."""

import pytest
import tokenizers

from easydel.infra.etils.notices import warn_once
from tests.trainers.data.bench import chat, documents, exchange, plain

PAIR = {"prompt": "a", "chosen": "b", "rejected": "c"}
SYSTEM = [{"role": "system", "content": "S"}]


@pytest.mark.parametrize(
    ("kind", "row", "named"),
    [
        ("tokens", {"Question": "Hi", "text": "Once"}, "column 'Question'"),
        ("tokens", {"question": "Hi", "answer": "Yo", "text": "Once", "id": 7}, "columns 'text', 'id'"),
        ("tokens", {"question": "Hi", "solution": "Since", "answer": "Yo"}, "column 'solution'"),
        ("tokens", {"prompt": "Hi", "context": "c", "completion": "Yo"}, "column 'context'"),
        ("tokens", {"question": "Hi", "Answer": "Yo", "answer": "No"}, "column 'Answer'"),
        ("tokens", {"messages": chat("Hi", "Yo"), "response": "No"}, "column 'response'"),
        ("tokens", {"messages": SYSTEM + chat("Hi", "Yo"), "system": "Other"}, "column 'system'"),
        ("tokens", {"input_ids": [1, 2], "labels": [1, 2], "text": "Once"}, "column 'text'"),
        ("pairs", PAIR | {"margin": 0.5}, "column 'margin'"),
        ("pairs", {"prompt": "x", "chosen": chat("a", "b"), "rejected": chat("a", "c")}, "column 'prompt'"),
        ("unpaired", PAIR | {"label": False}, "column 'label'"),
        ("labelled", {"text": "a", "question": "b", "label": 1}, "column 'question'"),
        ("seq2seq", {"text": "a", "summary": "b", "title": "c"}, "column 'title'"),
    ],
)
def test_an_unused_column_is_named(bench, caplog, kind, row, named):
    bench.prepare(bench.write("a.jsonl", [row]), kind)
    (warning,) = bench.warnings(caplog)
    assert f"doesn't use the {named} (first in a.jsonl, line 1)" in warning


@pytest.mark.parametrize(
    ("kind", "row", "inform"),
    [
        ("tokens", {"system": "S", "instruction": "a", "input": "b", "history": [["c", "d"]], "output": "e"}, {}),
        ("tokens", {"messages": chat("Hi"), "response": "Yo", "text": None, "images": [], "tools": []}, {}),
        ("tokens", {"Frage": "Hi", "antwort": "Yo"}, {"format_fields": {"frage": "question", "antwort": "answer"}}),
        ("tokens", {"text": "a", "id": 1, "url": "b"}, {"format_fields": {"id": "unused", "url": "unused"}}),
        ("tokens", {"body": "a", "image": "b.png"}, {"content_field": "body"}),
        ("pairs", PAIR | {"system": "S"}, {}),
        ("unpaired", {"prompt": "a", "completion": "b", "label": True}, {}),
        ("prompts", {"prompt": "a", "level": 3}, {}),
    ],
)
def test_nothing_is_said_when_nothing_is_lost(bench, caplog, kind, row, inform):
    bench.prepare([row], kind, inform=inform)
    assert not bench.warnings(caplog)


@pytest.mark.parametrize("missing", [{"instruction": None}, {"instruction": " "}, {"question": None}])
@pytest.mark.parametrize("kind", ["tokens", "pairs", "prompts", "seq2seq"])
def test_an_input_does_not_stand_in_for_a_missing_instruction(bench, kind, missing):
    row = {"input": "be brief"} | ({"chosen": "b", "rejected": "c"} if kind == "pairs" else {"output": "Paris"})
    with pytest.raises(ValueError, match=rf"line 2: '{next(iter(missing))}' is empty.*format_fields"):
        bench.prepare(bench.write("a.jsonl", [row | {"instruction": "Name a city."}, row | missing]), kind)


def test_an_input_may_be_the_prompt(bench):
    row = {"input": "Hi", "output": "Yo"}
    assert bench.read([row, row | {"question": None, "answer": None}]) == [exchange("Hi", "Yo")] * 2
    inform = {"format_fields": {"input": "prompt"}}
    assert bench.read([row | {"instruction": None}], inform=inform) == [exchange("Hi", "Yo")]


@pytest.mark.parametrize(
    ("kind", "row", "column"),
    [
        ("tokens", {"messages": chat("<video>What is this?", "A kettle."), "videos": ["kettle.mp4"]}, "videos"),
        ("tokens", {"question": "a", "answer": "b", "Image": {"path": "a.png"}}, "image"),
        ("tokens", {"text": "a", "file_name": "a.wav"}, "file_name"),
        ("pairs", PAIR | {"images": ["a.png"]}, "images"),
        ("tokens", {"messages": chat("What?", "A kettle."), "video_paths": ["a.mp4"]}, "video_paths"),
        ("prompts", {"prompt": "a", "audios": ["a.wav"]}, "audios"),
        ("labelled", {"text": "a", "label": 1, "audio": "a.wav"}, "audio"),
    ],
)
def test_media_that_the_model_can_t_read_is_refused_with_a_way_on(bench, kind, row, column):
    with pytest.raises(ValueError, match=rf"row 1: '{column}' holds media .*format_fields: \{{{column}: unused\}}"):
        bench.prepare([row], kind)
    without = {name: value for name, value in row.items() if name.lower() != column}
    assert "2 kept" in bench.prepare([row, without], kind, inform={"format_fields": {column: "unused"}}).summary()


def test_an_over_long_pair_for_a_reward_model_is_dropped(bench, caplog):
    rows = [PAIR | {"rejected": "c" * length} for length in (10, 11)]  # of 32 and 33 tokens
    data = bench.prepare(rows, "pairs", trainer_type="reward", max_length=32)
    assert documents(data.train.batches(0, 2)) == [exchange("a", "b"), exchange("a", "c" * 10)]
    assert "1 kept, 0 truncated, 1 dropped" in data.summary()
    assert "scored at its last token" in caplog.text
    assert "2 kept, 1 truncated" in bench.prepare(rows, "pairs", max_length=32).summary()
    with pytest.raises(ValueError, match="none has both replies whole within 32 tokens"):
        bench.prepare(rows[1:], "pairs", trainer_type="reward", max_length=32)


@pytest.mark.parametrize(
    ("kind", "good", "change", "settings", "said"),
    [
        ("pairs", PAIR, "prompt", {}, "dropped, since their prompts leave no room for a reply in trainer.max_length"),
        ("pairs", PAIR, "prompt", {"max_prompt_length": 24}, "prompts don't fit in trainer.max_prompt_length, 24"),
        ("pairs", PAIR, "chosen", {"max_completion_length": 8}, "don't fit in trainer.max_completion_length, 8"),
        ("pairs", PAIR, "chosen", {}, "truncated, since they don't fit in trainer.max_length, 64"),
        ("tokens", {"prompt": "a", "completion": "b"}, "completion", {}, "truncated, since they don't fit in trainer."),
        ("tokens", {"prompt": "a", "completion": "b"}, "prompt", {}, "dropped, since they don't fit in trainer.max_"),
        ("prompts", {"prompt": "a"}, "prompt", {}, "trainer.max_length leaves their prompts 32 tokens"),
        ("seq2seq", {"source": "a", "target": "b"}, "target", {}, "their targets don't fit in trainer.max_length, 64"),
        ("labelled", {"text": "a", "label": 1}, "text", {"hf_config": {"n_positions": 9}}, "the model's 9 positions"),
    ],
)
def test_a_cut_is_a_warning_with_its_cause_and_key(bench, caplog, kind, good, change, settings, said):
    bench.prepare(bench.write("a.jsonl", [good] * 6 + [good | {change: "x" * 80}]), kind, max_length=64, **settings)
    (warning,) = bench.warnings(caplog)
    assert all(part in warning for part in ("a.jsonl: 1 of 7 rows (14.3%)", said, "a.jsonl, line 7", "--only"))


def test_a_row_with_no_reply_is_not_blamed_on_the_length(bench, caplog):
    assert bench.read([{"text": "ab"}, {"messages": chat("Hi")}]) == [plain("ab")]
    (warning,) = bench.warnings(caplog)
    assert "no text or reply" in warning
    assert "max_length" not in warning


LOSSY = [{"question": "a", "answer": answer, "id": 1} for answer in ("b", "b" * 80, "b<|im_end|>c")]


def test_warnings_come_from_the_cache_too_with_the_file_s_present_name(bench, caplog):
    table = "question,answer,id\n" + "".join("{question},{answer},{id}\n".format(**row) for row in LOSSY)
    said = []
    for name in ("first.csv", "moved.csv"):
        warn_once.cache_clear()
        caplog.clear()
        bench.prepare(bench.write(name, (table + "é,b,1\n").encode("cp1252")), max_length=64)
        said.append([warning.replace(name, "FILE") for warning in bench.warnings(caplog)])
    assert len(list((bench.folder / "cache").rglob("store.json"))) == 1
    assert said[0] == said[1]
    assert all(part in warning for part, warning in zip(("cp1252", "'id'", "control", "trunc"), said[1], strict=True))


def test_a_stream_gives_each_warning_once(bench, caplog):
    split = bench.prepare(bench.write("a.jsonl", LOSSY * 50), mixture={"streaming": True}, max_length=64).train
    assert len(list(split.batches(0, 1))) == len(list(split.batches(1, 1))) == 150
    unused, control, cut = bench.warnings(caplog)
    assert "column 'id'" in unused
    assert "21 of 64 rows just read" in control
    assert "a.jsonl, line 2" in cut


def test_a_column_that_repeats_what_is_read_is_not_named(bench, caplog):
    row = {"prompt": "a", "chosen": chat("a", "b"), "rejected": chat("a", "c"), "messages": chat("a", "b")}
    bench.prepare([row], "pairs")
    bench.prepare([row | {"messages": chat("a", "other")}], "pairs")
    (warning,) = bench.warnings(caplog)
    assert "the column 'messages' (" in warning


def test_rows_that_lack_the_instruction_of_the_others_are_counted(bench, caplog):
    row = {"input": "be brief", "output": "Paris"}
    bench.prepare([row, row])
    bench.prepare(bench.write("a.jsonl", [row | {"instruction": "Name a city."}, row]))
    (warning,) = bench.warnings(caplog)
    assert all(part in warning for part in ("1 of 2 rows", "no 'instruction'", "a.jsonl, line 2"))


def test_content_field_must_name_one_column(bench):
    rows, inform = [{"Text": "one", "text": "two"}], {"content_field": "Text"}
    with pytest.raises(ValueError, match="any of the columns 'Text', 'text'"):
        bench.prepare(rows, inform=inform)
    assert bench.read(rows, inform=inform, mixture={"rules": 1}) == [plain("two")]


@pytest.mark.parametrize(
    ("reply", "edition_1", "edition_2"), [("3.10", "3.1", "3.10"), ('"a", "content": "b"', "b", None)]
)
def test_a_chat_in_a_cell_is_read_as_exactly_as_one_in_a_line(bench, reply, edition_1, edition_2):
    cell = f'[{{"role": "user", "content": "Hi"}}, {{"role": "assistant", "content": {reply}}}]'.replace('"', '""')
    name = bench.write("a.csv", f'messages\n"{cell}"\n')
    assert bench.read(name, mixture={"rules": 1}) == [exchange("Hi", edition_1)]
    if edition_2:
        assert bench.read(name) == [exchange("Hi", edition_2)]
    else:
        with pytest.raises(ValueError, match="line 2: the key 'content' is given twice"):
            bench.read(name)


@pytest.mark.parametrize(("cell", "warned"), [('"Mind the gap\nHow tall?,6 feet 2"', 1), ('"Well\nyes, 2"', 0)])
def test_rows_that_a_quotation_mark_may_have_swallowed_are_pointed_out(bench, caplog, cell, warned):
    warn_once.cache_clear()
    assert len(bench.read(bench.write("a.csv", f"question,answer\nThe sign,{cell}\nLast,Harbour\n"))) == 2
    assert [warning.startswith("a.csv, line 2") for warning in bench.warnings(caplog)] == [True] * warned


def test_tags_of_reasoning_and_empty_keys_raise_no_alarm(bench, caplog):
    warn_once.cache_clear()
    path = str(bench.model / "tokenizer.json")
    backend = tokenizers.Tokenizer.from_file(path)
    backend.add_special_tokens(["<think>", "</think>"])
    backend.save(path)
    question, answer = chat("Hi", "<think>Hm</think>Yo")
    bench.prepare([{"messages": [question, answer | {"annotations": []}]}])
    assert not bench.warnings(caplog)


def test_a_rendered_reply_is_more_than_its_end_token(bench):
    row = {"prompt": "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n", "completion": "<|im_end|>\n"}
    with pytest.raises(ValueError, match="'completion' is empty"):
        bench.prepare([row])


@pytest.mark.parametrize(
    ("turn", "target"),
    [
        ("{{ m.content }}{{ '<|return|>' if loop.index == 4 else '<|end|>' }}", "«b<|end|>»<|user|>c<|end|>"),
        ("{{ m.content if loop.last else m.content.split('</think>')[-1] }}", "«b»<|user|>c"),
    ],
)
def test_a_borrowed_template_s_tags_need_not_be_tokens(bench, turn, target):
    template = "{% for m in messages %}<|{{ m.role }}|>" + turn + "{% endfor %}"
    template += "{{ '<|assistant|>' if add_generation_prompt }}"
    first = "<think>Hm</think>b" if "think" in turn else "b"
    (text,) = bench.read([{"messages": chat("a", first, "c", "d")}], model={"chat_template": template})
    assert text.endswith(f"{target}<|assistant|>«d{'<|im_end|>' if 'think' in turn else '<|return|>'}»")
