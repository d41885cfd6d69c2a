"""LoRA and QLoRA through the training loop."""

import math
import shutil

import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.tree import leaves
from safetensors.numpy import load_file

from easydel.trainers import evaluate, export, train
from tests.trainers import tiny

LORA = {"rank": 4, "dropout": 0.1}
FACTORS = 2 * 4 * (2 * (32 + 32) + 2 * (32 + 16) + 3 * (32 + 64))


def qlora(folder, llama, steps):
    trainer = {"lora": LORA, "learning_rate": 2e-2, "max_training_steps": steps, "save_steps": 10}
    return tiny.config(folder, llama, mixture={"eval_fraction": 4}, quantization={"model": "nf4"}, trainer=trainer)


def adapter(folder):
    return load_file(folder / "adapter/adapter_model.safetensors")


@pytest.fixture(scope="module")
def finished(tmp_path_factory, llama):
    return train(qlora(tmp_path_factory.mktemp("qlora"), llama, 20)).folder


def test_qlora_learns_and_changes_only_the_projections(finished, llama):
    before, *_, after = tiny.metrics(finished, "eval_loss")
    assert after["eval_loss"] < before["eval_loss"] - 0.3
    base, merged = load_file(llama / "model.safetensors"), load_file(finished / "export/model.safetensors")
    assert all(np.array_equal(base[name], merged[name]) != ("_proj" in name) for name in base)


def test_a_checkpoint_holds_the_factors_and_their_two_moments_alone(finished):
    (tree,) = (path.parent for path in (finished / "checkpoints/20").rglob("_METADATA"))
    sizes = [math.prod(leaf.shape) for leaf in leaves(ocp.PyTreeCheckpointer().metadata(tree).item_metadata.tree)]
    assert sum(size for size in sizes if size > 8) == 3 * FACTORS


def test_a_run_resumes_and_exports_exactly(finished, tmp_path, llama):
    np.testing.assert_equal(adapter(export(finished, tmp_path / "again")), adapter(finished))
    shutil.rmtree(shutil.copytree(finished, tmp_path / "run") / "checkpoints/20")
    shutil.rmtree(tmp_path / "run/adapter")
    resumed = train(qlora(tmp_path, llama, 20)).folder
    assert tiny.losses(resumed) == tiny.losses(finished)
    np.testing.assert_equal(adapter(resumed), adapter(finished))


def test_an_adapter_is_not_put_on_other_weights(finished, tmp_path, llama):
    run, other = shutil.copytree(finished, tmp_path / "run"), tiny.write_model(tmp_path / "other", seed=1)
    (run / "config.json").write_text((run / "config.json").read_text().replace(str(llama), str(other)))
    with pytest.raises(ValueError, match="trained from another model: its model differed"):
        export(run, tmp_path / "out")
    with pytest.raises(ValueError, match="its quantization differed"):
        evaluate(qlora(tmp_path, llama, 20) | {"quantization": {}})


@pytest.mark.slow
def test_the_reference_of_a_saved_adapter_has_that_adapter(finished, tmp_path, llama):
    rows = [{"prompt": f"{n}+{n}", "chosen": f"{2 * n}", "rejected": "no"} for n in range(4)]
    trainer = {"trainer_type": "dpo", "max_training_steps": 1}
    config = tiny.config(tmp_path, llama, rows, trainer=trainer, quantization={"model": "int8"})
    config["model"]["adapter"] = str(finished / "adapter")
    assert evaluate(config)["eval_loss"] == pytest.approx(math.log(2), abs=1e-5)
    assert train(config).step == 1


@pytest.mark.slow
def test_a_saved_adapter_is_trained_further(finished, tmp_path, llama):
    config = qlora(tmp_path, llama, 1)
    config["model"]["adapter"], config["trainer"]["lora"] = str(finished / "adapter"), None
    further = train(config).folder
    start, end = tiny.metrics(further, "eval_loss")[0], tiny.metrics(finished, "eval_loss")[-1]
    assert start["eval_loss"] == pytest.approx(end["eval_loss"], abs=1e-6)
    moves = [abs(adapter(further)[name] - values).max() for name, values in adapter(finished).items()]
    assert moves == pytest.approx([2e-2] * len(moves), rel=1e-2)  # Adam's first step is the learning rate
