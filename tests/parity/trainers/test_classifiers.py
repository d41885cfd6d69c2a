"""Sentence pairs, regression and multi-label rows against transformers, and `eval`'s figures against the libraries."""

import csv

import numpy as np
import pytest
import torch
import transformers
from scipy import stats
from sklearn import metrics

from easydel.trainers import predict, score, train
from tests.trainers import tiny

SENTENCE = "the quick brown fox jumps over a lazy dog while seven wizards quietly vex Bob"
WORDS = SENTENCE.split()
# Either text may be the longer, and neither, one or both must be cut to fit 16 tokens.
PAIRS = [
    (" ".join(WORDS[n : n + a]), " ".join(WORDS[-b:]))
    for n, (a, b) in enumerate([(2, 3), (12, 2), (2, 13), (9, 9), (10, 8), (7, 11), (1, 1), (4, 5)])
]
TAGS = "abc"
PROBLEMS = {
    "single_label_classification": ([TAGS[n % 3] for n in range(8)], [n % 3 for n in range(8)]),
    "regression": ([n / 4 for n in range(8)], [n / 4 for n in range(8)]),
    "multi_label_classification": (
        [[tag for bit, tag in enumerate(TAGS) if n >> bit & 1] for n in range(8)],
        [[float(n >> bit & 1) for bit in range(3)] for n in range(8)],
    ),
}


def write_model(folder, name, outputs):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 48}
    still = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0, "initializer_range": 0.3}
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(name, num_labels=outputs, **sizes, **still)
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)
    return folder


def forward(folder, labels):
    model, report = transformers.AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    inputs = tokenizer(
        *map(list, zip(*PAIRS, strict=True)), truncation=True, max_length=16, padding=True, return_tensors="pt"
    )
    return model, model(**inputs, labels=torch.tensor(labels))


def reference_figures(problem, logits, labels):
    if problem == "regression":
        given = logits[:, 0]
        errors = {"mse": metrics.mean_squared_error(labels, given), "mae": metrics.mean_absolute_error(labels, given)}
        return errors | {"pearson": stats.pearsonr(labels, given)[0], "spearman": stats.spearmanr(labels, given)[0]}
    given = logits.argmax(1) if problem.startswith("single") else logits > 0
    return {"accuracy": metrics.accuracy_score(labels, given), "f1": metrics.f1_score(labels, given, average="macro")}


@pytest.mark.parametrize(
    ("name", "problem"),
    [*(("google-bert/bert-base-cased", problem) for problem in PROBLEMS), ("FacebookAI/roberta-base", "regression")],
)
def test_pairs_from_a_csv_train_export_and_score_as_in_transformers(name, problem, tmp_path):
    cells, labels = PROBLEMS[problem]
    base, data = write_model(tmp_path / "base", name, 1 if problem == "regression" else 3), tmp_path / "pairs.csv"
    with data.open("w", newline="") as file:
        rows = [(*pair, cell) for pair, cell in zip(PAIRS, cells, strict=True)]
        csv.writer(file).writerows([("premise", "hypothesis", "label"), *rows])
    trainer = {"total_batch_size": 8, "max_length": 16, "max_training_steps": 3}
    config = tiny.config(tmp_path, base, trainer=trainer, mixture={"informs": [{"data_files": str(data)}]})
    run = train(config).folder

    model, output = forward(base, labels)
    output.loss.backward()
    norm = torch.nn.utils.get_total_norm([weight.grad for weight in model.parameters()])
    first = tiny.metrics(run)[0]
    assert model.config.problem_type == problem  # as transformers infers it from such labels
    assert (first["loss"], first["grad_norm"]) == pytest.approx((output.loss.item(), norm.item()), rel=1e-4)

    saved = transformers.AutoConfig.from_pretrained(run / "export")
    assert (saved.problem_type or "single_label_classification") == problem
    output = forward(run / "export", labels)[1]
    logits, options = output.logits.detach(), {"overrides": ["trainer.max_length=16"]}
    expected = reference_figures(problem, logits.numpy(), np.array(labels)) | {"loss": output.loss.item()}
    figures, found = score(run, data, **options), predict(run / "export", data, **options)
    assert {name: figures[f"eval_{name}"] for name in expected} == pytest.approx(expected, abs=1e-4)
    for line, row in zip(found, logits, strict=True):
        if problem == "regression":
            assert line["prediction"] == pytest.approx(row.item(), abs=1e-4)
        elif problem.startswith("single"):
            assert line["prediction"] == saved.id2label[row.argmax().item()]
            assert line["probability"] == pytest.approx(row.softmax(0).max().item(), abs=1e-4)
        else:
            assert line["prediction"] == [saved.id2label[index] for index in range(3) if row[index] > 0]
            assert line["probability"] == pytest.approx(row.sigmoid()[row > 0].tolist(), abs=1e-4)
