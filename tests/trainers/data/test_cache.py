import errno
import gzip
import json
import os
import resource
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import pytest

from easydel.inference.host.cache import cached
from tests.trainers.data.bench import chat, exchange, plain
from tests.trainers.data.tokenizers import CHATML, write_tokenizer

ROWS = [{"messages": chat("a", "b")}]


def stores(bench):
    return sorted((bench.folder / "cache").rglob("store.json"))


def test_the_key_is_content_tokenizer_and_template(bench):
    bench.prepare(bench.write("a.jsonl", ROWS))
    written = stores(bench)[0].stat().st_mtime_ns
    bench.prepare(bench.write("moved/b.jsonl", ROWS), seed=5, mixture={"pack_tokens": True})
    assert [store.stat().st_mtime_ns for store in stores(bench)] == [written]

    assert bench.read("a.jsonl", model={"chat_template": "!" + CHATML}) == ["!" + exchange("a", "b")]
    write_tokenizer(bench.model, chat_template="?" + CHATML)
    assert bench.read("a.jsonl") == ["?" + exchange("a", "b")]


@pytest.mark.parametrize("large", [False, True])
def test_an_edit_that_keeps_size_and_date_is_noticed(bench, monkeypatch, large):
    if large:
        monkeypatch.setattr("easydel.inference.host.cache._ALWAYS_HASHED_BYTES", 0)
    for text in ("one", "two"):
        os.utime(bench.write("a.txt", text), ns=(0, 0))
        assert bench.read("a.txt") == [plain(text)]


def test_a_damaged_cache_is_rebuilt_and_a_failed_one_leaves_nothing(bench):
    bench.prepare(ROWS)
    (stores(bench)[0].parent / "tokens").write_bytes(b"cut")
    assert bench.read(ROWS) == [exchange("a", "b")]
    with pytest.raises(ValueError, match="row 2"):
        bench.prepare([*ROWS, {"foo": 1}])
    assert len(list((bench.folder / "cache").rglob("tokens"))) == 1


@contextmanager
def little_room():
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**18, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_full_disk_names_the_cache_and_leaves_nothing_broken(bench):
    name, folder = bench.write("a.txt", "a" * 10**5), bench.folder / "small"
    with pytest.raises(OSError, match=f"{folder} is full.*mixture.cache_dir"), little_room():
        bench.prepare(name, mixture={"cache_dir": str(folder)})
    assert {path.suffix for path in folder.iterdir()} <= {".lock"}
    assert "1 kept" in bench.prepare(name, mixture={"cache_dir": str(folder)}).summary()


@pytest.mark.parametrize(
    ("code", "told"), [(errno.ENOSPC, "is full"), (errno.EDQUOT, "is full"), (errno.EIO, "^.Errno")]
)
def test_only_a_lack_of_room_is_called_that(tmp_path, code, told):
    def build(folder):
        raise OSError(code, os.strerror(code))

    with pytest.raises(OSError, match=told):
        cached(tmp_path / "entry", build)


def test_a_full_disk_under_an_unpacked_file_is_not_blamed_on_the_cache(bench, monkeypatch):
    name = bench.write("a.parquet.gz", gzip.compress(bytes(2**20)))
    (folder := bench.folder / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    with pytest.raises(OSError, match=f"^{folder} is full.*TMPDIR"), little_room():
        bench.prepare(name)
    assert not list(folder.iterdir())


def test_the_fingerprint_follows_the_examples(bench):
    fingerprint = bench.prepare(ROWS).fingerprint
    assert json.loads(json.dumps(fingerprint)) == fingerprint
    assert bench.prepare(bench.write("a.csv", "question;answer\r\na;b\r\n")).fingerprint == fingerprint
    assert bench.prepare([{"messages": chat("a", "c")}]).fingerprint != fingerprint
    assert bench.prepare(ROWS, mixture={"pack_tokens": True}).fingerprint != fingerprint


def test_text_needs_no_heavy_import(bench):
    bench.write(
        "run.json",
        json.dumps(
            {"model": {"name_or_path": "model"}, "mixture": {"informs": [{"data_files": bench.write("a.jsonl", ROWS)}]}}
        ),
    )
    script = """
import sys
from easydel.infra.elarge_model import resolve_config
from easydel.trainers.data import load_tokenizer, prepare_data
cfg = resolve_config("run.json")
tokenizer = load_tokenizer(cfg["model"], cfg["loader"])
print(prepare_data(cfg, tokenizer, "tokens", {}).train.steps(0, 1), len(tokenizer.encode_prompt("a")))
print(sorted({"transformers", "datasets", "pyarrow", "jax", "PIL"} & set(sys.modules)))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1 20\n[]\n"
