"""Data that comes through the `datasets` library."""

import json
import os
from collections import Counter
from types import SimpleNamespace

import datasets
import pytest

from easydel.infra.etils.notices import warn_once
from easydel.trainers.data.sources.informs import hub_commits
from tests.trainers.data.bench import chat, documents, exchange, plain
from tests.trainers.data.reading import rows_of, source_of

ROWS = [{"text": letter} for letter in "abcdefghij"]
OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def repository(bench, monkeypatch):
    """A folder laid out like a data set on the Hub."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", bench.folder / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    bench.write("repo/data/train.jsonl", ROWS)
    bench.write("repo/data/test.jsonl", [{"text": "held"}])
    return "./repo"


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("split", ["train[2:5]", "[2:5]"])
def test_splits_and_slices(bench, repository, split, streaming):
    data = bench.prepare(
        ({"type": repository, "split": split, "eval_split": "test"},), mixture={"streaming": streaming}
    )
    assert documents(data.train.batches(0, 2)) == list(map(plain, "cde"))
    assert documents(data.eval.batches(0, 2)) == [plain("held")]


@pytest.mark.parametrize("streaming", [False, True])
def test_the_encoding_reaches_the_library(bench, repository, streaming):
    bench.write("tables/train.csv", b"text\na \xe4\xe0\n")
    assert bench.read(({"type": "./tables", "encoding": "cp1251"},), mixture={"streaming": streaming}) == [
        plain("a да")
    ]


def test_a_file_that_is_not_read_may_be_broken(bench, repository):
    bench.write("repo/other/part.parquet", "not fetched yet")
    bench.write("repo/README.md", "---\nconfigs:\n- config_name: default\n  data_files: data/train.jsonl\n---\n")
    assert rows_of(bench, ({"type": repository},)) == ROWS


def test_a_missing_split(bench, repository):
    with pytest.raises(ValueError, match=r"repo can't be loaded.*dev.*train"):
        bench.prepare(({"type": repository, "split": "dev"},))


def test_a_stream_resumes_from_its_own_state(bench, repository, monkeypatch):
    monkeypatch.setattr("easydel.trainers.data.batching.stream._WINDOW_STEPS", 3)
    stream = bench.prepare(({"type": repository},), mixture={"streaming": True}).train.batches(0, 1)
    first, second = iter(stream), iter(stream)
    assert documents(next(first) for _ in range(7)) == list(map(plain, "abcdefg"))
    second.set_state(json.loads(json.dumps(first.get_state())))
    assert documents(second) == documents(first) == list(map(plain, "hij"))
    assert documents(stream) == list(map(plain, "abcdefghij"))


def test_a_hub_id_is_loaded_once_for_each_commit(bench, monkeypatch):
    """The configs of EasyDeL name a data set in `type`, and its column of chats in `content_field`."""
    hub, loads = SimpleNamespace(sha="one"), Counter()

    def load_dataset(path, name, *, split, revision, **_):
        loads[path, name, split, revision] += 1
        return datasets.Dataset.from_list([{"chosen": chat("Hi", revision), "score": 1.0}])

    monkeypatch.setattr("huggingface_hub.dataset_info", lambda *_, **__: hub)
    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    informs = ({"type": "owner/set", "name": "main", "split": "train", "content_field": "chosen"},)
    assert bench.read(informs) == bench.read(informs) == [exchange("Hi", "one")]
    hub.sha = "two"
    assert bench.read(informs) == [exchange("Hi", "two")]
    assert loads == {("owner/set", "main", "train", commit): 1 for commit in ("one", "two")}


def test_objects_and_saved_folders(bench):
    dataset = datasets.Dataset.from_list(ROWS)
    datasets.DatasetDict(train=dataset.select([0]), test=dataset).save_to_disk("saved")
    everything = list(map(plain, "abcdefghij"))
    assert bench.read(dataset) == bench.read(dataset.to_iterable_dataset()) == everything
    assert bench.read(dataset.select([3, 1])) == [plain("d"), plain("b")]
    assert bench.read("saved") == [plain("a")]
    assert bench.read("saved", inform={"split": "test[-1:]"}) == [plain("j")]


@pytest.mark.parametrize("key", ["data_files", "type"])
def test_evaluating_on_a_split_that_a_saved_folder_lacks(bench, caplog, key):
    datasets.Dataset.from_list(ROWS).save_to_disk("whole")
    warn_once.cache_clear()
    bench.prepare(({key: "./whole", "eval_split": "test"},))
    assert "whole has no splits, so the name 'test' is ignored" in caplog.text


def test_a_streamed_object_has_a_stable_fingerprint(bench):
    first, again, other = (
        bench.prepare(datasets.Dataset.from_list(rows).to_iterable_dataset(), mixture={"streaming": True}).fingerprint
        for rows in (ROWS, ROWS, ROWS[1:])
    )
    assert first == again != other


def test_class_names_come_with_the_data(bench):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["z", "y", "x"]))
    dataset = datasets.Dataset.from_dict({"text": ["a", "b"], "label": [2, 0]}, features)
    dataset.to_parquet("a.parquet")
    for source in (dataset, "a.parquet"):
        data = bench.prepare(source, "labelled")
        assert data.label_names == ["z", "y", "x"]
        assert data.train.batches(0, 2)[0]["labels"].tolist() == [2, 0]


def test_a_dict_of_splits(bench):
    train, test = (datasets.Dataset.from_list([{"text": text}]) for text in "ab")
    for splits in (
        datasets.DatasetDict(train=train, test=test),
        datasets.IterableDatasetDict(train=train.to_iterable_dataset(), test=test.to_iterable_dataset()),
        {"train": bench.write("a.txt", "a"), "test": [{"text": "b"}]},
    ):
        data = bench.prepare(splits, inform={"eval_split": "test"})
        assert [documents(split.batches(0, 1)) for split in (data.train, data.eval)] == [[plain("a")], [plain("b")]]


def test_the_format_of_a_data_set_makes_no_difference(bench):
    dataset = datasets.Dataset.from_list([{"prompt": chat("a", "b", "c"), "completion": "d"}])
    dataset.to_csv("a.csv")
    records = dataset.to_pandas().to_dict("records")
    for rows in (dataset.with_format("numpy"), dataset.with_format("pandas"), records, "a.csv"):
        assert bench.read(rows) == bench.read(dataset)
    assert bench.read(dataset.with_transform(lambda _: {"text": ["own"]})) == [plain("own")]


def test_the_json_feature_is_decoded(bench):
    arguments = {"city": None, "scale": 0.3}
    rows = [{"messages": [{"role": "tool", "arguments": arguments}], "tools": [{"a": None}, {"b": [1]}], "text": "hi"}]
    message = {"role": datasets.Value("string"), "arguments": datasets.Json()}
    features = datasets.Features(
        messages=datasets.List(message), tools=datasets.List(datasets.Json()), text=datasets.Json()
    )
    dataset = datasets.Dataset.from_list(rows * 2, features)
    dataset.to_parquet("a.parquet")
    dataset.save_to_disk("saved")
    undecoded = dataset.cast_column("text", datasets.Json(decode=False))
    for data in ("a.parquet", "saved/*.arrow", "saved", dataset, undecoded, dataset.to_iterable_dataset()):
        assert rows_of(bench, data) == rows * 2
        source, position = source_of(bench, data), {}
        next(source.rows(position))
        assert [row.values for row in source.rows(json.loads(json.dumps(position)))] == rows
    released = [rows_of(bench, data, rules=1)[0]["messages"][0]["arguments"] for data in ("a.parquet", dataset)]
    assert released == ['{"city":null,"scale":0.3}', {"scale": 0.30000000000000004}]


def test_a_revision_is_read_and_pinned(bench, monkeypatch):
    heads, lookups = {None: NEW, "v1": OLD}, []

    def dataset_info(name, revision, **_):
        lookups.append(revision)
        return SimpleNamespace(sha=heads[revision])

    monkeypatch.setattr("huggingface_hub.dataset_info", dataset_info)
    monkeypatch.setattr(
        datasets, "load_dataset", lambda *_, revision, **__: datasets.Dataset.from_list([{"text": revision}])
    )
    unset, tagged, pinned = ({"type": "owner/set", "revision": revision} for revision in (None, "v1", OLD))
    assert rows_of(bench, (pinned,)) == [{"text": OLD}]
    assert not lookups
    assert rows_of(bench, (tagged,)) == [{"text": OLD}]
    informs = ({"data_files": ROWS}, unset, tagged, pinned, unset | {"revision": "unknown"})
    assert hub_commits(bench.config(informs)) == {1: NEW, 2: OLD, 3: OLD}
    digests = [
        source_of(bench, (one,)).digest(bench.folder) for one in (unset, unset | {"revision": NEW}, tagged, pinned)
    ]
    assert digests[0] == digests[1] != digests[2] == digests[3]


@pytest.mark.parametrize("inform", [{"data_files": "repo/data/train.jsonl"}, {"type": "./repo"}, {"data_files": ROWS}])
def test_only_the_hub_has_revisions(bench, repository, inform):
    with pytest.raises(ValueError, match=r"informs\[0\]\.revision"):
        bench.prepare((inform | {"revision": "main"},))


@pytest.mark.parametrize("streaming", [False, True])
def test_offline_a_pinned_commit_is_read_from_the_cache_or_refused(bench, repository, monkeypatch, caplog, streaming):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.dataset_info", None)
    datasets.load_dataset(repository)
    [built] = (bench.folder / "datasets").glob("repo/*/*/*/dataset_info.json")
    os.renames(built.parent, bench.folder / "datasets/owner___repo/default/0.0.0" / OLD)

    def read(revision, position=None):
        source = source_of(bench, ({"type": "owner/repo", "revision": revision},), streaming=streaming)
        return [row.values for row in source.rows(position)]

    assert read(OLD) == ROWS
    assert read(OLD, {"row": 7, "seen": 7, "state": {"of": "the Hub's shards"}}) == ROWS[7:]
    with pytest.raises(ValueError, match=f"at the commit {NEW}.*is of the commit {OLD}"):
        read(NEW)
    warn_once.cache_clear()
    assert read("v1") == ROWS
    assert f"what 'v1' is; reading the commit {OLD}" in caplog.text
