"""What `validate` says of the preference methods' keys, and of the methods that are lacking."""

import pytest

from easydel.infra.elarge_model import load_settings, resolve_config
from easydel.infra.elarge_model.validation import check_training, inspect_config

MODEL = {"model": {"name_or_path": "m"}}


def trainer(**keys):
    return load_settings(MODEL | {"trainer": keys}).trainer


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"loss_type": []}, "at least one loss"),
        ({"loss_type": ["ipo", "ipo"]}, "none twice"),
        ({"loss_type": ["sigmoid", "apo_zer"]}, "did you mean 'apo_zero'"),
        ({"loss_type": ["sigmoid", "sft"], "loss_weights": [1]}, "a weight for each of sigmoid, sft"),
        ({"loss_weights": [0]}, "nothing would be learned"),
        ({"loss_weights": [-1]}, ">= 0"),
        ({"loss_type": "exo_pair"}, "above 0 for exo_pair"),
        ({"loss_type": ["hinge", "sft"], "label_smoothing": 0.1}, "not to hinge, sft"),
        ({"loss_type": "apo_down", "f_divergence_type": "forward_kl"}, "must be reverse_kl for apo_down"),
        ({"loss_type": "aot", "use_weighting": True}, "take apart"),
        ({"rpo_alpha": 1.0}, r"\[sigmoid, sft\]"),
        ({"trainer_type": "cpo", "loss_type": "robust"}, "not one of sigmoid, ipo, hinge, simpo, alphapo"),
        ({"trainer_type": "cpo", "loss_type": "hinge", "label_smoothing": 0.1}, "not to hinge"),
        ({"trainer_type": "cpo", "loss_type": "alphapo", "cpo_alpha": 1}, "is 0 for alphapo"),
        ({"trainer_type": "cpo", "beta": 0}, "above 0 for cpo"),
    ],
)
def test_a_mistake_is_named(keys, message):
    with pytest.raises(ValueError, match=message):
        trainer(**{"trainer_type": "dpo"} | keys)


@pytest.mark.parametrize(
    ("name", "nearest"), [("ppo", "grpo"), ("bco", "kto"), ("xpo", "grpo"), ("Nash-MD", "grpo"), ("gfpo", "grpo")]
)
def test_a_lacking_method_is_refused_by_name_with_the_nearest(name, nearest):
    with pytest.raises(ValueError, match=f"'{name}' is not implemented here; use {nearest}"):
        trainer(trainer_type=name)


def test_easydels_names_and_defaults():
    cpo = trainer(trainer_type="cpo")
    assert (cpo.beta, cpo.loss_type, cpo.cpo_alpha, cpo.simpo_gamma, cpo.alpha) == (0.1, "sigmoid", 1, 0.5, 0)
    assert trainer(trainer_type="dpo", loss_type="aot_pair").loss_type == "aot_unpaired"


@pytest.mark.parametrize("name", ["dpo", "cpo", "orpo", "kto", "reward"])
def test_packing_may_be_asked_for(name):
    config = MODEL | {"trainer": {"trainer_type": name}, "mixture": {"pack_tokens": True}}
    assert load_settings(config).mixture.pack_tokens
    with pytest.raises(ValueError, match=r"can't be packed with trainer\.neftune_noise_alpha"):
        load_settings(config, ["trainer.neftune_noise_alpha=5"])


def test_the_best_checkpoint_may_go_by_a_part_of_a_summed_loss():
    def check(losses):
        keys = {"trainer_type": "dpo", "loss_type": losses, "metric_for_best_model": "cross_entropy"}
        mixture = {"informs": [{"type": "o/d"}], "eval_fraction": 0.1}
        check_training(load_settings(MODEL | {"trainer": keys, "mixture": mixture}))

    check(["sigmoid", "sft"])
    with pytest.raises(ValueError, match="this method has eval_loss, eval_accuracy"):
        check("sigmoid")


@pytest.mark.parametrize(
    ("before", "overrides", "warning"),
    [
        ("dpo", "trainer_type=cpo", "overflows"),
        ("dpo", "trainer_type=cpo loss_type=simpo", "gives AlphaPO's rewards"),
        ("dpo", "trainer_type=cpo loss_type=ipo", "gives AlphaPO's rewards"),
        ("dpo", "trainer_type=cpo loss_type=alphapo", ""),
        ("dpo", "trainer_type=cpo loss_type=simpo alpha=0.25", ""),
        ("cpo", "trainer_type=distillation", "no share in the loss"),
    ],
)
def test_an_alpha_left_over_from_another_method_is_warned_of(before, overrides, warning):
    resolved = resolve_config(MODEL | {"trainer": {"trainer_type": before}}) | {"teacher_model": MODEL["model"]}
    cautions = inspect_config(resolved, [f"trainer.{one}" for one in overrides.split()]).found.cautions
    assert [warning in one.message for one in cautions] == [True] * bool(warning)
