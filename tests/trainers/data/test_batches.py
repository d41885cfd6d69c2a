import json
import pickle
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from easydel.trainers.data.batching.packing import best_fit_decreasing
from tests.trainers.data.bench import chat, documents, exchange, plain

PACKED = {"pack_tokens": True}


def numbered(count, prefix="d", longest=40):
    lengths = np.random.default_rng(0).integers(0, longest, count)
    return [{"text": f"{prefix}{number}" + "." * length} for number, length in enumerate(lengths)]


def expected(rows):
    return Counter(plain(row["text"]) for row in rows)


def same(first, second):
    return len(first) == len(second) and all(
        np.array_equal(a[name], b[name]) for a, b in zip(first, second, strict=True) for name in a
    )


def test_a_packed_row_by_hand(bench):
    rows = [
        {"input_ids": [1, 2, 3]},
        {"input_ids": [4, 5, 6, 7, 8, 9]},
        {"input_ids": [7, 8, 9], "loss_mask": [1, 0, 1]},
    ]
    batch = bench.batch(rows, "tokens", 3, max_length=7, mixture=PACKED)
    assert batch["input_ids"].tolist() == [[1, 2, 3, 7, 8, 9, 256], [4, 5, 6, 7, 8, 9, 256], [256] * 7]
    assert batch["segment_ids"].tolist() == [[1, 1, 1, 2, 2, 2, 0], [1, 1, 1, 1, 1, 1, 0], [0] * 7]
    assert batch["targets"].tolist() == [[2, 3, -100, -100, 9, -100, -100], [5, 6, 7, 8, 9, -100, -100], [-100] * 7]


def test_changing_a_token_leaves_its_packed_neighbour_alone(bench):
    before, after = (
        bench.batch([{"text": first}, {"text": "xyz"}], "tokens", 1, mixture=PACKED) for first in ("abc", "abd")
    )
    neighbour = before["segment_ids"] == 2
    assert neighbour.sum() == 4
    assert all((before[name][neighbour] == after[name][neighbour]).all() for name in before)


def test_three_rows_fill_a_batch_of_eight_with_padding(bench):
    (batch,) = bench.prepare(numbered(3)).train.batches(0, 8)
    assert batch["segment_ids"].any(axis=1).tolist() == [True] * 3 + [False] * 5
    assert (batch["targets"][3:] == -100).all()


@pytest.mark.parametrize(("count", "steps", "width"), [(3, 1, 128), (90, 2, 640), (155, 2, 1024)])
def test_a_short_epoch_gets_narrower_rows_and_no_more_steps(bench, count, steps, width):
    rows = [{"input_ids": [number] * 100} for number in range(count)]
    batches = list(bench.prepare(rows, mixture=PACKED, max_length=1024).train.batches(0, 8))
    assert [batch["input_ids"].shape for batch in batches] == [(8, width)] * steps
    assert sum(np.count_nonzero(batch["segment_ids"]) for batch in batches) == 100 * count


@pytest.mark.parametrize("pack", [True, False])
def test_an_epoch_has_each_row_once_in_a_seeded_order(bench, pack):
    rows = numbered(101, longest=200)

    def epoch(number, seed):
        split = bench.prepare(rows, mixture={"pack_tokens": pack}, shuffle_train_dataset=True, seed=seed).train
        batches = split.batches(number, 2, 3)
        assert len(batches) == 3 * split.steps(number, 2, 3)
        return documents(batches)

    first = epoch(0, 0)
    assert Counter(first) == Counter(epoch(1, 0)) == expected(rows)
    assert epoch(0, 0) == first
    assert first not in (epoch(1, 0), epoch(0, 1))


@pytest.mark.parametrize("pack", [True, False])
def test_accumulation_and_processes_only_divide_the_same_rows(bench, pack):
    split = bench.prepare(numbered(50, longest=200), mixture={"pack_tokens": pack}, shuffle_train_dataset=True).train
    whole = split.batches(0, 8)
    shares = [split.batches(0, 4, 2, (index, 2)) for index in range(2)]
    assert len(shares[0]) == len(shares[1]) == 2 * len(whole)
    for step, batch in enumerate(whole):
        parts = [share[2 * step + micro]["input_ids"] for micro in range(2) for share in shares]
        assert np.array_equal(np.concatenate(parts), batch["input_ids"])
    with pytest.raises(ValueError, match="4 rows can't be shared among 3"):
        split.batches(0, 4, 1, (0, 3))


