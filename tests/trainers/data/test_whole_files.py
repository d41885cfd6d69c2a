"""Whatever a file holds is read as it was written, or is named in a message."""

import bz2
import copy
import gzip
import io
import json
import lzma
import pickle
import re
from contextlib import suppress

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from easydel.infra.etils.notices import warn_once
from easydel.trainers.data.sources import json_files
from tests.trainers.data.bench import chat, exchange, plain
from tests.trainers.data.reading import rows_of, source_of
from tests.trainers.data.tokenizers import CHATML, write_tokenizer

A, B = {"text": "a"}, {"text": "b"}
LINE, CHAT = b'{"text": "a"}\n', json.dumps(chat("a", "b"))
BARE_QUOTES = 'question\tanswer\nSign?\t"Mind the gap\nLine?\tBlue\nHeight?\t6 feet 2"\nStop?\tPort\n'
COMPRESSORS = [gzip.compress, zstandard.compress, bz2.compress, lambda data: lzma.compress(data, preset=0)]


def qa(*cells):
    return [{"question": question, "answer": answer} for question, answer in zip(cells[::2], cells[1::2], strict=True)]


def saved(table, write=pq.ParquetWriter):
    table, sink = pa.Table.from_pylist(table) if isinstance(table, list) else table, io.BytesIO()
    with write(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


# A file; its rows, or what its refusal says; and what release 0.1.0 read from it, unless it refused the file.
CASES = [
    (
        "a.tsv",
        BARE_QUOTES,
        "line 2: a quotation mark may be text.* line 4",
        qa("Sign?", "Mind the gap\nLine?\tBlue\nHeight?\t6 feet 2", "Stop?", "Port"),
    ),
    ("a.csv", BARE_QUOTES.replace("\t", "|"), "line 2: a quotation mark may be text", None),
    ("a.tsv", 'question\tanswer\n"a\tb"\n', "line 2: a quotation mark may be text", qa("a\tb", None)),
    ("a.tsv", 'question\tanswer\n"Hi"\t5" disk\n', qa('"Hi"', '5" disk'), qa("Hi", '5" disk')),
    ("a.tsv", 'question\tanswer\na\t"if a:\n\tb"\n', qa("a", "if a:\n\tb"), qa("a", "if a:\n\tb")),
    ("a.tsv", 'question\tanswer\na\t"b ""c""\nd\te"\n', qa("a", 'b "c"\nd\te'), qa("a", 'b "c"\nd\te')),
    ("a.tsv", 'question\tanswer\na\t"b\nc', "line 2: a quoted cell is not closed", qa("a", '"b', "c", None)),
    ("a.csv", 'question,answer\na,"b\nc,d\ne,f\n', "line 2: a quoted cell is not closed", ["broken"]),
    (
        "a.csv",
        "question,answer\na,b\nAnswer,Question\nc,d\n",
        "line 3: this is a second header",
        qa("a", "b", "Answer", "Question", "c", "d"),
    ),
    ("a.csv", "question,answer\na,b\ncompletion,prompt\nc,d\n", "line 3: this is a second header", None),
    ("a.csv", "question,answer\na,b\nid,question,answer\n", "line 3: this is a second header", None),
    ("a.csv", "question,answer\na,b\nanswer;question\n", "line 3: this is a second header", None),
    ("a.csv", "text\n" + "a\n" * 40 + "text,label\nb,1\n", "line 42: this is a second header", None),
    ("a.csv", "question,answer\na,b\nQuestion,Answer\n", qa("a", "b"), qa("a", "b", "Question", "Answer")),
    ("a.json", '{\n"data":[{"text":"a"}]}\n{\n"data":[{"text":"b"}]}', "line 3: there is more text after", [A]),
    ("a.json", '{"data":[{"text":"a"}], "more":[{"text":', "line 1: not valid JSON.*cut short", [A]),
    ("a.json", '{"data":[{"text":"a"}]', "line 1: not valid JSON.*cut short", [A]),
    ("a.json", '{"data":[{"text":"a"}], "data":[{"text":"b"}]}', "both 'data' and 'data' hold rows", [A]),
    ("a.json", '[{"text":"a"}]' + " " * 2**20 + "x", "more text after", None),
    ("a.json", '{"version":"1","meta":{"a":[1]},"data":[{"text":"a"}],"n":1}', [A], None),
    ("a.jsonl", '{"language":"en","rows":[{"text":"a"},{"text":"b"}]}', [A, B], None),
    ("a.json", '{\n"data":["x"],"text":"a"}', [{"data": ["x"], "text": "a"}], ["x"]),
    ("a.json", '{"data":[{"text":"a"}],"target":"en"}', [A], [A]),
    ("a.json", '{"data":[{"text":"a"}],}', "line 1: not valid JSON [^;]*$", [A]),
    ("a.jsonl", CHAT, [{"messages": chat("a", "b")}], chat("a", "b")),
    (
        "a.jsonl",
        f"{CHAT}\n[oops\n{CHAT}\n",
        [{"messages": chat("a", "b")}, "broken", {"messages": chat("a", "b")}],
        None,
    ),
    ("a.json", f"[\n{CHAT},\n{CHAT}]", [{"messages": chat("a", "b")}] * 2, [chat("a", "b")] * 2),
    ("a.json", '[{"role":"user","content":"a","label":1}]', [{"role": "user", "content": "a", "label": 1}], None),
    ("a.jsonl", '{"text":"a","text":"b"}\n{"text":"a","text":"a"}', ["broken", A], [B, A]),
    ("a.json", '[{"x":{"k":1,"k":2},"text":"a"},{"text":"b"}]', ["broken", B], [A | {"x": {"k": 2}}, B]),
    ("a.jsonl.bz2", bz2.compress(LINE) + LINE, "something else after its compressed data", [A]),
    ("a.jsonl.xz", lzma.compress(LINE, preset=0) + bytes(4) + lzma.compress(LINE, preset=0), [A, A], [A]),
    ("a.txt", "a\nééé\n".encode() + b"\xff\n", [A, {"text": "Ã©Ã©Ã©"}, {"text": "ÿ"}], [A, {"text": "ééé"}, "broken"]),
    ("a.parquet", saved([A]) + saved([B]), "several files joined", [A]),
    ("a.arrow", saved([A], pa.ipc.new_file) + saved([B], pa.ipc.new_file), "several files joined", [A]),
    ("a.arrow", saved([A], pa.ipc.new_stream) + saved([B], pa.ipc.new_stream), "more after the end", [A]),
    ("a.arrow", saved([A], pa.ipc.new_stream)[:-8], "cut short", [A]),
    ("a.parquet", saved(pa.table([["a"], ["b"]], ["text", "text"])), "two columns named 'text'", [B]),
    (
        "a.parquet",
        saved(pa.table({"text": pa.array(['"a"', "{"], pa.json_())})),
        [A, "broken"],
        [{"text": '"a"'}, {"text": "{"}],
    ),
    (
        "a.parquet",
        saved(pa.table({"x": pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8()))})),
        [{"x": {"k": 1}}],
        [{"x": [("k", 1)]}],
    ),
]


