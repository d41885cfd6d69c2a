"""Each option reaches the prompts or is named in a warning. These models have no weights, so loading them fails."""

import io
import json
import math

import pytest
from PIL import Image

from easydel.infra.etils.notices import warn_once
from easydel.trainers.data.sources.readers import Row
from easydel.trainers.opening import open_exam
from easydel.trainers.scoring.questions import ImageQuestion
from easydel.trainers.scoring.writing import Writer
from tests.models import towers
from tests.trainers import tiny
from tests.trainers.data.bench import spell, turn
from tests.trainers.data.tokenizers import write_tokenizer

RENDERED = turn("user", "Hi") + "<|im_start|>assistant\n"


@pytest.fixture(autouse=True)
def models(tmp_path, easydel):
    warn_once.cache_clear()
    (write_tokenizer(tmp_path / "writer") / "config.json").write_text(json.dumps(tiny.LLAMA))
    towers.describe(write_tokenizer(tmp_path / "seer"), "llava")
    towers.describe(write_tokenizer(tmp_path / "classifier"), "bert", architectures=["BertForSequenceClassification"])
    tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "a", "label": 0}, {"text": "b", "label": 1}])


@pytest.mark.parametrize("model", ["writer", "seer"])
@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"prompt": "Hi"}, turn("system", "Be brief") + RENDERED),
        ({"prompt": RENDERED}, RENDERED),
        ({"text": "Hi"}, "Hi"),
    ],
)
def test_the_system_prompt_is_in_the_prompt_or_in_a_warning(model, row, prompt, caplog):
    exam = open_exam(model, [row | {"completion": "Yo<|im_end|>"}], system_instruction="Be brief")
    ((_, (example,), _),) = Writer(exam.subject, exam.rows, referenced=True).reading.items()
    assert (spell(example.first.tolist()), example.extra["reference"]) == (prompt, "Yo")
    assert ("eval.system_instruction is ignored" in caplog.text) == ("Be brief" not in prompt)


def test_an_image_alone_gets_the_system_prompt():
    Image.new("RGB", (8, 8)).save(image := io.BytesIO(), "PNG")
    subject = open_exam("seer", [row := {"image": image.getvalue()}], system_instruction="Be brief").subject
    kind = subject.kind(ImageQuestion)
    kind.options = subject.settings.eval
    assert kind.draft(row, Row("row 1", row)).example.extra["prompt"] == "system: Be brief\nuser: <image>"


@pytest.mark.parametrize(
    ("command", "warning"),
    [
        ("eval writer --system Hi", "Ignoring eval.system_instruction, since no metric is named"),
        ("eval classifier --temperature 1", "Ignoring eval.temperature, since the model writes no text"),
        ("predict classifier --output out.jsonl --max-new-tokens 1", "Ignoring eval.max_new_tokens, since the model"),
        ("predict writer --output out.jsonl --max-new-tokens 1", None),
    ],
)
def test_options_for_writing_where_nothing_is_written(command, warning, easydel):
    said = easydel(*command.split(), "--data", "rows.jsonl").err
    assert warning in said if warning else "Ignoring" not in said


def test_vectors_of_two_kinds_never_share_a_file(easydel, tmp_path):
    command = "predict", "writer", "--data", "rows.jsonl", "--output", "out.jsonl", "trainer.trainer_type=embedding"
    easydel(*command)
    tiny.write_rows(tmp_path / "out.jsonl", [{"text": "a", "label": 0, "prediction": [1.0]}])
    assert "Going on after row 1" in easydel(*command).err
    assert "begun with another way to embed" in easydel(*command, "trainer.pooling_strategy=max").err


def test_a_config_s_figures_are_strict_json(easydel, tmp_path, monkeypatch):
    monkeypatch.setattr("easydel.trainers.evaluate", lambda _: {"eval_pearson": math.nan})
    (tmp_path / "run.json").write_text(json.dumps(tiny.config(tmp_path, "classifier")))
    assert easydel("eval", "run.json").out == '{"eval_pearson": null}\n'
