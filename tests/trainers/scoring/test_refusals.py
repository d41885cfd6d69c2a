"""What `eval` and `predict` say before any weights load. These models have none, so loading would fail."""

import json

import pytest

from tests.models import towers
from tests.trainers import tiny
from tests.trainers.data.tokenizers import write_tokenizer

LABELS = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "bad", "1": "good"}}
FILES = {
    "chats.jsonl": tiny.chats(3),
    "prompts.jsonl": [{"prompt": "a"}, {"prompt": "b" * 600}],
    "reviews.jsonl": [{"review": "a", "label": "good"}],
    "texts.jsonl": [{"text": "a", "label": "good"}, {"text": "b", "label": "fair"}],
    "done.jsonl": [{"text": "a", "prediction": "good"}],
    "empty.jsonl": [],
}


@pytest.fixture(autouse=True)
def files(tmp_path):
    (write_tokenizer(tmp_path / "writer") / "config.json").write_text(json.dumps(tiny.LLAMA))
    towers.describe(write_tokenizer(tmp_path / "classifier"), "bert", **LABELS)
    towers.describe(write_tokenizer(tmp_path / "encoder"), "bert", architectures=["BertModel"])
    towers.describe(write_tokenizer(tmp_path / "masked"), "bert", architectures=["BertForMaskedLM"])
    towers.describe(write_tokenizer(tmp_path / "tagger"), "bert", architectures=["BertForTokenClassification"])
    for name, rows in FILES.items():
        tiny.write_rows(tmp_path / name, rows)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("eval writer --data chats.jsonl --metric rogue", "did you mean 'rouge'?"),
        ("eval writer --data chats.jsonl --metric f1", "f1 is for a model that gives a class"),
        ("eval classifier --data texts.jsonl --metric bleu", "bleu is for a model that writes text"),
        ("eval writer --data chats.jsonl --metric nowhere:judge", "can't import nowhere:judge"),
        ("eval writer --data chats.jsonl --metric exact_match --pattern (", "is not a regular expression"),
        ("eval writer --data chats.jsonl eval.max_new_tokens=0", "eval.max_new_tokens: expected an integer >= 1"),
        ("eval writer --data prompts.jsonl --metric wer", "line 1: found the columns 'prompt', but a metric needs"),
        ("eval writer --data reviews.jsonl", "line 1: found the columns 'review', 'label'"),
        ("eval classifier --data reviews.jsonl", "'review', 'label', but the input is in text"),
        ("eval classifier --data reviews.jsonl --format-fields body=prose", "the data's columns are 'label', 'review'"),
        ("eval classifier --data prompts.jsonl", "a score needs the right answer, in label"),
        ("eval classifier --data texts.jsonl", "line 2: the label 'fair' is none of the model's (bad, good)"),
        ("eval encoder --data texts.jsonl", "encoder has no head"),
        ("eval masked --data texts.jsonl", "masked is a BertForMaskedLM, which has no head that classifies"),
        ("predict tagger --data texts.jsonl --output out.jsonl", "BertForTokenClassification, which has no head"),
        ("eval classifier --data texts.jsonl --labels a,b", "is for a model such as CLIP"),
        ("eval writer --data chats.jsonl --pattern x", "is for exact_match"),
        ("predict classifier --data texts.jsonl --output out.csv", "Name a .jsonl file"),
        ("eval writer --data chats.jsonl model.task=token-classification", "no model here has a head for"),
        ("eval writer --data missing.jsonl", "missing.jsonl"),
        ("eval writer --data empty.jsonl", "empty.jsonl is empty"),
        ("eval writer --data chats.jsonl --output texts.jsonl", "is not an earlier output"),
        ("eval writer", "add --data FILE"),
        ("predict writer --data prompts.jsonl --output out.jsonl", "line 2: the prompt has 6"),
        ("predict classifier --data done.jsonl --output out.jsonl", "has a column 'prediction'"),
        ("predict classifier --data texts.jsonl --output texts.jsonl", "its line 1 is not the prediction for"),
        ("predict classifier --data texts.jsonl --output done.jsonl", "its line 1 is not the prediction for"),
        ("predict classifier --data texts.jsonl --output writer", "is not a plain file"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(command, expected, easydel, tmp_path):
    before = {path: path.read_bytes() for path in tmp_path.glob("*.json*")}
    result = easydel(*command.split())
    assert (result.status, result.out) == (1, "") and expected in result.err, result.err
    assert {path: path.read_bytes() for path in tmp_path.glob("*.json*")} == before
