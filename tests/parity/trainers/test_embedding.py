"""`embedding` against sentence-transformers: losses, gradients, and what it makes of our exports."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer, util
from sentence_transformers.sentence_transformer import evaluation, losses, modules

from easydel.infra.base_module.hf.export import stored_tensors
from easydel.infra.base_module.hf.table import entries
from easydel.infra.elarge_model import build_model, load_elm_config, load_settings
from easydel.infra.elarge_model.methods.embedding import POOLINGS
from easydel.infra.factory import TaskType
from easydel.trainers import predict, train
from easydel.trainers.methods import find_method
from easydel.trainers.methods.embedding import pool
from tests.trainers import tiny
from tests.trainers.data.tokenizers import PAD, VOCAB_SIZE, write_tokenizer
from tests.trainers.test_embedding import CURVE, TRIPLETS, config, first_batch

ROOT = Path(__file__).parents[3]
TEXTS = ["Short", "A longer text, which the limit on tokens cuts off somewhere", "é"]


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """As sentence-transformers saves one, with prompts that aren't pooled."""
    bare = write_tokenizer(tmp_path_factory.mktemp("bare"), chat_template=None, single="<|bos|> $A <|im_end|>")
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    torch.manual_seed(0)
    settings = transformers.BertConfig(vocab_size=VOCAB_SIZE, pad_token_id=PAD, initializer_range=0.1, **sizes)
    transformers.BertModel(settings).save_pretrained(bare)
    stages = [modules.Transformer(str(bare), max_seq_length=24), modules.Pooling(32, ("mean", "cls"), False)]
    folder = str(tmp_path_factory.mktemp("bert"))
    SentenceTransformer(modules=stages, prompts={"query": "q: ", "document": "doc: "}).save(
        folder, create_model_card=False
    )
    return folder


def test_each_pooling():
    hidden = np.random.default_rng(0).normal(size=(3, 7, 5)).astype(np.float32)
    mask = np.arange(7) < np.array([[7], [3], [5]])
    given = {"token_embeddings": torch.tensor(hidden), "attention_mask": torch.tensor(mask).long(), "prompt_length": 2}
    theirs = modules.Pooling(5, POOLINGS, include_prompt=False)(given)["sentence_embedding"]
    ours = [pool(hidden, mask & (np.arange(7) >= 2), mode) for mode in POOLINGS]
    np.testing.assert_allclose(np.concatenate(ours, 1), theirs, atol=1e-6)


class Given(torch.nn.Module):
    """A model whose inputs are their own embeddings."""

    def forward(self, features):
        return dict(features)

    def _get_untruncated_embedding_dimension(self):
        return 16


def squared(x, y):
    return (util.normalize_embeddings(x) - util.normalize_embeddings(y)).square().sum(-1)


