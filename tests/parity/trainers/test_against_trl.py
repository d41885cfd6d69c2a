"""Each method's loss and gradient against TRL's, from the same rows. Ours come out of one real training step."""

import numpy as np
import pytest
import torch
import transformers
import trl
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from tests.trainers import tiny


def turn(role, text):
    return [{"role": role, "content": text}]


TEXTS = [("2+2", "four", "no"), ("a colour", "red", "seventeen"), ("hi", "hello there", "go"), ("up?", "down", "up")]
PAIRS = [
    {"prompt": turn("user", prompt), "chosen": turn("assistant", chosen), "rejected": turn("assistant", rejected)}
    for prompt, chosen, rejected in TEXTS
]


def causal(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def whole_batch_loss(trainer):
    return trainer.compute_loss(trainer.model, trainer.data_collator(list(trainer.train_dataset)))


def assert_same(ours, loss, model):
    our_loss, gradients = ours
    loss.backward()
    assert our_loss == pytest.approx(loss.item(), abs=1e-4)
    assert max(np.abs(gradient).max() for gradient in gradients.values()) > 1e-2
    for name, parameter in model.named_parameters():
        np.testing.assert_allclose(gradients[name], parameter.grad, atol=1e-4, rtol=0, err_msg=name)


def test_sft(our_step, their_trainer, policy):
    rows = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
    trainer = their_trainer(trl.SFTTrainer, trl.SFTConfig, policy, rows, {})
    assert_same(our_step(policy, rows, {"trainer_type": "sft"}), whole_batch_loss(trainer), trainer.model)


def test_base(our_step, their_trainer, policy):
    rows = [{"text": " ".join(texts)} for texts in TEXTS]
    trainer = their_trainer(trl.SFTTrainer, trl.SFTConfig, policy, rows, {})
    assert_same(our_step(policy, rows, {"trainer_type": "base"}), whole_batch_loss(trainer), trainer.model)


@pytest.mark.parametrize("loss_type", ["sigmoid", "ipo", "hinge"])
def test_dpo(our_step, their_trainer, policy, other, loss_type):
    options = {"beta": 0.3, "loss_type": loss_type}
    ours = our_step(policy, PAIRS, {"trainer_type": "dpo", **options}, reference_model={"name_or_path": other})
    trainer = their_trainer(trl.DPOTrainer, trl.DPOConfig, policy, PAIRS, options, ref_model=causal(other))
    assert_same(ours, whole_batch_loss(trainer), trainer.model)


def test_dpo_with_label_smoothing_follows_the_conservative_dpo_formula(our_step, policy, other):
    """TRL's sigmoid loss ignores label smoothing, so this works the formula in float64."""
    trainer = {"trainer_type": "dpo", "beta": 0.3, "label_smoothing": 0.2}
    ours = our_step(policy, PAIRS, trainer, reference_model={"name_or_path": other})
    model, reference = causal(policy, torch.float64), causal(other, torch.float64)

    def gain(prompt, reply):
        ids, count = chat_ids(prompt, reply)
        logprobs = [one(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None]) for one in (model, reference)]
        return (logprobs[0] - logprobs[1])[-count:].sum()

    margins = 0.3 * torch.stack([gain(prompt, good) - gain(prompt, bad) for prompt, good, bad in TEXTS])
    assert_same(ours, -(0.8 * margins.sigmoid().log() + 0.2 * (-margins).sigmoid().log()).mean(), model)


def chat_ids(prompt, reply):
    """The ids of an exchange, and how many at its end are targets."""
    ids = [258, *f"user\n{prompt}".encode(), 259, 258, *f"assistant\n{reply}".encode(), 259]
    return torch.tensor([ids]), len(reply) + 1


def test_orpo(our_step, their_trainer, policy):
    # TRL's ORPO alone puts a BOS before a template that has none.
    tokenizer = transformers.AutoTokenizer.from_pretrained(policy, bos_token=None)
    options = {"beta": 0.5, "remove_unused_columns": False}
    trainer = their_trainer(ORPOTrainer, ORPOConfig, policy, PAIRS, options, processing_class=tokenizer)
    assert_same(
        our_step(policy, PAIRS, {"trainer_type": "orpo", "beta": 0.5}), whole_batch_loss(trainer), trainer.model
    )


@pytest.mark.parametrize("swapped", [False, True], ids=["as-is", "swapped"])
def test_kto(our_step, their_trainer, policy, other, swapped):
    # The KL estimate changes sign with the roles, so one case has a baseline and the other has it clamped to 0.
    model, reference = (other, policy) if swapped else (policy, other)
    rows = [{"prompt": pair["prompt"], "completion": pair["chosen"], "label": n != 1} for n, pair in enumerate(PAIRS)]
    options = {"beta": 0.2, "desirable_weight": 1.5, "undesirable_weight": 4.0}
    trainer = their_trainer(trl.KTOTrainer, trl.KTOConfig, model, rows, options, ref_model=causal(reference))
    # TRL shuffles the rows, and their order decides which reply each prompt is mismatched with.
    rows = [{key: row[key] for key in rows[0]} for row in trainer.train_dataset]
    ours = our_step(model, rows, {"trainer_type": "kto", **options}, reference_model={"name_or_path": reference})
    assert_same(ours, whole_batch_loss(trainer), trainer.model)


def test_reward(our_step, their_trainer, made_by_transformers):
    classifier = transformers.LlamaForSequenceClassification
    folder, options = made_by_transformers(model_class=classifier, num_labels=1), {"center_rewards_coefficient": 0.1}
    ours = our_step(folder, PAIRS, {"trainer_type": "reward", **options})
    model = classifier.from_pretrained(folder)
    trainer = their_trainer(trl.RewardTrainer, trl.RewardConfig, folder, PAIRS, options, model=model)
    assert_same(ours, whole_batch_loss(trainer), model)


def test_distillation_follows_hintons_formula(our_step, policy, other):
    rows = [tiny.chat(prompt, reply) for prompt, reply, _ in TEXTS]
    trainer = {"trainer_type": "distillation", "alpha": 0.7, "temperature": 3.0}
    ours = our_step(policy, rows, trainer, teacher_model={"name_or_path": other})
    student, teacher, losses = causal(policy, torch.float64), causal(other, torch.float64), []
    for prompt, reply, _ in TEXTS:
        ids, count = chat_ids(prompt, reply)
        logits, wanted = (model(ids).logits[0, -count - 1 : -1] for model in (student, teacher))
        soft = torch.distributions.kl_divergence(
            torch.distributions.Categorical(logits=wanted / 3), torch.distributions.Categorical(logits=logits / 3)
        )
        losses += 0.7 * 9 * soft + 0.3 * torch.nn.functional.cross_entropy(logits, ids[0, -count:], reduction="none")
    assert_same(ours, torch.stack(losses).mean(), student)
