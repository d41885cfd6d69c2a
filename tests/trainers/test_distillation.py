"""The methods that learn from a teacher's or a student's samples."""

import json
import logging
import shutil
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from easydel.core.hypergraph.inspection import mentions
from easydel.infra.base_module import Features
from easydel.infra.elarge_model import ConfigError, check_training, load_settings
from easydel.infra.elarge_model.cli import main
from easydel.infra.factory import TaskType
from easydel.modules import load_model
from easydel.trainers import train
from easydel.trainers.methods import find_method, replies
from easydel.trainers.methods.divergences import chunked_sums, jensen_shannon
from easydel.trainers.methods.writing import Writer
from easydel.trainers.plan.estimate import compile_step, estimate
from easydel.trainers.preparation import prepare
from easydel.trainers.run.fingerprint import trainer_keys
from easydel.trainers.step.assembly import assemble
from tests.trainers import taught, tiny
from tests.trainers.data.tokenizers import BOS, IM_END, IM_START, write_tokenizer

METHODS = ("gkd", "on_policy_distillation", "seq_kd")


@pytest.fixture(scope="module")
def teacher(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("teacher"), seed=1, initializer_range=0.2, num_hidden_layers=1)


def config(folder, student, teacher, method, rows=None, **trainer):
    trainer = {"trainer_type": method, "max_completion_length": 6} | trainer
    return tiny.config(folder, student, rows, trainer=trainer, teacher_model={"name_or_path": str(teacher)})


def settings_of(method, **trainer):
    model = {"name_or_path": "any"}
    data = {"informs": [{"data_files": "rows.jsonl"}]}
    return load_settings(
        {"model": model, "teacher": model, "mixture": data, "trainer": {"trainer_type": method, **trainer}}
    )


def asked(question):
    return [IM_START, *f"user\n{question}".encode(), IM_END, 10, IM_START, *b"assistant\n"]


@pytest.mark.parametrize("beta", [0, 0.3, 1])
def test_the_divergence_and_its_gradient_are_those_of_float64(beta):
    """Over several chunks, with a cap on the teacher's logits and two more rows in its head."""
    rng = np.random.default_rng(0)
    hidden, head, wide, wide_head = (rng.normal(size=shape) for shape in ((3, 200, 4), (9, 4), (3, 200, 5), (11, 5)))
    targets = np.where(rng.random((3, 200)) < 0.5, 1, -100)

    def expected(head):
        p, q = np.exp(3 * np.tanh(wide @ wide_head[:9].T / 3)), np.exp(hidden @ head.T)
        p, q = p / p.sum(-1, keepdims=True), q / q.sum(-1, keepdims=True)
        mixture = beta * p + (1 - beta) * q
        both = beta * p * np.log(p / mixture) + (1 - beta) * q * np.log(q / mixture)
        return {0: p * np.log(p / q), 1: q * np.log(q / p)}.get(beta, both).sum(-1)[targets > 0].mean()

    def loss(head):
        student, teacher = Features(jnp.array(hidden), head), Features(jnp.array(wide), jnp.array(wide_head), 3.0)
        sums = chunked_sums(lambda s, t, _: jensen_shannon(s, t, beta)[None], student, teacher, jnp.array(targets))
        return sums[0] / (targets > 0).sum()

    value, gradient = jax.jit(jax.value_and_grad(loss))(jnp.array(head))
    slopes = [(expected(head + step) - expected(head - step)) / 2e-6 for step in 1e-6 * np.eye(36).reshape(-1, 9, 4)]
    assert value == pytest.approx(expected(head), abs=1e-5)
    np.testing.assert_allclose(gradient.ravel(), slopes, atol=1e-5)


def test_the_defaults_are_easydels_and_stay_out_of_fingerprints():
    gkd, on_policy = settings_of("gkd").trainer, settings_of("on_policy_distillation").trainer
    assert (gkd.lmbda, gkd.beta, gkd.temperature, gkd.longest_sample(), gkd.seq_kd) == (0.5, 0.5, 0.9, 128, False)
    for one in (on_policy, settings_of("seq_kd").trainer):
        assert (one.num_generations_per_prompt, one.temperature_sampling, one.top_k, one.top_p) == (1, 0.7, 50, 0.95)
    assert (on_policy.alpha, on_policy.temperature) == (0.5, 2)
    for method in METHODS:
        assert trainer_keys(settings_of(method)) == {"trainer_type": method}
        assert load_settings(settings_of(method).to_dict()).to_dict() == settings_of(method).to_dict()
    assert settings_of("gkd", max_completion_length=9).trainer.longest_sample() == 9
    assert settings_of("gkd", max_completion_length=9, max_new_tokens=5).trainer.longest_sample() == 5