RANKING = losses.MultipleNegativesRankingLoss
LOSSES = {
    "temperature": ({"temperature": 0.02}, lambda model: RANKING(model, scale=50)),
    "dot": ({"normalize_embeddings": False}, lambda model: RANKING(model, 1, util.dot_score)),
    "matryoshka": ({"matryoshka_dims": [16, 4]}, lambda model: losses.MatryoshkaLoss(model, RANKING(model), [16, 4])),
    "triplet": ({"loss_type": "triplet", "margin": 0.5}, lambda model: losses.TripletLoss(model, squared, 0.5)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_each_loss_and_its_gradient(tmp_path, bert, name):
    trainer, make = LOSSES[name]
    given = config(tmp_path, bert, TRIPLETS[:5], **trainer)
    method, batch = find_method(load_settings(given), TaskType.BASE_MODULE), first_batch(given, 6)
    vectors = np.random.default_rng(0).normal(size=(6, 3, 16)).astype(np.float32)

    def ours(vectors):
        total, count = method.compare(vectors[:, 0], vectors[:, 1:], batch)["objective"]
        return total / count

    loss, gradient = jax.jit(jax.value_and_grad(ours))(vectors)
    leaf = torch.tensor(vectors, requires_grad=True)
    (theirs := make(Given())([{"sentence_embedding": leaf[:5, column]} for column in range(3)], None)).backward()
    np.testing.assert_allclose(loss, theirs.item(), atol=1e-4)
    np.testing.assert_allclose(gradient, leaf.grad, atol=1e-4)


def test_the_gradient_of_every_weight(tmp_path, bert):
    given = config(tmp_path, bert, TRIPLETS[:3])
    method, batch = find_method(load_settings(given), TaskType.BASE_MODULE), first_batch(given, 4)
    (model := build_model(given)).eval()

    def ours(weights):
        total, count = method.terms(weights, batch, None).values["objective"]
        return total / count

    loss, gradients = jax.jit(jax.value_and_grad(ours, allow_int=True))(model)
    reference = SentenceTransformer(bert).eval()
    prompts = {"query": "q: ", "positive": "doc: ", "negative": "doc: "}
    columns = [reference.preprocess([row[name] for row in TRIPLETS[:3]], prompt) for name, prompt in prompts.items()]
    (theirs := RANKING(reference)(columns, None)).backward()
    np.testing.assert_allclose(loss, theirs.item(), atol=1e-4)
    found = dict(pair for entry in entries(gradients) for pair in stored_tensors(entry, entry.merged()))
    for name, weight in reference[0].model.named_parameters():
        np.testing.assert_allclose(found[name], 0 if weight.grad is None else weight.grad, atol=1e-4, err_msg=name)


def test_the_stored_curve_is_theirs(tmp_path):
    llama = tiny.write_model(tmp_path)
    model = SentenceTransformer(modules=[modules.Transformer(str(llama)), modules.Pooling(32, "lasttoken")])
    model[0].modality_config.pop("message", None)
    optimizer, curve = torch.optim.AdamW(model.parameters(), 3e-3, weight_decay=0), []
    for _ in CURVE:
        optimizer.zero_grad()
        parts = TRIPLETS[:8], TRIPLETS[8:]
        batches = [[model.preprocess([row[name] for row in rows]) for name in rows[0]] for rows in parts]
        loss = sum(RANKING(model)(batch, None) * len(rows) for batch, rows in zip(batches, parts, strict=True)) / 12
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        curve.append(loss.item())
    assert curve == pytest.approx(CURVE, abs=1e-4), str(curve)


def assert_same_embeddings(run, *folders):
    roles = "text", "query", "document"
    ours = [line["prediction"] for line in predict(run, [{role: text} for role in roles for text in TEXTS])]
    for folder in folders:
        model = SentenceTransformer(str(folder))
        theirs = [encode(TEXTS) for encode in (model.encode, model.encode_query, model.encode_document)]
        np.testing.assert_allclose(ours, np.concatenate(theirs), atol=1e-5)
    return np.array(ours)


@pytest.mark.slow
def test_an_encoders_export_keeps_its_own_files(tmp_path, bert):
    given = config(tmp_path, bert, max_training_steps=2)
    del given["trainer"]["max_length"]
    run = train(given).folder
    assert_same_embeddings(run, run / "export")
    model = SentenceTransformer(str(run / "export"))
    assert (model.max_seq_length, model.prompts["document"], len(model)) == (24, "doc: ", 2)
    assert model[1].pooling_mode == ("mean", "cls") and not model[1].include_prompt


def test_a_plain_decoder_with_an_adapter_and_no_padding_token(tmp_path, made_by_transformers):
    folder = write_tokenizer(made_by_transformers(), pad_token=None, padding_side="left")
    trainer = {"max_training_steps": 2, "lora": {"rank": 4}, "query_prompt": "Find: ", "max_length": 32}
    run = train(config(tmp_path, folder, **trainer)).folder
    ours = assert_same_embeddings(run / "checkpoints/2", run / "export", run / "adapter")
    last = transformers.AutoModel.from_pretrained(run / "export")(torch.tensor([list(b"Short")])).last_hidden_state[
        :, -1
    ]
    np.testing.assert_allclose(ours[:1], util.normalize_embeddings(last).detach(), atol=1e-5)


@pytest.mark.slow
def test_fine_tuning_minilm_raises_held_out_recall(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    rows = [json.loads(line) for line in Path("examples/runbooks.jsonl").read_text().splitlines()]
    given, held = (
        load_elm_config("examples/methods/embedding.yaml", [f"trainer.save_directory={tmp_path}/run"]),
        rows[:24],
    )
    files = tiny.write_rows(tmp_path / "train.jsonl", rows[24:]), tiny.write_rows(tmp_path / "held.jsonl", held)
    given["mixture"] = {"informs": [{"data_files": files[0], "eval_files": files[1]}]}
    run = train(given).folder

    judge = evaluation.InformationRetrievalEvaluator(
        {row["query"]: row["query"] for row in held},
        {row[name]: row[name] for row in held for name in ("positive", "negative")},
        {row["query"]: {row["positive"]} for row in held},
    )
    before, after = (judge(SentenceTransformer(name)) for name in (given["model"]["name_or_path"], f"{run}/export"))
    assert after["cosine_recall@1"] > before["cosine_recall@1"] + 0.3
    for ours, theirs in zip(tiny.metrics(run, "eval_loss"), (before, after), strict=True):
        for name in "recall@1", "recall@10", "mrr@10", "ndcg@10":
            assert ours[f"eval_{name.replace('@', '_at_')}"] == pytest.approx(theirs[f"cosine_{name}"])
