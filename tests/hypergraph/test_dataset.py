import threading

import grain
import numpy as np
import pytest

from easydel.core.hypergraph import DatasetNode, HyperGraph, Node, Repeat, Task
from tests.hypergraph.toys import host_graph, rows


def flat(steps):
    return [index for step in steps for index in step]


def test_shuffling_depends_on_seed_and_epoch_and_loses_no_row():
    def epochs(seed):
        graph, seen = host_graph(rows(11), 4, shuffle=True)
        graph.run(Task(epochs=2), seed=seed)
        assert [len(ids) for ids in seen] == [4, 4, 3] * 2
        return flat(seen[:3]), flat(seen[3:])

    first, second = epochs(0)
    assert sorted(first) == sorted(second) == list(range(11)) and first != second
    assert epochs(0) == (first, second) != epochs(1)


def test_tasks_go_on_where_the_last_stopped_and_accumulation_stays_within_an_epoch():
    graph, seen = host_graph(rows(5), 1)
    graph.set_gradient_accumulate(2)
    graph.run(Repeat([Task(steps=2)], times=2))
    assert seen == [[0, 1], [2, 3], [4], [0, 1]]


def grain_rows():
    return grain.MapDataset.source(rows(7))


@pytest.mark.parametrize(
    "source",
    [
        lambda: rows(7),
        lambda: {"id": np.arange(7)},
        lambda: {"id": np.arange(7).repeat(2)[::2]},
        grain_rows,
        lambda: grain_rows().to_iter_dataset(grain.ReadOptions(0, 0)),
        lambda: lambda epoch: iter(rows(7)),
        lambda: lambda epoch: grain_rows(),
    ],
)
def test_every_kind_of_source_resumes_at_the_consumed_row(source, tmp_path):
    seen = []
    for steps in (2, 6):
        graph, part = host_graph(source())
        graph.run(Task(steps=steps), out_dir=tmp_path)
        seen += part
    assert seen == [[0, 1], [2, 3], [4, 5], [6], [0, 1], [2, 3]]
    assert graph.global_counters.epochs["train"] == 1


def test_endless_and_filtered_grain_datasets():
    graph, seen = host_graph(grain_rows().filter(lambda row: row["id"] % 2 == 0).repeat(), None)
    graph.run(Task(steps=6))
    assert seen == [0, 2, 4, 6, 0, 2]


def test_rows_are_stacked_field_by_field():
    graph = HyperGraph()
    data = graph.add("data", DatasetNode([({"text": text, "ids": [n, n]}, n) for n, text in enumerate("ab")], 2))
    graph.run(Task(steps=1))
    inputs, labels = data.forward()
    assert (inputs["text"], inputs["ids"].tolist(), labels.tolist()) == (["a", "b"], [[0, 0], [1, 1]], [0, 1])


def test_the_next_batch_is_read_during_the_step():
    read = [threading.Event() for _ in range(3)]

    class Source:
        def __len__(self):
            return 3

        def __getitem__(self, index):
            read[index].set()
            return index

    graph = HyperGraph()
    graph.add("data", DatasetNode(Source()))
    waiter = graph.add("waiter", Node(lambda n, x: read[2].wait(30)))
    graph.run(Task(steps=1))
    assert waiter.forward()


def test_a_broken_row_stops_the_step_that_needs_it():
    def stream(epoch):
        yield from rows(2)
        raise ValueError("line 3 is broken")

    graph, seen = host_graph(stream, 1)
    with pytest.raises(ValueError, match="line 3"):
        graph.run(Task(steps=5))
    assert seen == [[0], [1]]


@pytest.mark.parametrize(
    ("source", "shuffle", "message"),
    [
        ([], False, "no rows"),
        ([{"id": [1]}, {"id": [1, 2]}], False, "'id' has several shapes"),
        ([{"id": 1}, {"di": 1}], False, "different fields"),
        ({"id": [1], "x": [1, 2]}, False, "equally long"),
        (iter([]), False, "only once"),
        (lambda epoch: iter(rows()), True, "can't be shuffled"),
    ],
)
def test_bad_sources_are_named(source, shuffle, message):
    with pytest.raises(ValueError, match=message):
        host_graph(source, shuffle=shuffle)[0].run(Task(steps=1))
