"""`mixture.eval_fraction`: a row's side depends on the row alone."""

import json
import re

import pytest

from tests.trainers.data.bench import chat, documents
from tests.trainers.data.tokenizers import CHATML


def rows(numbers):
    return [{"messages": chat(f"q{number}", "a" * (1 + number % 7))} for number in numbers]


def sides(bench, data, amount, **settings):
    """The numbers of the rows that are trained on, and of those that are held out."""
    prepared = bench.prepare(data, mixture={"eval_fraction": amount}, **settings)
    texts = ("".join(documents(split.batches(0, 64))) for split in (prepared.train, prepared.eval))
    return [sorted(map(int, re.findall(r"q(\d+)", text))) for text in texts]


def test_a_fraction_s_rows_stay_whatever_is_added_moved_or_set(bench):
    old = rows(range(200))
    _, held = sides(bench, old, 0.2)
    assert 23 <= len(held) <= 57  # 40, within three deviations
    _, more = sides(bench, ({"data_files": rows(range(200, 260))}, {"data_files": old}), 0.2)
    assert more[: len(held)] == held
    assert more[len(held)] >= 200

    table = "id\tMessages\n" + "".join(f"{n}\t{json.dumps(row['messages'])}\n" for n, row in enumerate(old[:90]))
    files = [bench.write("b.jsonl", old[:89:-1]), bench.write("a.tsv", table)]
    assert sides(bench, files, 0.2, seed=3, max_length=26, model={"chat_template": "!" + CHATML})[1] == held
    assert set(held) < set(sides(bench, old, 0.3)[1])


def test_a_count_never_holds_out_a_row_that_was_trained_on(bench):
    trained, held = sides(bench, rows(range(60)), 10)
    assert len(held) == 10
    assert sides(bench, rows(range(60))[::-1], 10)[1] == held
    _, later = sides(bench, rows(range(70)), 10)
    assert len(later) == 10
    assert set(later) & set(held)
    assert not set(later) & set(trained)


@pytest.mark.parametrize("amount", [0.3, 5])
def test_copies_share_a_side(bench, amount):
    trained, held = sides(bench, [row | {"id": n} for n, row in enumerate(rows(range(20)) * 3)], amount)
    assert not set(trained) & set(held)
    assert len(held) >= 5


@pytest.mark.parametrize(("amount", "sizes"), [(0.0001, [2, 1]), (0.9999, [1, 2]), (2, [1, 2])])
def test_neither_side_of_a_tiny_data_set_is_empty(bench, amount, sizes):
    assert list(map(len, sides(bench, rows(range(3)), amount))) == sizes


def test_rows_that_are_all_alike_are_split_with_a_warning(bench, caplog):
    assert sides(bench, rows([1] * 4), 0.25) == [[1, 1, 1], [1]]
    assert "trained on too" in caplog.text
    with pytest.raises(ValueError, match="leaves none to train on"):
        sides(bench, rows([1]), 0.25)


def test_the_fingerprint_tells_the_same_examples_with_another_split(bench):
    spelt = [
        {"question": row["messages"][0]["content"], "answer": row["messages"][1]["content"]} for row in rows(range(40))
    ]
    first, second = (
        bench.prepare(data, mixture={"eval_fraction": 0.5}).fingerprint for data in (rows(range(40)), spelt)
    )
    assert first["content"] == second["content"]
    assert first != second
