"""However a file was saved, it gives the same examples."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re

import pyarrow as pa
import pyarrow.parquet
import pytest
import zstandard

from easydel.infra.etils.notices import warn_once
from easydel.infra.etils.text import SAMPLE_BYTES
from easydel.trainers.data import check_sources
from easydel.trainers.data.sources import text_files
from easydel.trainers.data.sources.limits import MAX_ROW_CHARACTERS
from tests.trainers.data.bench import chat, documents, exchange, plain
from tests.trainers.data.tokenizers import CHATML, write_tokenizer

PAIRS = [('Café, s’il vous plaît; "now"', "null"), ("NA", "007"), ("two\nlines", " 1.50 €")]  # noqa: RUF001
ROWS = [{"question": question, "answer": answer} for question, answer in PAIRS]
EXPECTED = [exchange(*pair) for pair in PAIRS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator=",", header=("question", "answer"), rows=PAIRS, **dialect):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **dialect).writerows([header, *rows])
    return text.getvalue()


def arrow(write, rows=ROWS):
    data, sink = pa.Table.from_pylist(rows), io.BytesIO()
    with write(sink, data.schema) as writer:
        writer.write_table(data)
    return sink.getvalue()


TEXTS = {
    "rows.jsonl": LINES,
    "lines.json": LINES,
    "array.json": json.dumps(ROWS, ensure_ascii=False, indent=2),
    "array.jsonl": json.dumps(ROWS, ensure_ascii=False),
    "wrapped.json": json.dumps({"data": ROWS}, ensure_ascii=False, indent=1),
    "pretty.jsonl": "\n".join(json.dumps(row, ensure_ascii=False, indent=2) for row in ROWS),
    "rows.csv": table(),
    "rows.TSV": table("\t"),
    "json.txt": LINES,
    "table.txt": table("\t"),
    "nameless": table(),
}
SAVINGS = {
    "utf-8": lambda text: text.encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: f"\n \n{text}\n\n".encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 with no mark": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "windows-1252": lambda text: text.encode("cp1252"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "zstd frames": lambda text: zstandard.compress(text[:30].encode()) + zstandard.compress(text[30:].encode()),
    "pzstd": lambda text: b"\x50\x2a\x4d\x18\x04\0\0\0" + bytes(4) + zstandard.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode(), preset=0),
}


@pytest.mark.parametrize("name", TEXTS)
def test_encodings_line_ends_and_compression(bench, name):
    for saving, save in SAVINGS.items():
        assert bench.read(bench.write(name, save(TEXTS[name]))) == EXPECTED, saving


@pytest.mark.parametrize(
    "text",
    [
        table(";"),
        table("|"),
        "sep=;\n" + table(";"),
        'Questions, as of "May\n\n' + table(),
        "Question\n" + table(),
        table(header=(" Question ", "ANSWER")),
        table(header=("question", "answer", "", ""), rows=[(*pair, "", "") for pair in PAIRS]),
        table(header=("", "answer", "question"), rows=[(n, a, q) for n, (q, a) in enumerate(PAIRS)]),
        table(rows=[PAIRS[0], ("", ""), (), ("question", "answer"), *PAIRS[1:]]),
        table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    ],
)
def test_tables_as_spreadsheets_save_them(bench, text):
    assert bench.read(bench.write("rows.csv", text)) == EXPECTED


def test_one_column_is_never_split(bench):
    assert bench.read(bench.write("a.csv", 'text\na, b; c\n"d, e"\n')) == [plain("a, b; c"), plain("d, e")]


def test_a_tsv_that_quotes_nothing(bench):
    text = 'question\tanswer\n"Hi" she said\ta\n"open\tb\nc\td\n'
    assert bench.read(bench.write("a.tsv", text)) == [exchange(*line.split("\t")) for line in text.splitlines()[1:]]


@pytest.mark.parametrize("write", [pyarrow.parquet.ParquetWriter, pa.ipc.new_file, pa.ipc.new_stream])
def test_columnar_files(bench, write):
    name = "rows.parquet" if write is pyarrow.parquet.ParquetWriter else "rows.arrow"
    assert bench.read(bench.write(name, arrow(write))) == EXPECTED
    for compressed in (name + ".gz", name):
        assert bench.read(bench.write(compressed, gzip.compress(arrow(write)))) == EXPECTED
    assert bench.read(bench.write("nameless", arrow(write, [{"messages": chat("a", "b")}]))) == [exchange("a", "b")]


def test_only_the_nulls_that_arrow_adds_are_removed(bench):
    write_tokenizer(bench.model, chat_template="{{ tools | tojson }}" + CHATML)
    rows = [{"messages": chat("a", "b"), "tools": [tool]} for tool in ({"x": 1}, {"y": 2})]
    assert bench.read(bench.write("a.parquet", arrow(pyarrow.parquet.ParquetWriter, rows))) == bench.read(rows)
    assert bench.read([rows[0] | {"tools": [{"x": None}]}]) == ['[{"x": null}]' + exchange("a", "b")]


@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_a_first_column_named_data_is_no_wrapper(bench, name):
    assert bench.read(bench.write(name, [{"data": ["x"], "text": text} for text in "ab"])) == [plain("a"), plain("b")]


def test_plain_text_by_line_or_by_file(bench):
    path = bench.write("notes/a.txt", "one, two\r\n\r\nthree\n")
    assert bench.read(path) == [plain("one, two"), plain("three")]
    assert bench.read("notes", inform={"type": "documents"}) == [plain("one, two\n\nthree\n")]


def test_an_array_larger_than_the_read_buffer(bench):
    rows = [{"id": "é" * 3000, "text": f"row {number}"} for number in range(100)]
    text = json.dumps(rows, indent=0)
    assert bench.read(bench.write("a.json", text)) == [plain(row["text"]) for row in rows]
    with pytest.raises(ValueError, match="line 400: not valid JSON"):
        bench.prepare(bench.write("a.json", text.replace('"row 99"', "row 99")))


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("name", "frame"),
    [
        ("a.jsonl", '{"id": "%s", "text": "a"}\n\n{"text": "café"}\n'),
        ("a.json", '[{"id": "%s", "text": "a"},\n{\n"text": "café"}]'),
        ("a.csv", "id,text\n%s,a\n,café\n"),
    ],
)
def test_an_accent_long_after_the_start(bench, caplog, name, frame, streaming):
    text, expected, mixture = frame % ("x" * SAMPLE_BYTES), [plain("a"), plain("café")], {"streaming": streaming}
    assert bench.read(bench.write(name, text), mixture=mixture) == expected
    assert "read as" not in caplog.text
    name = f"{streaming}-{name}"  # Each warning is given once in a process.
    assert bench.read(bench.write(name, text.encode("cp1252")), mixture=mixture) == expected
    assert re.search(r"read as cp1252, in which line 3 has .*café", caplog.text)


def test_an_accent_beyond_the_search_for_a_sample(bench, monkeypatch):
    monkeypatch.setattr(text_files, "_ASCII_MIB", 1)
    name = bench.write("a.csv", f"id,text\n{'x' * SAMPLE_BYTES},a\n,café\n".encode("cp1252"))
    with pytest.raises(ValueError, match=r"a\.csv, line 3: .*not utf-8; set mixture\.informs\[\]\.encoding"):
        bench.read(name)
    assert bench.read(name, inform={"encoding": "cp1252"}) == [plain("a"), plain("café")]


@pytest.mark.parametrize("before", range(5))
def test_utf_8_that_starts_where_the_sample_ends(bench, caplog, before):
    start = "id,text\n".ljust(SAMPLE_BYTES - before - 2, "x") + ",a"
    assert bench.read(bench.write("a.csv", start + "日本\n")) == [plain("a日本")]
    assert "read as" not in caplog.text
    assert bench.read(bench.write("b.csv", (start + "é\n").encode("cp1252"))) == [plain("aé")]


def test_a_form_feed_does_not_make_late_utf_8_another_encoding(bench):
    text = "id,text\n\f" + "the end of a page " * (SAMPLE_BYTES // 16) + ",a\n,café\n"
    assert bench.read(bench.write("a.csv", text)) == [plain("a"), plain("café")]


def test_an_undecodable_document_names_its_line(bench):
    name = bench.write("a.txt", "one\ntwo\ncafé\n".encode("cp1252"))
    with pytest.raises(ValueError, match=r"a\.txt, line 3: .*encoding"):
        bench.read(name, inform={"type": "documents", "encoding": "utf-8"})


@pytest.mark.parametrize(
    ("content", "shown"),
    [
        ("a\ncafé au lait\n".encode("cp1252"), "café au lait"),
        (b"a\n" + "Здравствуйте".encode("cp1251"), "Çäðàâñòâóéòå"),
        ("a\nééé\n".encode() + b"\xff\n", "Ã©Ã©Ã©"),
    ],
)
def test_a_guessed_encoding_is_announced_with_a_line_as_read(bench, caplog, content, shown):
    bench.prepare(bench.write("a.txt", content))
    [warning] = caplog.messages
    assert all(part in warning for part in ("a.txt", "line 2", shown, "mixture.informs[].encoding"))


@pytest.mark.parametrize("streaming", [False, True])
def test_the_encoding_key_decides_and_is_part_of_the_data(bench, caplog, streaming):
    name, fingerprints = bench.write("a.txt", b"a \xe4\xe0\n"), []
    for encoding, text in (("cp1251", "a да"), ("cp1252", "a äà")):
        data = bench.prepare(name, inform={"encoding": encoding}, mixture={"streaming": streaming})
        assert documents(data.train.batches(0, 1)) == [plain(text)]
        fingerprints.append(data.fingerprint)
    assert fingerprints[0] != fingerprints[1]
    assert not caplog.messages


@pytest.mark.parametrize("name", ["rows.jsonl", "array.json", "rows.csv"])
def test_a_byte_order_mark_under_a_named_encoding(bench, name):
    for encoding in ("utf-8", "utf-16-le"):
        content = ("\ufeff" + TEXTS[name]).encode(encoding)
        assert bench.read(bench.write(name, content), inform={"encoding": encoding}) == EXPECTED


def test_compression_goes_by_content_not_by_name(bench):
    for content in (LINES, lzma.compress(LINES.encode(), preset=0)):
        assert bench.read(bench.write("rows.jsonl.gz", content)) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", "", "is empty"),
        ("a.json", "[ ]", "is empty"),
        ("a.csv", "question,answer\n", "is empty"),
        ("a.jsonl", '{"text": "a"}\n\n{"text": "b\n', "line 3: not valid JSON"),
        ("a.jsonl", '{"text": "a"}\n' + "[" * 10**5, "line 2: .*nested too deeply"),
        ("a.jsonl", '{"text": "ééé"}'.ljust(SAMPLE_BYTES).encode() + b'\n{"text": "\xff"}', "line 2: .*not utf-8"),
        ("a.jsonl", LINES.encode("utf-16")[:-1], "cut short"),
        ("a.json", '[\n{"text": "a"},\n', "line 3: the file ends before"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "more text after"),
        ("a.csv", 'question,answer\n"a\nb",c\nd,e,f\n', "line 4: 3 cells under a header of 2"),
        ("a.csv", 'question,answer\na,"b\nc,d\n', "line 2: a quoted cell is not closed"),
        ("a.csv", "question,answer\na\n", "line 2: 'answer' is empty"),
        ("a.csv", "text,Text\na,b\n", "names 'text' twice"),
        ("a.csv", "foo;bar\n1;2\n", "line 2: found the columns 'foo', 'bar'"),
        ("a.xlsx", b"PK\x03\x04" + bytes(40), "save a workbook as CSV"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:-12], "cut short"),
        ("a.jsonl.zst", zstandard.compress(LINES.encode())[:-5], "cut short"),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)[:10] + b"\xff" * 99, "damaged"),
        ("a.jsonl.bz2", bz2.compress(LINES.encode())[:10] + bytes(99), "damaged"),
        ("a.jsonl.xz", lzma.compress(LINES.encode(), preset=0)[:-20], "cut short"),
        ("a.parquet", arrow(pyarrow.parquet.ParquetWriter)[:-9], "not a whole Parquet file"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_errors_name_the_file_and_the_cause(bench, name, content, cause):
    with pytest.raises(ValueError, match=f"{name}.*{cause}"):
        bench.prepare(bench.write(name, content))


@pytest.mark.parametrize(
    ("name", "frame"), [("a.jsonl", '{"text": "%s"}'), ("a.json", '[{"text": "%s"}]'), ("a.csv", "text\n%s")]
)
def test_a_row_past_the_size_limit(bench, name, frame):
    with pytest.raises(ValueError, match="limit of 8,388,608 characters"):
        bench.prepare(bench.write(name, frame % ("x" * (MAX_ROW_CHARACTERS + 2**21))))


def test_rows_after_a_broken_one_are_kept(bench):
    lines = f'{{"text": "a"}}\n{"x" * (MAX_ROW_CHARACTERS + 9)}\n{{oops\n{{"text": "b"}}\n'
    data = bench.prepare(bench.write("a.jsonl", lines), mixture={"skip_broken_rows": True})
    assert documents(data.train.batches(0, 2)) == [plain("a"), plain("b")]
    assert "2 skipped" in data.summary()
    with pytest.raises(ValueError, match=r"every row of a\.jsonl is broken"):
        bench.prepare(bench.write("a.jsonl", "{oops\n"), mixture={"skip_broken_rows": True})


def test_globs_and_folders(bench):
    for name in ("d/b.jsonl", "d/a.jsonl", "d/sub/c.jsonl", "d/.hidden.jsonl", "d/README.txt"):
        bench.write(name, [{"text": name}])
    assert bench.read("d/*.jsonl") == [plain("d/a.jsonl"), plain("d/b.jsonl")]
    assert bench.read("d") == bench.read("d/**/*.jsonl") == [plain(f"d/{n}.jsonl") for n in ("a", "b", "sub/c")]


def test_a_folder_keeps_its_test_files_out_of_training(bench):
    for name in ("train-0.jsonl", "my_test.jsonl", "valid/a.jsonl"):
        bench.write(f"d/{name}", [{"text": name}])
    data = bench.prepare("d", inform={"eval_split": "validation"})
    assert documents(data.train.batches(0, 4)) == [plain("train-0.jsonl")]
    assert documents(data.eval.batches(0, 4)) == [plain("valid/a.jsonl")]


@pytest.mark.parametrize(
    ("inform", "kept"),
    [
        ({"split": "train"}, "abcdefghij"),
        ({"split": "train[2:5]"}, "cde"),
        ({"split": "train[:30%]"}, "abc"),
        ({"split": "train[-2:]"}, "ij"),
        ({"split": "train[50%:]", "num_rows": 2}, "fg"),
    ],
)
def test_slices(bench, inform, kept):
    assert bench.read(bench.write("a.txt", "\n\n".join("abcdefghij")), inform=inform) == list(map(plain, kept))


@pytest.mark.parametrize(
    ("inform", "cause"),
    [
        ({"data_files": "nowhere/*.jsonl"}, "no data file matches nowhere"),
        ({"data_files": "a.txt", "eval_files": "b.txt"}, "no data file matches b.txt"),
        ({"data_files": "a.txt", "eval_split": "test"}, "has no splits"),
        ({"data_files": "a.txt", "eval_split": "test[:1]"}, "has no splits"),
        ({"data_files": "a.txt", "split": "train[x]"}, "must look like"),
        ({"data_files": "a.txt", "type": "jsno"}, "one of json"),
        ({"type": "csv"}, "needs data_files"),
        ({"data_files": "s3://bucket/a.jsonl"}, "local files"),
        ({"data_files": iter([{"text": "a"}])}, "only once"),
        ({"type": "./nowhere"}, "not a folder"),
    ],
)
def test_sources_are_checked_before_anything_loads(bench, inform, cause):
    bench.write("a.txt", "a")
    with pytest.raises((ValueError, OSError), match=cause):
        check_sources(bench.config((inform,)))


@pytest.mark.parametrize(
    ("inform", "warning"),
    [
        ({"split": "trian"}, "'trian' is ignored"),
        ({"name": "main"}, "name: has no effect"),
        ({"eval_split": "train[1:]"}, "trained on too"),
        ({"split": "train[:1]", "eval_split": "train[1:]"}, None),
    ],
)
def test_options_that_do_not_do_what_they_seem_to(bench, caplog, inform, warning):
    warn_once.cache_clear()
    bench.prepare(bench.write("a.txt", "a\nb\n"), inform=inform)
    assert [warning in message for message in caplog.messages] == ([True] if warning else [])


def test_a_folder_of_documents_has_no_splits(bench, caplog):
    bench.write("notes/test/a.txt", "a")
    bench.prepare("notes", inform={"type": "documents", "eval_split": "test"})
    assert "notes has no splits, so the name 'test' is ignored" in caplog.text


def test_a_doubtful_header_is_announced(bench, caplog):
    bench.prepare(bench.write("doubtful.csv", "text,source\n\ntext,language\nlast,c\n"))
    assert "taking line 3 for the header, not line 1" in caplog.text


def test_a_row_of_column_names_below_the_header_is_data(bench):
    name = bench.write("rows.csv", "text,origin\nfirst,a\ntext,image\nlast,c\n")
    assert bench.read(name) == [plain("first"), plain("text"), plain("last")]


def test_a_folder_of_text_keeps_its_files_beside_a_stray_image(bench):
    for name in ("a.txt", "readme-examples.txt", "README.txt", "logo.png"):
        bench.write(f"notes/{name}", name)
    assert bench.read("notes") == [plain("a.txt"), plain("readme-examples.txt")]


def test_a_git_lfs_pointer_is_not_trained_on(bench):
    with pytest.raises(ValueError, match=r"book\.txt is a Git LFS pointer"):
        bench.read(bench.write("book.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"))
