"""Every loss of DPO and CPO against TRL's, with its gradient, on log-probabilities that no model gave."""

from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch
import transformers
import trl
from trl.experimental.cpo import CPOConfig, CPOTrainer
from trl.experimental.orpo import ORPOConfig, ORPOTrainer

from easydel.infra.elarge_model import load_settings
from easydel.infra.elarge_model.methods.preferences import DPO_LOSSES
from easydel.infra.factory import TaskType
from easydel.trainers.methods import find_method
from tests.parity.trainers.test_against_trl import PAIRS, assert_same, causal, whole_batch_loss
from tests.trainers.test_preference_runs import CURVES, ROWS, TRAINER, UNPAIRED, write_model

RANDOM = np.random.default_rng(0)
IS_TARGET = (np.arange(7) > 0) & (np.arange(7) < RANDOM.integers(2, 8, (5, 2, 1)))
MODEL, REFERENCE = (-RANDOM.uniform(0.1, 2, IS_TARGET.shape).astype(np.float32) * IS_TARGET for _ in range(2))
SIDES = {"rewards/chosen": "chosen_reward", "rewards/rejected": "rejected_reward"}
SIDES |= {"logps/chosen": "chosen_logprob", "logps/rejected": "rejected_logprob"}


def ours(trainer, *guidance):
    """The loss, its gradient and the metrics, on a batch that ends in a row of padding."""
    method = find_method(load_settings({"model": {"name_or_path": "m"}, "trainer": trainer}), TaskType.CAUSAL_LM)

    def padded(array):
        return np.concatenate([array, np.zeros_like(array[:1])])

    def loss(logprobs):
        batch = {"targets": np.where(padded(IS_TARGET), 1, -100), "valid": padded(np.ones(5))}
        terms = method.values(logprobs, *map(padded, guidance), batch)
        means = {name: total / count for name, (total, count) in terms.items()}
        return sum(weight * means[name] for name, weight in method.weights.items()), means

    program = jax.jit(jax.value_and_grad(loss, has_aux=True)).lower(padded(MODEL))
    (value, means), gradient = program.compile({"xla_backend_optimization_level": 0})(padded(MODEL))
    assert np.isfinite(gradient).all()
    return value, gradient[:-1] * IS_TARGET, means


def stacked(array):
    """As TRL has a batch: the chosen sides, then the rejected ones."""
    return torch.tensor(np.concatenate([array[:, 0], array[:, 1]]))


def assert_close(found, loss, logprobs, metrics):
    loss.backward()
    assert logprobs.grad.abs().max() > 1e-3
    np.testing.assert_allclose(found[0], loss.item(), atol=1e-4, rtol=0)
    np.testing.assert_allclose(stacked(found[1]), logprobs.grad * stacked(IS_TARGET), atol=1e-4, rtol=0)
    assert [found[2][name] for name in SIDES.values()] == pytest.approx([metrics[name] for name in SIDES], abs=1e-4)


SMOOTHED = ("exo_pair", "robust", "udpo", "aot", "aot_unpaired")
DPO = [
    *({"loss_type": [name]} for name in sorted({*DPO_LOSSES.values()} - {"exo_pair"})),
    *({"loss_type": [name], "label_smoothing": 0.2} for name in SMOOTHED),
    {"loss_type": ["discopop"], "discopop_tau": 0.7},
    {"loss_type": ["sigmoid", "bco_pair", "sft"], "loss_weights": [0.8, 0.2, 1.5]},
    {"loss_type": ["ipo", "aot", "sft"], "ld_alpha": 0.3},
    {"loss_type": ["sigmoid"], "f_divergence_type": "forward_kl"},
    {"loss_type": ["sigmoid_norm", "hinge"], "f_divergence_type": "js_divergence"},
    {"loss_type": ["ipo"], "f_divergence_type": "alpha_divergence", "f_alpha_divergence_coef": 0.7},
]


@pytest.mark.parametrize("options", DPO, ids=lambda options: "-".join(map(str, options.values())))
def test_dpo(their_trainer, policy, options):
    options = options | {"beta": 0.3}
    trainer = their_trainer(trl.DPOTrainer, trl.DPOConfig, policy, PAIRS, dict(options), ref_model=causal(policy))
    logprobs, mask = stacked(MODEL).requires_grad_(), torch.nn.functional.pad(stacked(IS_TARGET).long(), (1, 0))
    unread = dict.fromkeys(("entropy", "mean_logits", "is_top1"), mask[:, 1:] > 0)
    trainer.ref_model = lambda **_: SimpleNamespace(log_probs=stacked(REFERENCE))
    inputs = dict.fromkeys(("input_ids", "attention_mask", "completion_mask"), mask)
    loss = trainer._compute_loss(lambda **_: SimpleNamespace(log_probs=logprobs, **unread), inputs, False)
    metrics = {name: values[0] for name, values in trainer._metrics["train"].items()}
    assert_close(ours({"trainer_type": "dpo", **options}, REFERENCE), loss, logprobs, metrics)