@pytest.mark.parametrize(
    ("method", "trainer", "message"),
    [
        ("gkd", {"beta": 1.5}, "trainer.beta.*at most 1"),
        ("gkd", {"lmbda": 2}, "trainer.lmbda"),
        ("gkd", {"packing": True}, "can't be packed"),
        ("gkd", {"lmbda": 1, "max_prompt_length": 1024}, "no room for a completion"),
        ("seq_kd", {"max_completion_length": 1024}, "no room for a prompt"),
        ("seq_kd", {"num_generations_per_prompt": 0}, "num_generations_per_prompt"),
        ("on_policy_distillation", {"metric_for_best_model": "reward"}, "has eval_loss, eval_kl"),
    ],
)
def test_mistakes_are_found_without_weights(method, trainer, message):
    with pytest.raises(ConfigError, match=message):
        check_training(settings_of(method, **trainer))


@pytest.mark.parametrize("method", METHODS)
def test_a_teacher_is_required(method):
    with pytest.raises(ConfigError, match=f"{method} needs a teacher"):
        load_settings({"model": {"name_or_path": "any"}, "trainer": {"trainer_type": method}})


def test_who_writes_a_step_of_gkd():
    def authors(**trainer):
        method = find_method(settings_of("gkd", **trainer), TaskType.CAUSAL_LM)
        return method.kind, method.author(None), [method.author(step) for step in range(1, 401)]

    kind, evaluated, steps = authors(lmbda=0.25)
    assert (kind, evaluated, {*steps}) == ("exchanges", None, {"student", None})
    assert 75 < steps.count("student") < 125
    assert authors(lmbda=0.25, seed=1)[2] != steps
    assert authors(lmbda=0.25, seq_kd=True) == ("prompts", "teacher", [one or "teacher" for one in steps])
    assert authors(lmbda=1) == ("prompts", "student", ["student"] * 400)
    assert authors(lmbda=0) == ("exchanges", None, [None] * 400)


def test_gkd_learns_a_chats_last_reply_and_asks_all_before_it(tmp_path, llama, teacher, capsys):
    turns = tiny.chat("a", "b")["messages"] + tiny.chat("c", "d")["messages"]
    rows = [{"messages": turns}, {"prompt": "e", "chosen": "f", "rejected": "g"}, {"question": "h", "answer": "i"}]
    given = config(tmp_path, llama, teacher, "gkd", rows, shuffle_train_dataset=False)
    batch = prepare(load_settings(given)).data.train.batches(0, 4)[0]
    assert [row[row >= 0].tolist() for row in batch["targets"]] == [*([ord(n), IM_END] for n in "dfi"), []]
    assert replies.prompts_of(batch) == [[*asked("a"), *b"b", IM_END, 10, *asked("c")], asked("e"), asked("h"), []]

    (path := tmp_path / "run.json").write_text(json.dumps(given))
    assert main(["data", str(path)]) == 0
    assert "3 kept" in capsys.readouterr().out
    for row in ({"prompt": "a"}, {"messages": turns[:3]}):
        tiny.write_rows(tmp_path / "rows.jsonl", [row])
        assert main(["data", str(path)]) == 1
        assert "trainer.lmbda: 1" in capsys.readouterr().err
        assert main(["data", str(path), "trainer.lmbda=1"]) == 0


def test_a_chat_in_content_field_loses_its_last_reply(tmp_path, llama, teacher):
    given = config(tmp_path, llama, teacher, "seq_kd", [{"turns": tiny.chat("a", "b")["messages"]}])
    given["mixture"]["informs"][0]["content_field"] = "turns"
    batch = prepare(load_settings(given)).data.train.batches(0, 1)[0]
    assert (replies.prompts_of(batch), batch["rows"][0]["answer"]) == ([asked("a")], "b")


def test_a_teacher_with_other_tokens(tmp_path, llama, teacher, caplog):
    def check(method):
        job = prepare(load_settings(config(tmp_path, llama, other, method)))
        caplog.clear()
        with caplog.at_level(logging.WARNING):
            job.method.before_loading(job)
        return caplog.text

    other = shutil.copytree(teacher, tmp_path / "other")
    assert not check("gkd")
    write_tokenizer(other, eos_token="<|bos|>", extra_tokens=["<think>"])
    assert "260 is None to model and '<think>' to teacher_model" in check("seq_kd")
    assert "ends replies with '<|bos|>'" in check("gkd")
    assert "ends replies" not in check("seq_kd")

    file = json.loads((other / "tokenizer.json").read_text())
    file["model"]["vocab"] |= {"a": ord("b"), "b": ord("a")}
    (other / "tokenizer.json").write_text(json.dumps(file))
    for method in ("distillation", "seq_kd"):
        with pytest.raises(ValueError, match="97 is 'a' to model and 'b' to teacher_model"):
            check(method)
    (other / "tokenizer.json").unlink()
    assert not check("gkd")


