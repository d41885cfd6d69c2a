"""A pandas DataFrame as rows."""

import numpy as np
import pandas as pd
import pytest

from easydel.infra.elarge_model import load_settings
from easydel.trainers.data.sources.informs import read_rows
from tests.trainers.data.bench import chat, plain


def rows(frame):
    settings = load_settings({"model": {"name_or_path": "m"}, "mixture": {"informs": [{"data_files": frame}]}})
    return list(read_rows(settings))


def test_cells_are_pythons_values_and_every_kind_of_gap_is_none():
    columns = {
        "text": pd.array(["a", None], "string"),
        "label": pd.array([pd.NA, 7], "Int64"),
        "score": [0.5, np.nan],
        "good": pd.array([True, None], "boolean"),
        "day": [pd.NaT, pd.NaT],
        3: pd.Categorical(["x", "y"]),
    }
    found = rows(pd.DataFrame(columns, index=[9, 9]))
    assert found == [
        {"text": "a", "label": None, "score": 0.5, "good": True, "day": None, "3": "x"},
        {"text": None, "label": 7, "score": None, "good": None, "day": None, "3": "y"},
    ]
    assert (type(found[0]["good"]), type(found[1]["label"])) == (bool, int)


def test_a_frame_reads_as_its_rows_do(bench):
    chats = [{"messages": chat("a", "b")}, {"messages": chat("c", "d", "e", "f")}]
    pd.DataFrame(chats).to_parquet("a.parquet")
    for frame in (
        pd.DataFrame(chats),
        pd.read_parquet("a.parquet"),
        pd.read_parquet("a.parquet", dtype_backend="pyarrow"),
    ):
        assert bench.read(frame) == bench.read(chats)
    frame = pd.DataFrame({"text": ["a", "b"]})
    assert bench.read({"train": frame}, inform={"split": "train[1:]"}) == [plain("b")]
    frame.loc[1, "text"] = "edited"
    assert bench.read({"train": frame}, inform={"split": "train[1:]"}) == [plain("edited")]


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pd.DataFrame([["a", "b"]], columns=["text", "text"]), "two columns named 'text'"),
        (pd.DataFrame({"text": []}), "it has no rows"),
        (pd.DataFrame({"prompt": ["a", "b"], "completion": ["c", None]}), "row 2.*'completion'"),
    ],
)
def test_a_frames_fault_is_named(bench, frame, message):
    with pytest.raises(ValueError, match=message):
        bench.read(frame)
