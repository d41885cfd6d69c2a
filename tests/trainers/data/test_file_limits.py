"""Small files that expand without measure are refused, and large honest ones are read, in little memory and time."""

import bz2
import gzip
import json
import lzma
import os
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard

from easydel.trainers.data.sources.arrow_values import size_of

MIB = 2**20
EXPANDS, BLANK, ROW = "limit of 256 MiB plus 200 times", "limit of 1,200,000 blank", "limit of 128 MiB"
COMPRESSORS = {"gz": gzip.compress, "zst": zstandard.compress, "bz2": bz2.compress, "xz": lzma.compress}
# Each file is read in a process of its own, which has 1 GB of memory and 10 s of processor time.
READER = """
import json, os, resource, sys
from pathlib import Path
from easydel.infra.elarge_model.schema import InformSettings
from easydel.trainers.data.sources.data_sets import Datasets
from easydel.trainers.data.sources.files import Files

for path in map(Path, sys.argv[1:]):
    if not os.fork():
        resource.setrlimit(resource.RLIMIT_DATA, (10**9, 10**9))
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
        inform, count = InformSettings(), 0
        try:
            source = Datasets("", inform, location=path) if path.is_dir() else Files("", inform, paths=[path])
            for row in source.rows():
                count += 1
            result = f"{count} rows"
        except ValueError as error:
            result = f"after {count}: {error}"
        print(json.dumps([path.name, result]), flush=True)
        os._exit(0)
    os.wait()
"""


def check(folder, expected):
    # Arrow's own allocator reserves more than it uses, and so do threads.
    environment = os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", READER, *expected]
    results = dict(map(json.loads, subprocess.check_output(command, cwd=folder, env=environment).splitlines()))
    for name, result in expected.items():
        assert result in results.get(name, "killed"), name
        assert result.endswith("rows") or results[name].startswith("after 0:"), "rows were read on the way to the limit"


def repeated(value, count):
    return pa.DictionaryArray.from_arrays(pa.array([0] * count, pa.int32()), [value])


