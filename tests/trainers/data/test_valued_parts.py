"""LLaMA-Factory's newer rows: parts written as {type, value}, and `chosen_messages`."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from easydel.infra.etils.notices import warn_once
from easydel.trainers.data.chat.llama_factory import with_usual_parts
from easydel.trainers.data.chat.messages import messages_of
from easydel.trainers.data.kinds.vision_chat import with_image_parts
from tests.trainers import tiny
from tests.trainers.data.bench import documents, exchange, turn


def said(role, weight=0.0, **parts):
    content = [{"type": kind, "value": value} for kind, value in parts.items()]
    return {"role": role, "content": content, "loss_weight": weight}


def read(*messages):
    return messages_of(with_usual_parts({"messages": messages})["messages"], "messages")


ASKED = said("user", text="Hi")


@pytest.mark.parametrize("as_parquet", [False, True])
def test_a_chat_is_trained_where_its_weight_is_one(bench, caplog, as_parquet):
    warn_once.cache_clear()
    rows = [{"messages": [ASKED, said("assistant", text="No"), ASKED, said("assistant", 1.0, text="Yes")]}]
    pq.write_table(pa.Table.from_pylist(rows), path := bench.folder / "rows.parquet")
    expected = turn("user", "Hi") + turn("assistant", "No") + exchange("Hi", "Yes")
    assert bench.read(str(path) if as_parquet else rows) == [expected] and not bench.warnings(caplog)


def test_pairs(bench, caplog):
    warn_once.cache_clear()
    row = {f"{side}_messages": [ASKED, said("assistant", 1.0, text=side)] for side in ("chosen", "rejected")}
    assert documents([bench.batch([row], "pairs")]) == [exchange("Hi", "chosen"), exchange("Hi", "rejected")]
    assert not bench.warnings(caplog)
    assert documents([bench.batch([row], "unpaired")]) == documents(
        [bench.batch([{"prompt": "Hi", "chosen": "chosen", "rejected": "rejected"}], "unpaired")]
    )
    assert bench.batch([row], "prompts", 1)["input_ids"].tolist() == (
        bench.batch([{"prompt": "Hi", "chosen": "a", "rejected": "b"}], "prompts", 1)["input_ids"].tolist()
    )


@pytest.mark.parametrize("rules", [1, 2, 3])
def test_earlier_editions_still_skip_these_rows(bench, rules):
    mixture, new = {"rules": rules, "skip_broken_rows": True}, rules == 3
    chat = [ASKED, said("assistant", 1.0, text="Yes")]
    rows = [{"prompt": "A", "completion": "B"}, {"messages": chat}, {"messages": json.dumps(chat)}]
    assert bench.read(rows, mixture=mixture) == [exchange("A", "B"), *[exchange("Hi", "Yes")] * 2 * new]
    pair = {f"{side}_messages": tiny.chat("Hi", side)["messages"] for side in ("chosen", "rejected")}
    batch = bench.batch([{"prompt": "A", "chosen": "B", "rejected": "C"}, pair], "pairs", mixture=mixture)
    assert len(documents([batch])) == 2 + 2 * new


def test_reasoning_and_calls_become_fields():
    reply = said("assistant", 1.0, reasoning="Hm", tool_call='{"name": "tide", "arguments": {"port": "Oban"}}')
    call = {"type": "function", "function": {"name": "tide", "arguments": {"port": "Oban"}}}
    fields = {"content": "", "reasoning_content": "Hm", "tool_calls": [call]}
    assert read(reply) == [reply | fields]


def test_an_image_keeps_its_place():
    (message,), images = with_image_parts(read(said("user", text="Hi", image_url="a.png")), [])
    assert message["content"] == [{"type": "text", "text": "Hi"}, {"type": "image"}]
    assert [image["image"] for image in images] == ["a.png"]


@pytest.mark.parametrize(
    ("part", "message"),
    [({"video_url": "a.mp4"}, "media that can't be read"), ({"image_url": "a"}, "image"), ({"tool_call": "{"}, "JSON")],
)
def test_what_cannot_be_read_breaks_the_row(bench, part, message):
    with pytest.raises(ValueError, match=message):
        bench.read([{"messages": [ASKED, said("assistant", 1.0, **part)]}])