@pytest.mark.parametrize(("name", "content", "now", "released"), CASES, ids=range(len(CASES)))
def test_a_file_under_each_edition_of_the_rules(bench, name, content, now, released):
    bench.write(name, content)
    if isinstance(now, str):
        with pytest.raises(ValueError, match=f"{name}.*{now}"):
            rows_of(bench, name)
    else:
        assert rows_of(bench, name) == now
    if released:
        assert rows_of(bench, name, rules=1) == released


@pytest.mark.parametrize("compress", COMPRESSORS)
def test_all_that_follows_a_compressed_stream_is_read_or_refused(bench, compress):
    whole = compress(LINE)
    assert rows_of(bench, bench.write("a.jsonl", whole * 3)) == [A] * 3
    others = [other(LINE) for other in COMPRESSORS if other is not compress]
    for rest in (LINE, b"x", whole[:3], whole[:-3], whole[:12] + b"\x99" * 40, *others):
        with pytest.raises(ValueError, match=r"a\.jsonl is damaged"):
            rows_of(bench, bench.write("a.jsonl", whole + rest))


@pytest.mark.parametrize(
    ("name", "content", "warning"),
    [
        ("a.json", '{"train":[{"text":"a"}],"test":[{"text":"b"}]}', "under 'train'; leaving out 'test'"),
        ("a.json", '{"system":"Be brief","data":[{"text":"a"}]}', "leaving out 'system'"),
        ("a.csv", "text,x,x\na,1,2\n", "names 'x' twice"),
        ("a.csv", "x,,text\n1,2,a\n", "column 2 has values but no name"),
        ("a.csv", "x,y\n1,2\nx,text\n1,a\n", "lines above the header in line 3"),
        ("a.csv", "text\na\ntext\n", "rows that repeat the header"),
    ],
)
def test_what_is_left_out_is_named(bench, caplog, name, content, warning):
    warn_once.cache_clear()
    assert [row["text"] for row in rows_of(bench, bench.write(name, content))] == ["a"]
    assert warning in caplog.text


def test_a_folder_names_the_files_that_it_leaves_out(bench, caplog):
    bench.write("mixed/b.xlsx", "b")
    assert rows_of(bench, bench.write("mixed/a.txt", "a").partition("/")[0]) == [A]
    assert "b.xlsx" in caplog.text