def test_any_position_is_reached_without_replay_in_another_process(bench):
    rows, options = numbered(60), {"mixture": PACKED, "shuffle_train_dataset": True, "max_length": 64}
    everything = list(bench.prepare(rows, **options).train.batches(2, 2))
    restored = pickle.loads(pickle.dumps(bench.prepare(rows, **options).train))
    assert same(list(restored.batches(2, 2)[5:]), everything[5:])


@settings(max_examples=50, deadline=None, database=None)
@given(st.lists(st.integers(1, 20), min_size=1, max_size=40))
def test_packing_equals_the_textbook_algorithm(lengths):
    rows = []
    for length in sorted(lengths, reverse=True):
        fitting = [index for index, used in enumerate(rows) if used + length <= 20]
        if fitting:
            rows[max(fitting, key=rows.__getitem__)] += length
        else:
            rows.append(length)
    assert np.bincount(best_fit_decreasing(np.array(lengths), 20), lengths).tolist() == rows


def test_packing_windows_lose_nothing_and_fill_rows(bench, monkeypatch):
    monkeypatch.setattr("easydel.trainers.data.batching.packing._PACKING_WINDOW", 250)
    rows = numbered(800, longest=60)
    batches = list(bench.prepare(rows, mixture=PACKED, shuffle_train_dataset=True).train.batches(0, 1))
    assert Counter(documents(batches)) == expected(rows)
    assert np.mean([batch["segment_ids"] > 0 for batch in batches]) > 0.97


def test_buckets_bound_padding_and_shapes(bench):
    lengths = np.random.default_rng(0).lognormal(5, 0.8, 600).clip(2, 1024).astype(int)
    rows = [{"input_ids": [1] * length} for length in lengths.tolist()]
    batches = list(bench.prepare(rows, max_length=1024, shuffle_train_dataset=True).train.batches(0, 4, 2))
    widths = [batch["input_ids"].shape[1] for batch in batches]
    assert 1 < len(set(widths)) <= 4
    assert widths[::2] == widths[1::2] != sorted(widths[::2])
    assert lengths.sum() / (4 * sum(widths)) > 0.6


@pytest.mark.parametrize("length", [19, 20, 23])
def test_long_plain_text_is_split(bench, length):
    text = "abcdefghijklmnopqrstuvwxyz"[:length]
    data = bench.prepare([{"text": text}], max_length=10)
    pieces = documents(data.train.batches(0, 2))
    assert "".join(pieces).replace("«", "").replace("»", "") == text + "<|im_end|>"
    assert all("«" in piece for piece in pieces)
    assert f"1 kept, 0 truncated, 0 dropped, 0 skipped; {len(pieces)} examples" in data.summary()


def test_truncated_and_dropped_rows_are_counted(bench):
    rows = [{"messages": chat(*texts)} for texts in (("a", "b"), ("a", "b" * 50), ("a" * 50, "b"), ("a",))]
    data = bench.prepare(rows, max_length=24)
    assert documents(data.train.batches(0, 2)) == [
        exchange("a", "b"),
        exchange("a", "b").replace("b<|im_end|>»\n", "bbbb»"),
    ]
    assert "4 rows: 2 kept, 1 truncated, 2 dropped, 0 skipped" in data.summary()
    with pytest.raises(ValueError, match=r"none has a target within 8 tokens; raise trainer\.max_length"):
        bench.prepare(rows, max_length=8)


@pytest.mark.parametrize(("amount", "count"), [(10, 10), (3, 3), (0.001, 1)])
def test_held_out_rows_are_whole_and_never_trained_on(bench, amount, count):
    rows = [{"input_ids": [65 + number] * 12} for number in range(40)]
    data, reseeded = (
        bench.prepare(rows, max_length=8, mixture={"eval_fraction": amount}, seed=seed) for seed in (0, 1)
    )
    train, held = (Counter(text[0] for text in documents(split.batches(0, 3))) for split in (data.train, data.eval))
    assert list(held.values()) == [2] * count
    assert list(train.values()) == [2] * (40 - count)
    assert not train & held
    assert same(list(data.eval.batches(0, 3)), list(reseeded.eval.batches(1, 3)))


def test_holding_out_everything_is_refused(bench):
    with pytest.raises(ValueError, match="holds out 3 of 3 rows"):
        bench.prepare(numbered(3), mixture={"eval_fraction": 3})


