"""`embedding`: its rows, its negatives, its rankings, and a run from end to end."""

import csv
import json
import math

import jax
import numpy as np
import pytest

from easydel.infra.elarge_model import ConfigError, load_settings, validate
from easydel.infra.elarge_model.cli import main
from easydel.infra.factory import TaskType
from easydel.modules import load_model
from easydel.trainers import export, predict, score, train
from easydel.trainers.data import load_tokenizer, prepare_data
from easydel.trainers.data.kinds.recipe import FILES, Recipe
from easydel.trainers.methods import find_method
from easydel.trainers.opening import open_exam
from easydel.trainers.scoring.embedding import Embedder
from easydel.trainers.scoring.search import rankings
from tests.trainers import tiny
from tests.trainers.data.tokenizers import write_tokenizer

TRIPLETS = [{"query": f"{n}?", "positive": f"is {n}" + "!" * (n % 3), "negative": f"not {n + 1}"} for n in range(12)]


def describe(folder, modules=("Transformer", "Pooling"), pooling=None, network=None, **model):
    """Adds sentence-transformers' files."""
    paths = ["", *(f"{n}_{name}" for n, name in enumerate(modules[1:], 1))]
    listed = [
        {"idx": n, "name": str(n), "path": paths[n], "type": f"sentence_transformers.models.{name}"}
        for n, name in enumerate(modules)
    ]
    contents = listed, model, network or {}, {"word_embedding_dimension": 32} | (pooling or {})
    (folder / "1_Pooling").mkdir(exist_ok=True)
    for name, content in zip(FILES, contents, strict=True):
        (folder / name).write_text(json.dumps(content))
    return folder


@pytest.fixture
def weightless(tmp_path):
    folder = write_tokenizer(tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(tiny.LLAMA))
    return folder


def config(folder, model, rows=TRIPLETS, mixture=None, **trainer):
    return tiny.config(folder, model, rows, mixture=mixture or {}, trainer={"trainer_type": "embedding"} | trainer)


def first_batch(given, size=4, shard=(0, 1)):
    settings = load_settings(given).with_value("trainer.shuffle_train_dataset", False)
    data = prepare_data(settings, load_tokenizer(settings.model), "retrieval", tiny.LLAMA)
    return data.train.batches(0, size, shard=shard)[0]


def spelt(batch):
    """Each row's query and documents, since the tokenizer's ids are bytes."""
    rows = [[query, *documents] for query, documents in zip(batch["query_input_ids"], batch["input_ids"], strict=True)]
    texts = [[bytes(ids[ids < 256].tolist()).decode() for ids in row] for row in rows]
    return [list(filter(None, row)) for row in texts if row[0]]


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"question": "q", "answer": 42}, [["q", "42"]]),
        ({"Anchor": "q", "Positive": "p", "Negative": "n"}, [["q", "p", "n"]]),
        ({"query": "q", "pos": ["p", "r"], "neg": ["n", "p", "mm"]}, [["q", "p", "n", "mm"], ["q", "r", "n", "mm"]]),
        (
            {"query": "q", "positive": "p", "negative_10": "k", "negative_2": "m", "negative_1": ""},
            [["q", "p", "m", "k"]],
        ),
        ({"query": "q", "positive_passages": [{"title": "T", "text": "p"}], "negative_passages": []}, [["q", "T p"]]),
        ({"prompt": "q", "chosen": "[1] p", "rejected": "['a'] n"}, [["q", "[1] p", "['a'] n"]]),
        ({"sentence1": "q", "sentence2": "p", "label": 1}, [["q", "p"]]),
    ],
)
def test_rows_as_users_have_them(tmp_path, weightless, row, expected):
    assert spelt(first_batch(config(tmp_path, weightless, [row]))) == expected


@pytest.mark.parametrize("cell", ['["n", "it\'s"]', "['n', \"it's\"]", "['n'\n \"it's\"]"])
def test_a_list_in_a_table(tmp_path, weightless, cell):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["ask", "good", "bad"], ["q", "p", cell]])
    source = {"informs": [{"data_files": str(tmp_path / "rows.csv")}]}
    given = config(tmp_path, weightless, mixture=source, query_field="ask", positive_field="Good", negative_field="bad")
    assert spelt(first_batch(given)) == [["q", "p", "n", "it's"]]


