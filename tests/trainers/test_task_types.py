"""Every task type with an encoder fine-tunes from a config. The decoders' are in test_train.py."""

import math

import pytest

from easydel.infra.elarge_model import find_model
from easydel.modules import load_model
from easydel.trainers import train
from tests.trainers import task_types, tiny


@pytest.mark.parametrize("setup", task_types.each(quick=["bert", "vit"]))
def test_it_learns_and_the_export_reloads(setup, tmp_path):
    train(setup.config(tmp_path))
    run = tmp_path / "run"
    losses = tiny.losses(run)
    assert sum(losses[-4:]) < sum(losses[:4]) * 0.75
    if setup.task.endswith("classification"):
        assert tiny.metrics(run)[-1]["accuracy"] == 1
    else:
        # A model that ignores its input loses log(2) on one of a reply's five or so tokens.
        assert losses[-1] < math.log(2) / 10

    exported = load_model(run / "export")
    assert type(exported) is find_model({"model": {"name_or_path": str(run / "export")}})[1].module
    assert type(exported) is type(load_model(tmp_path / "model", setup.task, abstract=True))
    if setup.columns[1] == "label":
        assert exported.config.id2label == {"0": "blue", "1": "red"}


@pytest.mark.parametrize("name", ["bert", "vit"])
def test_a_model_without_a_head_asks_for_a_task(name, tmp_path):
    config = task_types.SETUPS[name].config(tmp_path)
    del config["model"]["task"]
    with pytest.raises(ValueError, match=r"a task with a head.*model\.task"):
        train(config)