def test_each_source_is_named_with_its_counts(bench):
    informs = (
        {"data_files": bench.write("a.txt", "x" * 30 + "\nshort\n")},
        {"data_files": [{"text": "ab"}, {"text": "", "id": 1}]},
    )
    assert bench.prepare(informs, max_length=16).sources == [
        {"name": "a.txt", "rows": 2, "kept": 2, "examples": 3},
        {"name": "mixture.informs[1].data_files", "rows": 2, "kept": 1, "examples": 1},
    ]
    assert bench.prepare("a.txt", mixture={"streaming": True}).sources == [{"name": "a.txt"}]


def test_separate_evaluation_files(bench):
    data = bench.prepare(numbered(4), inform={"eval_files": bench.write("eval.txt", "one\n" + "two" * 60)})
    assert documents(data.eval.batches(0, 8)) == [plain("one"), plain("two" * 60)]
    assert Counter(documents(data.train.batches(0, 8))) == expected(numbered(4))


@pytest.mark.parametrize("shuffle", [True, False])
def test_weights_set_each_share_and_nothing_repeats_early(bench, shuffle):
    small, large = numbered(10, "s"), numbered(70, "l")
    informs = {"data_files": small, "weight": 3}, {"data_files": large, "eval_files": numbered(2, "e")}
    split = bench.prepare(informs, shuffle_train_dataset=shuffle).train
    epochs = [documents(split.batches(epoch, 4)) for epoch in range(3)]
    assert all(Counter(text[0] for text in epoch) == {"s": 60, "l": 20} for epoch in epochs)
    assert {text[0] for text in epochs[0][:20]} == {"s", "l"}
    seen = Counter(text for epoch in epochs for text in epoch)
    assert {(text[0], times) for text, times in seen.items()} == {("s", 18), ("l", 1)}


class TestStreams:
    @pytest.fixture(autouse=True)
    def short_windows(self, monkeypatch):
        monkeypatch.setattr("easydel.trainers.data.batching.stream._WINDOW_STEPS", 3)

    def split(self, bench, data, pack=True, mixture=(), **settings):
        mixture = {"streaming": True, "pack_tokens": pack, **dict(mixture)}
        return bench.prepare(data, mixture=mixture, max_length=64, shuffle_train_dataset=True, **settings).train

    @pytest.mark.parametrize("pack", [True, False])
    def test_every_row_once_and_alike_on_every_process(self, bench, pack):
        rows = numbered(90)
        split = self.split(bench, [bench.write("a.jsonl", rows[:40]), bench.write("b.jsonl", rows[40:])], pack)
        whole = list(split.batches(0, 2, 2))
        assert Counter(documents(whole)) == expected(rows)
        assert len(whole) % 2 == 0
        assert same(list(split.batches(0, 2, 2, (1, 2))), [{name: a[1:] for name, a in b.items()} for b in whole])

    def test_every_position_resumes_exactly(self, bench):
        rows = numbered(50)
        informs = (
            {"data_files": [bench.write("a.jsonl", rows[:20]), bench.write("b.jsonl", rows[20:])], "weight": 1},
            {"data_files": numbered(7, "s"), "weight": 1},
        )
        stream = self.split(bench, informs).batches(0, 2)
        iterator, states, batches = iter(stream), [], []
        for batch in iterator:
            batches.append(batch)
            states.append(iterator.get_state())
        seen = Counter(documents(batches))
        assert all(seen[text] == 1 for text in expected(rows))
        assert {seen[text] for text in expected(numbered(7, "s"))} == {7, 8}
        for done, state in enumerate(states, 1):
            resumed = iter(stream)
            resumed.set_state(json.loads(json.dumps(state)))
            assert same(list(resumed), batches[done:])

    def test_a_broken_row_is_reported_on_reaching_it_and_not_read_again(self, bench):
        path = bench.write("rows.jsonl", [*numbered(30), {"foo": 1}])
        iterator = iter(self.split(bench, path, False).batches(0, 2))
        batches = [next(iterator) for _ in range(8)]
        state = iterator.get_state()
        with pytest.raises(ValueError, match=r"rows\.jsonl, line 31"):
            list(iterator)
        skipping = self.split(bench, path, False, {"skip_broken_rows": True})
        assert same(list(skipping.batches(0, 2))[:8], batches)

        bench.write("rows.jsonl", [{"foo": 1}, *numbered(30)[1:]])
        resumed = iter(self.split(bench, path, False).batches(0, 2))
        resumed.set_state(state)
        assert len(list(resumed)) == 7

    def test_an_empty_stream_is_an_error(self, bench):
        with pytest.raises(ValueError, match="no row to train on"):
            next(iter(self.split(bench, bench.write("rows.jsonl", "\n")).batches(0, 2)))