@pytest.mark.parametrize(
    ("row", "trainer", "message"),
    [
        ({"left": "q", "right": "p"}, {}, "needs query and positive"),
        ({"query": "q", "pos": []}, {}, "'pos' is empty"),
        ({"query": " ", "pos": "p"}, {}, "'query' is empty"),
        ({"query": "q", "pos": [17]}, {}, "not numbers or ids"),
        ({"sentence1": "q", "sentence2": "p", "score": 0.2}, {}, "every row must be a match"),
        ({"query": "q", "passage": "p", "label": 0}, {}, "every row must be a match"),
        ({"query": "q", "pos": "p"}, {"loss_type": "triplet"}, "no negative"),
        ({"query": "q", "pos": "p"}, {"negative_field": "bad"}, "trainer.negative_field"),
        ({"query": "q", "pos": "p"}, {"matryoshka_dims": [64]}, "have 32 values"),
        ({"query": "q", "pos": "p"}, {"query_prompt": "x" * 96}, "prompt alone fills"),
    ],
)
def test_what_cant_be_trained_on_is_named(tmp_path, weightless, row, trainer, message):
    with pytest.raises(ValueError, match=message):
        first_batch(config(tmp_path, weightless, [row], **trainer))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"total_batch_size": 1}, "at least 2"),
        ({"margin": 1.0}, "means nothing to the infonce loss"),
        ({"export_format": "gguf"}, "GGUF"),
        ({"metric_for_best_model": "eval_recall"}, "eval_recall_at_10"),
        ({"mixture": {"streaming": True}}, "max_negatives"),
    ],
)
def test_validation_needs_no_model(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        validate(config(tmp_path, "any", **changes))


def test_the_models_own_files_are_honoured(tmp_path, weightless):
    network, prompts = {"max_seq_length": 6, "do_lower_case": True}, {"query": "Q:", "passage": "D:"}
    describe(weightless, pooling={"pooling_mode": "max", "include_prompt": False}, network=network, prompts=prompts)
    given = config(tmp_path, weightless, [{"query": "AB", "pos": "CDEFGH", "neg": ["I", "J"]}], max_negatives=1)
    del given["trainer"]["max_length"]
    batch, recipe = first_batch(given), Recipe.of(load_settings(given))
    assert spelt(batch) == [["q:ab", "d:cdef", "d:i"]]
    assert batch["query_pooled"][0].tolist() == [0, 0, 1, 1, 0, 0]
    assert (recipe.pooling, recipe.normalize) == (["max"], False)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"modules": ("Transformer", "Pooling", "Dense", "Normalize")}, "has a Dense module"),
        ({"modules": ("Transformer",)}, "must list Transformer, Pooling"),
        ({"pooling": {"pooling_mode": "median"}}, "median"),
        ({"network": {"query_length": 32}}, "sets query_length"),
        ({"network": {"max_seq_length": "long"}}, "max_seq_length"),
        ({"model_type": "SparseEncoder"}, "model_type"),
        ({"similarity_fn_name": "manhattan"}, "manhattan"),
    ],
)
def test_a_model_that_we_cant_follow_is_refused(tmp_path, weightless, files, message):
    with pytest.raises(ValueError, match=message):
        Recipe.of(load_settings(config(tmp_path, describe(weightless, **files))))


def test_a_decoder_that_attends_both_ways_is_refused(tmp_path, weightless):
    (weightless / "config.json").write_text(json.dumps(tiny.LLAMA | {"is_causal": False}))
    with pytest.raises(ValueError, match="is_causal"):
        Recipe.of(load_settings(config(tmp_path, weightless)))


def test_predict_reads_the_columns_that_the_run_names(weightless):
    keys = ("trainer_type=embedding", "query_field=text", "positive_field=good")
    exam = open_exam(weightless, [{"text": "a"}, {"good": "b"}], overrides=[f"trainer.{key}" for key in keys])
    items = Embedder(exam.subject, exam.rows).reading.items()
    assert [item.examples[0].extra["role"] for item in items] == ["query", "document"]


def test_padding_and_copies_of_a_match_are_no_negatives(tmp_path, weightless):
    rows = [
        {"query": "a", "pos": ["x", "y"], "neg": "n"},
        {"query": "b", "pos": "x", "neg": ["y", "m"]},
        {"query": "x", "pos": "a"},
    ]
    wrong = {0: "nnm", 1: "nnm", 2: "ynnyma", 3: "ynnym"}
    given = config(tmp_path, weightless, rows)
    shares = [first_batch(given, 6, (process, 2)) for process in range(2)]
    batch = {name: np.concatenate([share[name] for share in shares]) for name in shares[0]}
    table = np.random.default_rng(0).normal(size=(257, 8))
    table /= np.linalg.norm(table, axis=1, keepdims=True)
    expected = 0
    for row, (query, positive, *_) in enumerate(spelt(batch)):
        scores = 20 * table[list((positive + wrong[row]).encode())] @ table[ord(query)]
        expected += np.log(np.exp(scores).sum()) - scores[0]

    method = find_method(load_settings(given), TaskType.BASE_MODULE)
    vectors = (table[batch[name][..., 0]].astype(np.float32) for name in ("query_input_ids", "input_ids"))
    total, count = jax.jit(method.compare)(*vectors, batch)["objective"]
    assert count == 4 and total == pytest.approx(expected, rel=1e-5)