def test_tokenizers_that_cant_be_compared_stop_no_run(tmp_path, llama, caplog):
    """Rows of ids need none, and a teacher's own is never used."""

    def check(student, teacher):
        rows = [{"input_ids": [1, 2, 3]}]
        job = prepare(
            load_settings(config(tmp_path, student, teacher, "distillation", rows, max_completion_length=None))
        )
        job.method.before_loading(job)

    (bare := tmp_path / "bare").mkdir()
    for name in "config.json", "model.safetensors":
        shutil.copy(llama / name, bare)
    check(bare, bare)
    check(bare, llama)
    (bare / "tokenizer.model").write_text("damaged")
    check(llama, bare)
    assert "can't be compared" in caplog.text


@pytest.fixture
def batches(monkeypatch):
    """Every micro-batch that reaches a step."""
    seen, forward = [], replies.Replies.forward_impl
    monkeypatch.setattr(replies.Replies, "forward_impl", lambda *args: seen.append(forward(*args)) or seen[-1])
    return seen


@pytest.mark.heavy
def test_samples_become_rows_of_one_narrow_width(tmp_path, llama, batches, monkeypatch):
    """The teacher has an end token of its own, and two more rows."""
    other = tiny.write_model(tmp_path / "other", vocab_size=262, eos_token_id=BOS, num_hidden_layers=1)
    written = [[1, BOS], [2, IM_END], [3, 261, 4], [5] * 70, [6], [7]]

    def write(self, model, prompts, key, **drawing):
        assert model.config.vocab_size == 262 and drawing["stop_token_ids"] == [BOS, IM_END]
        assert prompts == [(asked(text), 100) for text in "aabbcc"]
        assert self._options["max_num_seqs"] == 8  # a whole step's
        return [SimpleNamespace(token_ids=ids) for ids in written]

    monkeypatch.setattr(Writer, "replies", write)
    trainer = {"max_length": 512, "max_completion_length": 100, "gradient_accumulation_steps": 2}
    trainer |= {"num_generations_per_prompt": 2, "max_training_steps": 1, "shuffle_train_dataset": False}
    rows = [{"prompt": "a"}, tiny.chat("b", "dropped"), {"prompt": "c"}]
    (line,) = train(config(tmp_path, llama, other, "seq_kd", rows, **trainer)).history
    assert [batch["targets"].shape for batch in batches] == [(4, 128)] * 2
    targets = [row[row >= 0].tolist() for batch in batches for row in batch["targets"]]
    assert targets == [[1, IM_END], [2, IM_END], [3], [5] * 70, [6], [7], [], []]
    assert line["completion_length"] == pytest.approx(77 / 6)
    assert sum(batch["added"][0] for batch in batches) == 3 * len(asked("a")) + 77  # The data counts a prompt once.


@pytest.mark.heavy
@pytest.mark.parametrize("method", taught.CURVES)
def test_the_stored_loss_curve(tmp_path, method):
    losses = tiny.losses(train(taught.config(tmp_path, method)).folder)
    assert losses == pytest.approx(taught.CURVES[method], rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["distillation", *METHODS])
def test_bfloat16_follows_the_stored_curve(tmp_path, method):
    losses = tiny.losses(train(taught.config(tmp_path, method) | {"loader": {"dtype": "bf16"}}).folder)
    assert losses == pytest.approx(taught.CURVES[method], rel=0.05)


@pytest.mark.heavy
@pytest.mark.parametrize("method", METHODS)
def test_the_compiled_step_holds_no_batch_of_logits(llama, tmp_path, method):
    rows, length, vocabulary = 32, 256, 65536
    given = config(tmp_path, llama, llama, method, total_batch_size=rows, max_length=length)
    for section in ("model", "teacher_model"):
        given[section]["extra_kwargs"] = {"vocab_size": vocabulary, "num_hidden_layers": 1}
    given["teacher_model"]["extra_kwargs"]["intermediate_size"] = 77
    step = compile_step(load_settings(given))
    assert step.batch["input_ids"].shape == (rows, length)
    assert step.program.memory_analysis().temp_size_in_bytes < rows * length * vocabulary * 4 / 3
    assert (",77]" in step.program.as_text()) == (method != "seq_kd")  # whether the teacher runs


