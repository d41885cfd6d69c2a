"""Data that comes through the `datasets` library."""

import json
from collections import Counter
from types import SimpleNamespace

import datasets
import pytest

from tests.trainers.data.bench import chat, documents, exchange, plain

ROWS = [{"text": letter} for letter in "abcdefghij"]


@pytest.fixture
def repository(bench, monkeypatch):
    """A folder laid out like a data set on the Hub."""
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", bench.folder / "datasets")
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    bench.write("repo/data/train.jsonl", ROWS)
    bench.write("repo/data/test.jsonl", [{"text": "held"}])
    return "./repo"


@pytest.mark.parametrize("streaming", [False, True])
def test_splits_and_slices(bench, repository, streaming):
    data = bench.prepare(
        ({"type": repository, "split": "train[2:5]", "eval_split": "test"},), mixture={"streaming": streaming}
    )
    assert documents(data.train.batches(0, 2)) == list(map(plain, "cde"))
    assert documents(data.eval.batches(0, 2)) == [plain("held")]


@pytest.mark.parametrize("streaming", [False, True])
def test_the_encoding_reaches_the_library(bench, repository, streaming):
    bench.write("tables/train.csv", b"text\na \xe4\xe0\n")
    assert bench.read(({"type": "./tables", "encoding": "cp1251"},), mixture={"streaming": streaming}) == [
        plain("a да")
    ]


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