def write_arrow(path, batches, write=pa.ipc.new_file, compression=None):
    with write(path, batches[0].schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        for batch in batches:
            writer.write_batch(batch)


@pytest.mark.heavy
def test_compressed_files(tmp_path):
    expected = {}
    for suffix, compress in COMPRESSORS.items():
        for name, start, unit in (
            ("a.txt", b"", b"\n"),
            ("a.jsonl", b"", b'{"text":"a"}\n'),
            ("a.parquet", b"PAR1", b"\0"),
        ):
            if (suffix, name) != ("bz2", "a.jsonl"):  # It takes seconds to write.
                content = compress(start) + compress(unit * (4 * MIB // len(unit))) * (2048 if start else 256)
                (tmp_path / f"{name}.{suffix}").write_bytes(content)
                expected[f"{name}.{suffix}"] = EXPANDS
    (tmp_path / "repository").mkdir()
    (tmp_path / "repository/train.txt.zst").write_bytes((tmp_path / "a.txt.zst").read_bytes())
    check(tmp_path, expected | {"repository": EXPANDS})


@pytest.mark.heavy
def test_blank_rows_and_endless_records(tmp_path):
    files = {
        "a.txt": (b"", b"\n", BLANK),
        "a.jsonl": (b"", b"\n", BLANK),
        "a.csv": (b"text,label\n", b",\n", BLANK),
        "b.csv": (b"text\n", b'"' + b"a" * 99 + b'\n"\x1f', "limit of 8,388,608 characters"),
        "a.json": (b'{"data": [', b" ", "ends before its JSON array"),
    }
    for name, (start, unit, _) in files.items():
        (tmp_path / name).write_bytes(zstandard.compress(start + unit * (200 * MIB // len(unit))))
    check(tmp_path, {name: result for name, (_, _, result) in files.items()})


@pytest.mark.heavy
def test_columnar_files(tmp_path):
    large = repeated("a" * 30 * MIB, 256)
    columns = {
        "dictionary": (large, EXPANDS),
        "shorter": (repeated("a" * 4 * MIB, 2000), EXPANDS),
        "nested": (pa.ListArray.from_arrays([0, 0, 256], pa.StructArray.from_arrays([large], ["content"])), EXPANDS),
        "one_row": (pa.array(["a" * 200 * MIB]), ROW),
    }
    expected = {}
    for name, (column, result) in columns.items():
        pq.write_table(pa.table({"text": column}), tmp_path / f"{name}.parquet", compression="zstd", store_schema=False)
        write_arrow(tmp_path / f"{name}.arrow", [pa.record_batch({"text": column})], compression="zstd")
        expected |= {f"{name}.parquet": result, f"{name}.arrow": result}
    whole = pa.record_batch({"text": ["a" * MIB] * 100})
    write_arrow(tmp_path / "batches.arrow", [whole] * 10, pa.ipc.new_stream, "zstd")
    write_arrow(tmp_path / "nulls.arrow", [pa.record_batch({"text": pa.Array.from_buffers(pa.null(), 2**30, [None])})])
    for name, encoding in (("plain", "PLAIN"), ("prefixes", "DELTA_BYTE_ARRAY")):
        options = {"compression": "zstd", "use_dictionary": False, "column_encoding": encoding}
        pq.write_table(pa.Table.from_batches([whole] * 10), tmp_path / f"{name}.parquet", **options)
    check(
        tmp_path,
        expected | dict.fromkeys(("batches.arrow", "nulls.arrow", "plain.parquet", "prefixes.parquet"), EXPANDS),
    )


@pytest.mark.heavy
def test_honest_large_files(tmp_path):
    """Each holds 300 MB, most of it one system prompt."""
    random, system = np.random.default_rng(0), "Answer briefly. " * 600
    texts = [random.bytes(200).hex() for _ in range(30_000)]
    with zstandard.open(tmp_path / "a.jsonl", "w") as file:
        file.writelines(json.dumps({"system": system, "text": text}) + "\n" for text in texts)
    table = pa.table({"system": repeated(system, len(texts)), "text": texts})
    pq.write_table(table, tmp_path / "a.parquet", store_schema=False)
    write_arrow(tmp_path / "a.arrow", table.to_batches(), compression="zstd")
    (tmp_path / "a.csv").write_text("text,label\na,1\n" + ",\n" * (2**20 - 2))
    check(tmp_path, dict.fromkeys(("a.jsonl", "a.parquet", "a.arrow"), "30000 rows") | {"a.csv": "1 rows"})


TEXTS = pa.array(["a" * 1000, None, "b" * 5000])
SHARED = pa.DictionaryArray.from_arrays([0, 2, None, 2], TEXTS)


@pytest.mark.parametrize(
    ("array", "letters"),
    [
        (TEXTS[1:], 5000),
        (TEXTS.cast(pa.string_view())[1:], 5000),
        (SHARED, 11_000),
        (pa.RunEndEncodedArray.from_arrays([2, 3, 6], TEXTS)[1:5], 11_000),
        (pa.ListArray.from_arrays([0, 1, 4], SHARED)[1:], 10_000),
        (pa.ListViewArray.from_arrays([0, 0], [3, 1], TEXTS), 7000),
        (pa.MapArray.from_arrays([0, 1, 4], pa.array(range(4)), SHARED)[1:], 10_000),
        (pa.DictionaryArray.from_arrays([1, 1, 0], pa.ListArray.from_arrays([0, 1, 4], SHARED)), 21_000),
        (pa.StructArray.from_arrays([SHARED], ["a"])[:2], 6000),
        (pa.array(['"' + "a" * 998 + '"'], pa.json_()), 1000),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_shared_value_counts_for_each_use(array, letters):
    assert letters <= size_of(array) < letters + 500