@pytest.mark.parametrize("block", [1, 2, 7])
def test_a_wrapper_larger_than_a_row_may_be(bench, monkeypatch, block):
    monkeypatch.setattr(json_files, "MAX_ROW_CHARACTERS", 40)
    monkeypatch.setattr(json_files, "_BLOCK", block)
    text = json.dumps({"count": 12345.5, "test": [B] * 20, "data": [A] * 20, "end": True}, indent=1)
    rows = list(source_of(bench, bench.write("a.json", text)).rows())
    assert [row.values for row in rows] == [A] * 20
    assert rows[-1].where == "a.json, line 123"
    for end in range(text.index('"data"'), len(text), 37):
        with pytest.raises(ValueError, match=r"a\.json, line"):
            rows_of(bench, bench.write("a.json", text[:end]))


def test_bare_messages_are_a_chat_unless_the_config_names_their_keys(bench):
    assert bench.read(bench.write("a.jsonl", CHAT)) == [exchange("a", "b")]
    assert rows_of(bench, "a.jsonl", format_fields={"role": "label"}) == chat("a", "b")
    assert bench.read("a.jsonl", inform={"content_field": "content"}) == [plain("a"), plain("b")]


@pytest.mark.parametrize("frame", ["%s\n%s", "[%s, %s]"])
def test_a_number_that_is_text_stays_as_typed(bench, frame):
    parts = '{"role": "user", "content": 1E3}, {"role": "assistant", "content": [{"type": "text", "text": 0.00001}]}'
    name = bench.write("a.json", frame % ('{"question": "v", "answer": 3.10}', f'{{"messages": [{parts}]}}'))
    assert bench.read(name) == [exchange("v", "3.10"), exchange("1E3", "0.00001")]
    assert bench.read(name, mixture={"rules": 1}) == [exchange("v", "3.1"), exchange("1000.0", "1e-05")]
    answer = rows_of(bench, name)[0]["answer"]
    assert {(one, str(one)) for one in (copy.deepcopy(answer), pickle.loads(pickle.dumps(answer)))} == {(3.1, "3.10")}


def test_a_float32_is_spelt_shortly(bench):
    name = bench.write("a.parquet", saved(pa.table({"question": ["v"], "answer": pa.array([3.1], pa.float32())})))
    assert bench.read(name) == [exchange("v", "3.1")]
    assert bench.read(name, mixture={"rules": 1}) == [exchange("v", "3.0999999046325684")]


def test_other_numbers_are_numbers(bench):
    call = "{{ c.function.name }} {{ c.function.arguments.value }} {{ c.function.arguments | tojson }} "
    write_tokenizer(
        bench.model,
        chat_template="{% for m in messages %}{% for c in m.tool_calls %}" + call + "{% endfor %}{% endfor %}" + CHATML,
    )
    reply = '{"role": "assistant", "content": "b", "tool_calls": [{"name": "f", "arguments": {"value": 2.50}}]}'
    row = f'{{"messages": [{{"role": "user", "content": "a"}}, {reply}]}}'
    assert 'f 2.5 {"value": 2.5} ' in bench.read(bench.write("a.jsonl", row), assistant_only_loss=False)[0].replace(
        "«", ""
    )
    labelled = bench.write("b.jsonl", '{"text": "a", "label": 1e0}\n{"text": "b", "label": 0.00}')
    assert bench.batch(labelled, "labelled", 2)["labels"].tolist() == [1, 0]
    prompts = bench.write("c.jsonl", '{"prompt": "a", "answer": 3.10, "scale": 0.50}')
    [seen] = bench.batch(prompts, "prompts", 1)["rows"]
    assert (seen["answer"], seen["scale"]) == ("3.10", 0.5)


def test_a_damaged_page_is_noticed_by_its_checksum(bench):
    sink = io.BytesIO()
    pq.write_table(pa.table({"text": ["hello"]}), sink, compression="none", write_page_checksum=True)
    with pytest.raises(ValueError, match=r"a\.parquet is not a whole.*CRC"):
        rows_of(bench, bench.write("a.parquet", re.sub(b"hello", b"jello", sink.getvalue(), count=1)))


@pytest.mark.parametrize("step", [pytest.param(41, id="few"), pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("write", [pq.ParquetWriter, pa.ipc.new_file, pa.ipc.new_stream])
def test_a_cut_columnar_file_is_refused_and_a_damaged_one_never_crashes(bench, write, step):
    name, content = "a.parquet" if write is pq.ParquetWriter else "a.arrow", saved([A | {"x": [B]}], write)
    source = source_of(bench, bench.write(name, content))
    for at in range(0, len(content), step):
        bench.write(name, content[:at])
        with pytest.raises(ValueError, match=name):
            list(source.rows())
        bench.write(name, content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :])
        with suppress(ValueError):  # Without checksums, a changed letter can't be noticed.
            list(source.rows())