def test_rankings_by_hand():
    documents = np.arange(12.0, 0, -1)[:, None]
    found = rankings(np.array([[1.0], [1.0], [0.0]]), documents, [{0}, {2, 11}, {0}])  # The last has only ties.
    gain = (1 / math.log2(4)) / (1 + 1 / math.log2(3))
    expected = {"recall_at_1": 1, "recall_at_10": 1.5, "mrr_at_10": 1 + 1 / 3, "ndcg_at_10": 1 + gain}
    assert found == pytest.approx({f"eval_{name}": total / 3 for name, total in expected.items()})


def test_data_shows_each_text(tmp_path, weightless, capsys):
    (tmp_path / "run.json").write_text(json.dumps(config(tmp_path, weightless)))
    assert main(["data", str(tmp_path / "run.json")]) == 0
    shown = capsys.readouterr().out
    assert "1?\npositive: is 1!\nnegative: not 2\n" in shown and "lasttoken pooling" in shown


# sentence-transformers' with PyTorch's AdamW, as tests/parity checks.
CURVE = [5.783377, 3.086109, 1.140599, 0.401212]


@pytest.mark.heavy
def test_the_stored_curve(tmp_path, llama):
    trainer = {"total_batch_size": 8, "gradient_accumulation_steps": 2, "shuffle_train_dataset": False}
    run = train(config(tmp_path, llama, max_training_steps=len(CURVE), **trainer)).folder
    assert tiny.losses(run) == pytest.approx(CURVE, abs=1e-4)


@pytest.mark.slow
def test_a_stream_trains_a_loaded_model_that_keeps_its_pooling(tmp_path):
    folder = describe(tiny.write_model(tmp_path / "model"), pooling={"pooling_mode": "max"})
    model = load_model(folder, task=TaskType.BASE_MODULE, from_scratch=True, seed=1)
    run = train(config(tmp_path, folder, mixture={"streaming": True}, max_negatives=2), model=model).folder
    assert json.loads((run / "export/1_Pooling/config.json").read_text())["pooling_mode_max_tokens"]
    assert (run / "starting_model").is_dir() and np.isfinite(tiny.losses(run)).all()


def test_only_an_embedding_model_is_opened_as_one(weightless):
    def task(*overrides):
        return open_exam(weightless, TRIPLETS, overrides=overrides).subject.task

    assert (task(), task("trainer.trainer_type=embedding")) == (TaskType.CAUSAL_LM, TaskType.BASE_MODULE)
    describe(weightless)
    assert (task(), task("model.task=causal-language-model")) == (TaskType.BASE_MODULE, TaskType.CAUSAL_LM)
    describe(weightless, model_type="CrossEncoder")
    assert task() is TaskType.CAUSAL_LM


@pytest.mark.heavy
def test_a_run_from_end_to_end(tmp_path, llama, capsys):
    held = tiny.write_rows(tmp_path / "held.jsonl", TRIPLETS)
    source = {"informs": [{"data_files": held, "eval_files": held}]}
    trainer = {"total_batch_size": 8, "max_training_steps": 8, "learning_rate": 1e-2, "lora": {"rank": 4}}
    trainer |= {"pooling_strategy": "mean", "query_prompt": "> ", "metric_for_best_model": "eval_recall_at_1"}
    run = train(given := config(tmp_path, llama, mixture=source, **trainer)).folder
    before, after = tiny.metrics(run, "eval_mrr_at_10")
    assert after["eval_mrr_at_10"] > before["eval_mrr_at_10"]

    for _ in range(2):  # The second replaces the files of the first.
        out = export(run, tmp_path / "out")
    for folder in out, out / "adapter", run / "adapter":
        assert all((folder / name).read_bytes() == (run / "export" / name).read_bytes() for name in FILES)
    assert score(out, held)["eval_ndcg_at_10"] == pytest.approx(after["eval_ndcg_at_10"])
    with pytest.raises(ValueError, match="GGUF"):
        export(run, tmp_path / "gguf", format="gguf")

    rows = [{"query": "1?"}, {"text": "> 1?"}, {"document": "1?"}]
    asked, prompted, bare = (line["prediction"] for line in predict(run / "checkpoints/8", rows))
    assert asked == prompted != bare and np.linalg.norm(bare) == pytest.approx(1)

    (tmp_path / "run.json").write_text(json.dumps(given))
    capsys.readouterr()
    assert main(["plan", str(tmp_path / "run.json"), "trainer.max_negatives=3", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["tokens_per_step"] == 8 * 5 * 96