CPO = [
    *({"loss_type": name} for name in ("sigmoid", "ipo", "hinge", "simpo")),
    {"loss_type": "sigmoid", "label_smoothing": 0.2, "cpo_alpha": 0.4, "alpha": -0.3},
    {"loss_type": "simpo", "label_smoothing": 0.1, "cpo_alpha": 0.0, "simpo_gamma": 1.2},
    {"loss_type": "alphapo", "alpha": 0.25},
]


def cpo_trainer(build, folder, rows, options):

    # TRL's CPO puts a BOS before a template that has none.
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, bos_token=None)
    return build(
        CPOTrainer, CPOConfig, folder, rows, options | {"remove_unused_columns": False}, processing_class=tokenizer
    )


@pytest.mark.parametrize("options", CPO, ids=lambda options: "-".join(map(str, options.values())))
def test_cpo(their_trainer, policy, options):
    """Over a vocabulary of two, the logits are the target's log-probability and that of its complement."""
    trainer = cpo_trainer(their_trainer, policy, PAIRS, options | {"beta": 0.3})
    logprobs, labels = stacked(MODEL).requires_grad_(), np.where(IS_TARGET, 0, -100)
    below = torch.nn.functional.pad(logprobs, (0, 1)).clamp(max=-0.01)
    logits = torch.stack([below, (-below.expm1()).log()], -1)
    labels = torch.nn.functional.pad(stacked(labels), (1, 0), value=-100).chunk(2)
    batch = {
        f"{side}_{name}": labels[index]
        for index, side in enumerate(("chosen", "rejected"))
        for name in ("labels", "input_ids", "attention_mask")
    }
    loss, metrics = trainer.get_batch_loss_metrics(lambda *_, **__: SimpleNamespace(logits=logits), batch)
    assert_close(ours({"trainer_type": "cpo", "beta": 0.3, **options}), loss, logprobs, metrics)


def test_a_step_of_cpo(our_step, their_trainer, policy):
    options = {"beta": 2.0, "loss_type": "simpo", "cpo_alpha": 0.5}
    trainer = cpo_trainer(their_trainer, policy, PAIRS, options)
    assert_same(our_step(policy, PAIRS, {"trainer_type": "cpo", **options}), whole_batch_loss(trainer), trainer.model)


@pytest.mark.slow
def test_a_step_of_weighted_dpo(our_step, their_trainer, policy, other):
    options = {"loss_type": ["sigmoid", "sft"], "loss_weights": [8.0, 4.0], "use_weighting": True}
    found = our_step(policy, PAIRS, {"trainer_type": "dpo", **options}, reference_model={"name_or_path": other})
    trainer = their_trainer(trl.DPOTrainer, trl.DPOConfig, policy, PAIRS, options, ref_model=causal(other))
    assert_same(found, whole_batch_loss(trainer), trainer.model)


@pytest.mark.slow
@pytest.mark.parametrize("name", CURVES)
def test_the_stored_curves_are_trls(their_trainer, tmp_path, name, monkeypatch):
    monkeypatch.setattr("datasets.Dataset.shuffle", lambda rows, **_: rows)  # as its KTO always would
    own, expected = CURVES[name]
    folder, rows = write_model(tmp_path / "model", name), ROWS
    options = own | {"batch": 2, "max_steps": len(expected), "learning_rate": TRAINER["learning_rate"]}
    options |= {"lr_scheduler_type": "constant", "logging_steps": 1, "train_sampling_strategy": "sequential"}
    if name in ("cpo", "orpo"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, bos_token=None)
        classes = (CPOTrainer, CPOConfig) if name == "cpo" else (ORPOTrainer, ORPOConfig)
        trainer = their_trainer(
            *classes, folder, rows, options | {"remove_unused_columns": False}, processing_class=tokenizer
        )
    elif name == "reward":
        model = transformers.AutoModelForSequenceClassification.from_pretrained(folder)
        trainer = their_trainer(trl.RewardTrainer, trl.RewardConfig, folder, rows, options, model=model)
    else:
        classes = (trl.DPOTrainer, trl.DPOConfig) if name == "dpo" else (trl.KTOTrainer, trl.KTOConfig)
        trainer = their_trainer(
            *classes, folder, UNPAIRED if name == "kto" else rows, options, ref_model=causal(folder)
        )
    trainer.train()
    assert [line["loss"] for line in trainer.state.log_history if "loss" in line] == pytest.approx(expected, abs=1e-4)
