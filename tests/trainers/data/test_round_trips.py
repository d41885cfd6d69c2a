"""A file written from random rows, by the usual libraries, reads back as those rows or is refused."""

import bz2
import csv
import gzip
import io
import json
import lzma
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from tests.trainers.data.reading import source_of

COMPRESSORS = [bytes, gzip.compress, zstandard.compress, bz2.compress, lambda data: lzma.compress(data, preset=0)]
AWKWARD = [*"\"\t\n,;| \\'{}[]aé日\x1f", '""', '"\n', '\t"', "question", "answer", "text", "null", "3.10", '{"data": [']
# Line ends and byte-order marks are not kept, by design.
LETTERS = st.characters(codec="utf-8", exclude_characters="\r\ufeff")
CELLS = st.lists(st.sampled_from(AWKWARD) | LETTERS, max_size=6).map("".join)
HEADERS = [["text"], ["question", "answer"], ["id", "text"], ["instruction", "input", "output"], ["data", "text"]]
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | CELLS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(CELLS, inner, max_size=3),
    max_leaves=5,
)


def table(rows, draw, **dialect):
    text = io.StringIO()
    quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    writer = csv.DictWriter(text, rows[0], quoting=quoting, **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def dumps(value, draw, indents=(None, 1)):
    return json.dumps(value, ensure_ascii=draw(st.booleans()), indent=draw(st.sampled_from(indents)))


def columnar(rows, draw, write):
    data, sink = pa.Table.from_pylist(rows), io.BytesIO()
    codec = draw(st.sampled_from([None, "zstd", "lz4"]))
    options = (
        {"compression": codec} if write is pq.ParquetWriter else {"options": pa.ipc.IpcWriteOptions(compression=codec)}
    )
    with write(sink, data.schema, **options) as writer:
        writer.write_table(data, draw(st.integers(1, 4)))
    return sink.getvalue()


WRITERS = {
    "lines.jsonl": lambda rows, draw: "".join(dumps(row, draw, [None]) + "\n" for row in rows),
    "values.json": lambda rows, draw: "\n".join(dumps(row, draw, [1]) for row in rows),
    "array.json": dumps,
    "wrapped.json": lambda rows, draw: dumps(dict(draw(st.permutations([("data", rows), ("v", draw(VALUES))]))), draw),
    "a.csv": lambda rows, draw: table(rows, draw, delimiter=draw(st.sampled_from(",;|"))),
    "a.tsv": lambda rows, draw: table(rows, draw, delimiter="\t"),
    "a.txt": lambda rows, draw: "".join(row["text"] + "\n" for row in rows),
    "a.parquet": lambda rows, draw: columnar(rows, draw, pq.ParquetWriter),
    "file.arrow": lambda rows, draw: columnar(rows, draw, pa.ipc.new_file),
    "stream.arrow": lambda rows, draw: columnar(rows, draw, pa.ipc.new_stream),
}


@pytest.mark.parametrize("examples", [pytest.param(12, id="few"), pytest.param(400, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", WRITERS)
def test_random_rows(bench, monkeypatch, name, examples):
    is_text, outcomes, warnings = name == "a.txt", Counter(), []
    monkeypatch.setattr("easydel.trainers.data.sources.tables.warn_once", warnings.append)
    cells = CELLS.map(lambda cell: cell.replace("\n", " ")) if is_text else CELLS
    source = source_of(bench, bench.write(name, ""), type="text" if is_text else None)

    @seed(15)
    @settings(max_examples=examples, database=None, deadline=None, suppress_health_check=list(HealthCheck))
    @given(st.data())
    def check(data):
        draw = data.draw
        header = ["text"] if is_text else draw(st.sampled_from(HEADERS))
        columns = {column: VALUES if ".json" in name and column in ("id", "data") else cells for column in header}
        # A blank row is no row, and nor is one that repeats the header.
        is_row = lambda row: str(row[header[-1]]).strip() not in ("", header[-1])  # noqa: E731
        rows = draw(st.lists(st.fixed_dictionaries(columns).filter(is_row), min_size=1, max_size=6))
        rows = [{column: row[column] for column in header} for row in rows]
        if isinstance(content := WRITERS[name](rows, draw), str):
            content = content.encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"])))
        compress = draw(st.sampled_from(COMPRESSORS))
        cut = draw(st.sampled_from([len(content), len(content) // 2]))
        bench.write(name, compress(content[:cut]) + compress(content[cut:]))
        warnings.clear()
        try:
            read = [row.values for row in source.rows()]
        except ValueError as error:
            read = [error]
        refused = any(isinstance(values, ValueError) for values in read)
        # One column whose first cell is `question;answer` is also a title above a header. The reader must say so.
        refused |= len(header) == 1 and any("for the header, not line 1" in warning for warning in warnings)
        outcomes[refused] += 1
        assert refused or read == rows

    check()
    assert outcomes[True] <= outcomes[False] / 4, "a reader that refuses everything proves nothing"