@pytest.mark.slow
def test_a_plan_counts_every_sample_and_the_teachers_weights(llama, tmp_path):
    def plan(method):
        trainer = {"num_generations_per_prompt": 3, "max_prompt_length": 10}
        return estimate(load_settings(config(tmp_path, llama, llama, method, **trainer)))

    written, judged = plan("seq_kd"), plan("on_policy_distillation")
    assert written.tokens_per_step == judged.tokens_per_step == 2 * 3 * 16
    assert written.bytes_by_kind["frozen weights"] >= 4 * written.parameters
    assert judged.flops_per_step == pytest.approx(written.flops_per_step * 4 / 3, rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "trainer", "teachers_share"),
    [
        ("seq_kd", {}, 1),
        ("on_policy_distillation", {}, 0),
        ("on_policy_distillation", {"generate_with_teacher": True}, 1),
        ("on_policy_distillation", {"lora": {"rank": 4}, "learning_rate": 0.05}, 0),
    ],
)
def test_a_sample_is_its_authors_at_that_step(tmp_path, llama, teacher, batches, method, trainer, teachers_share):
    """The second step's greedy samples, against the logits of the teacher or of the student after one step."""
    trainer = {"temperature_sampling": 0, "learning_rate": 0.02} | trainer
    student = train(config(tmp_path / "one", llama, teacher, method, max_training_steps=1, **trainer)).folder / "export"
    train(config(tmp_path / "two", llama, teacher, method, max_training_steps=2, **trainer))
    ids, targets = batches[-1]["input_ids"], batches[-1]["targets"]
    chosen = [np.asarray(load_model(one)(ids).logits.argmax(-1))[targets >= 0] for one in (student, teacher, llama)]
    assert [(one == targets[targets >= 0]).all() for one in chosen] == [not teachers_share, teachers_share, False]


@pytest.mark.slow
def test_a_config_may_leave_its_vocabulary_to_the_default(tmp_path):
    """As Gemma 3's does."""
    folder = write_tokenizer(tmp_path / "model")
    (folder / "config.json").write_text(json.dumps({k: v for k, v in tiny.LLAMA.items() if k != "vocab_size"}))
    given = config(tmp_path, folder, folder, "seq_kd", max_training_steps=1)
    given["model"]["from_scratch"] = given["teacher_model"]["from_scratch"] = True
    assert train(given).history[0]["completion_length"] == 6


@pytest.mark.slow
@pytest.mark.parametrize("size", [258, 262])
def test_vocabularies_may_be_padded_differently(tmp_path, llama, size):
    student = tiny.write_model(tmp_path / "student", vocab_size=520 - min(size, 260))
    other = tiny.write_model(tmp_path / "other", seed=1, vocab_size=max(size, 260))
    trainer = {"seq_kd": True, "max_completion_length": 60, "total_batch_size": 8, "beta": 1.0}
    history = train(config(tmp_path, student, other, "gkd", **trainer)).history
    assert {line["on_policy"] for line in history} == {0, 1}
    assert all(0 < line["loss"] < 0.1 for line in history)  # Both are nearly uniform.


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "trainer"),
    [("gkd", {}), ("gkd", {"seq_kd": True}), ("on_policy_distillation", {"alpha": 1.0}), ("seq_kd", {"top_k": 3})],
)
def test_a_student_nears_its_teacher_and_resumes_exactly(tmp_path, llama, teacher, method, trainer):
    def run(name, steps):
        more = {"total_batch_size": 8, "gradient_accumulation_steps": 2, "learning_rate": 1e-2}
        given = config(tmp_path / name, llama, teacher, method, tiny.chats(64), **more, **trainer)
        given["mixture"]["eval_fraction"], given["trainer"]["max_training_steps"] = 20, steps
        return train(given).folder

    run("halves", 7)
    whole, halves = run("whole", 80), run("halves", 80)
    before, after = (line["eval_loss"] for line in tiny.metrics(whole, "eval_loss"))
    assert after < 0.7 * before
    assert tiny.losses(halves) == tiny.losses(whole)
    assert tiny.metrics(halves, "eval_loss")[-1] == tiny.metrics(whole, "eval_loss")[-1]
    assert (halves / "export/model.safetensors").read_bytes() == (whole / "export/model.safetensors").read_bytes()


@pytest.mark.heavy
def test_the_step_doesnt_return_the_teachers_features(tmp_path, llama, teacher):
    """A step returns every node whose name a host node's code holds, and these would be a copy of the head."""
    graph = assemble(prepare(load_settings(config(tmp_path, llama, teacher, "gkd"))))
    assert graph["*/guide"].traced
    assert not any("guide" in mentions(node) for node in graph.nodes.values() if not node.traced)
