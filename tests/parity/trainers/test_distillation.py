"""The methods that sample for a teacher, against TRL's GKD trainer and float64."""

import jax
import numpy as np
import pytest
import torch
from trl.experimental.gkd import GKDConfig, GKDTrainer

from easydel.infra.elarge_model import load_settings
from easydel.infra.factory import TaskType
from easydel.trainers.methods import find_method
from easydel.trainers.methods.divergences import jensen_shannon
from tests.parity.trainers.test_against_trl import TEXTS, assert_same, causal
from tests.trainers import taught, tiny
from tests.trainers.data.tokenizers import IM_END, IM_START

CHATS = [tiny.chat(prompt, reply) for prompt, reply, _ in TEXTS]
CHATS[0]["messages"] += tiny.chat("and 3+3", "six")["messages"]


@pytest.mark.parametrize("beta", [0.0, 0.01, 0.5, 0.9, 1.0])
def test_the_divergence_is_trls(beta):
    student, teacher = 4 * np.random.default_rng(0).normal(size=(2, 3, 50)).astype(np.float32)
    ours, gradient = jax.value_and_grad(lambda logits: jensen_shannon(logits, teacher, beta).mean())(student)
    logits = torch.tensor(student, requires_grad=True)
    (theirs := GKDTrainer.generalized_jsd_loss(logits, torch.tensor(teacher), beta=beta)).backward()
    assert ours == pytest.approx(theirs.item(), abs=1e-5)
    np.testing.assert_allclose(gradient, logits.grad, atol=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"lmbda": 0.0, "beta": 0.3, "temperature": 0.5},
        {"lmbda": 1.0, "beta": 1.0, "temperature": 1e-6},
        pytest.param({"lmbda": 0.0, "beta": 0.0, "temperature": 1e-6, "seq_kd": True}, marks=pytest.mark.slow),
    ],
    ids=["replies", "student", "teacher"],
)
def test_gkd(our_step, their_trainer, policy, other, options):
    """Each side draws its own samples, which at this temperature are the same."""
    options = options | {"max_new_tokens": 5}
    ours = our_step(policy, CHATS, {"trainer_type": "gkd", **options}, teacher_model={"name_or_path": other})
    trainer = their_trainer(GKDTrainer, GKDConfig, policy, CHATS, options, teacher_model=causal(other))
    inputs = trainer._maybe_generate(trainer.data_collator(CHATS))
    assert_same(ours, trainer.compute_loss(trainer.model, inputs), trainer.model)


def greedy(model, prompt, limit):
    ids = list(prompt)
    while len(ids) < len(prompt) + limit and (len(ids) == len(prompt) or ids[-1] != IM_END):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1].argmax()))
    return ids[len(prompt) :]


def mean_loss(settings, student, teacher, exchanges):
    """Over every token of the replies, from whole logits."""
    logits, wanted = (
        torch.cat(
            [model(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1] for prompt, reply in exchanges]
        )
        for model in (student, teacher)
    )
    if settings["trainer_type"] == "gkd":
        return GKDTrainer.generalized_jsd_loss(logits, wanted.detach(), beta=settings["beta"])
    hard = torch.nn.functional.cross_entropy(logits, torch.tensor([n for _, reply in exchanges for n in reply]))
    if settings["trainer_type"] in ("sft", "seq_kd"):
        return hard
    alpha, heat = settings["alpha"], settings["temperature"]
    p, q = (torch.distributions.Categorical(logits=one / heat) for one in (wanted.detach(), logits))
    return alpha * heat**2 * torch.distributions.kl_divergence(p, q).mean() + (1 - alpha) * hard


def asked(question, gap=()):
    return [IM_START, *f"user\n{question}".encode(), IM_END, *gap, IM_START, *b"assistant\n"]


@pytest.mark.parametrize("method", ["on_policy_distillation", "seq_kd"])
def test_a_step_on_samples_follows_float64(our_step, policy, other, method):
    settings = {"trainer_type": method, "max_completion_length": 5, **taught.SETTINGS[method]}
    rows = [{"prompt": prompt} for prompt, *_ in TEXTS]
    ours = our_step(policy, rows, dict(settings), teacher_model={"name_or_path": other})
    student, teacher = causal(policy, torch.float64), causal(other, torch.float64)
    prompts = [asked(row["prompt"]) for row in rows]
    exchanges = [(prompt, greedy(teacher if method == "seq_kd" else student, prompt, 5)) for prompt in prompts]
    assert_same(ours, mean_loss(settings, student, teacher, exchanges), student)


@pytest.mark.parametrize("method", taught.CURVES)
def test_the_stored_curves_are_those_of_torch(tmp_path, method):
    config = taught.config(tmp_path, method)
    student, teacher = (causal(tmp_path / f"model-{seed}", torch.float64) for seed in (0, 1))
    optimizer, losses = torch.optim.AdamW(student.parameters(), config["trainer"]["learning_rate"], weight_decay=0), []
    author = {}.get if method in taught.ON_TEXT else find_method(load_settings(config), TaskType.CAUSAL_LM).author
    assert method != "gkd" or {author(step) for step in range(1, 7)} == {"student", None}
    for step in range(1, 7):
        writer, exchanges = {"student": student, "teacher": teacher}.get(author(step)), []
        for row in taught.ROWS[2 * step - 2 : 2 * step]:
            question, answer = (message["content"] for message in row["messages"])
            prompt = asked(question, b"\n")
            exchanges += [(prompt, greedy(writer, prompt, taught.NEW_TOKENS) if writer else [*answer.encode(), IM_END])]
        optimizer.zero_grad()
        (loss := mean_loss(config["trainer"], student, teacher, exchanges)).backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1.0)
        optimizer.step()
        losses.append(round(loss.item(), 6))
    assert losses == pytest.approx(taught.CURVES[method], rel=1e-5), losses
