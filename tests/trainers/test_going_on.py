"""A run's opening words, its epochs and its time limit, and going on from its weights with other settings."""

import json
import math
import shlex
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from easydel.infra.elarge_model import build_model
from easydel.infra.elarge_model.cli import main
from easydel.modules import load_model
from easydel.trainers import train
from easydel.trainers.refusal import CannotResume, suggesting_a_command
from easydel.trainers.run import summary
from tests.trainers import tiny
from tests.trainers.test_methods import pairs
from tests.trainers.test_train import HELD_OUT, logits, reply_loss, with_evaluation

pytestmark = pytest.mark.heavy


def written(folder, config):
    (folder / "run.json").write_text(json.dumps(config))
    return str(folder / "run.json")


def saved_steps(run):
    return sorted(int(path.name) for path in run.glob("checkpoints/*"))


def held_out(run):
    return [line["eval_loss"] for line in tiny.metrics(run, "eval_loss")]


def suggested(capsys):
    name, *arguments = shlex.split(capsys.readouterr().err.splitlines()[-1])
    assert name == "easydel"
    return arguments


@pytest.fixture(scope="module")
def first(tmp_path_factory, llama):
    """Its export is rounded, so only its checkpoints have its weights."""
    folder = tmp_path_factory.mktemp("my first")
    config = with_evaluation(folder, llama, max_training_steps=2, save_steps=1, export_dtype="bf16")
    return written(folder, config), train(config)


def test_a_run_says_what_it_will_do_keeps_to_its_epochs_and_stops_in_time(tmp_path, llama, capsys):
    pace = {"max_training_steps": None, "num_train_epochs": 1.5, "saves_per_epoch": 1, "evals_per_epoch": 2}
    config = with_evaluation(tmp_path, llama, **pace, gradient_accumulation_steps=4, scheduler="wsd", decay_steps=2)
    config["mixture"]["pack_tokens"] = False
    run, command = tmp_path / "run", ["train", written(tmp_path, config)]
    assert main([*command, "trainer.training_time_limit=0.001"]) == 0
    out, err = capsys.readouterr()
    weights = sum(tensor.size for tensor in load_file(llama / "model.safetensors").values())
    assert out.splitlines()[2:6] == [
        "steps: 5, of 8 rows each; an epoch has 3",
        f"weights: all {weights:,} are trained, by sft with adamw",
        "effective batch: 8 rows, as 4 micro-batches of 2",
        "device: 1 x cpu; computing in float32, with float32 weights",
    ]
    assert out.splitlines()[6].startswith("kernels: attention (") and "kernel on" not in err
    assert "Compiling the training step." in err and "learning_rate 0.003" in err and "epoch 0.33" in err
    assert "stopped by the time limit after step 1" in err and saved_steps(run) == [1]
    np.testing.assert_array_equal(logits(load_model(run / "export")), logits(build_model(tiny.config(tmp_path, run))))

    assert main([*command, "trainer.training_time_limit=1h"]) == 0
    assert saved_steps(run) == [1, 3, 5]
    assert [line["step"] for line in tiny.metrics(run, "eval_loss")] == [0, 2, 3, 5]
    assert [line["learning_rate"] for line in tiny.metrics(run)] == pytest.approx([3e-3] * 4 + [1.5e-3])


def test_the_command_that_a_refusal_prints_goes_on_from_the_weights(first, tmp_path, capsys):
    runs = tmp_path / "checkpoints"
    old, new = shutil.copytree(first[1].folder, runs / "my run"), runs / "my run-2"
    assert main(["train", first[0], "trainer.learning_rate=1e-3", f"trainer.save_directory={old}"]) == 1
    assert main(command := suggested(capsys)) == 0
    assert held_out(new)[0] == held_out(old)[-1] == pytest.approx(reply_loss(first[1].model, HELD_OUT), abs=1e-5)
    assert tiny.metrics(new)[0]["learning_rate"] == pytest.approx(1e-3) and saved_steps(old) == [1, 2]

    assert main([*command, f"model.name_or_path={old}/checkpoints/1"]) == 1
    assert suggested(capsys)[-2:] == [f"model.name_or_path={new}", f"trainer.save_directory={new}-2"]
    shutil.rmtree(old)
    moved = runs.rename(tmp_path / "moved")
    assert main([*(word.replace(str(runs), str(moved)) for word in command), "trainer.max_training_steps=3"]) == 0
    assert saved_steps(moved / new.name) == [1, 2, 3]


def test_a_key_that_changes_nothing_stops_no_resume(first, tmp_path, capsys):
    run = shutil.copytree(first[1].folder, tmp_path / "run")
    assert main(["train", first[0], f"trainer.save_directory={run}", "trainer.neftune_noise_alpha=0"]) == 0
    out, err = capsys.readouterr()
    assert "has already finished" in out and "diverged" not in err


def test_the_printed_command_has_no_token():
    secret, plain = ["loader.token=hf_1", "loader={token: hf_2}"], ["mixture.informs.0.format_fields.token=word"]
    with pytest.raises(ValueError) as caught, suggesting_a_command("train", ["a", *secret, *plain], secret + plain):
        raise CannotResume("No.", ["trainer.seed=1"])
    assert "hf_" not in str(caught.value) and "your loader.token and loader added" in str(caught.value)
    assert str(caught.value).splitlines()[-1] == f"easydel train a {plain[0]} trainer.seed=1"


def test_weights_that_are_gone_or_still_needed_are_named(first, tmp_path):
    old = shutil.copytree(first[1].folder, tmp_path / "old")
    stored = json.loads((old / "config.json").read_text())
    stored["model"]["name_or_path"] = str(shutil.copytree(old / "export", tmp_path / "run/starting_model"))
    (old / "config.json").write_text(json.dumps(stored))
    with pytest.raises(FileExistsError, match=r"starting_model, which .*old needs"):
        train(tiny.config(tmp_path, old))
    shutil.rmtree(old / "checkpoints")
    (old / "best").mkdir()
    with pytest.raises(FileNotFoundError, match="best is not a whole checkpoint"):
        train(tiny.config(tmp_path, old / "best"))
    shutil.rmtree(old / "export")
    with pytest.raises(FileNotFoundError, match="no whole checkpoint, and no export in the format hf"):
        train(tiny.config(tmp_path, old))


def test_every_reader_of_a_config_takes_a_run(first, tmp_path, capsys):
    config, result = first
    named = [f"model.name_or_path={result.folder}", f"trainer.save_directory={tmp_path}/new"]
    assert main(["validate", config, *named, "--check-model"]) == main(["data", config, *named]) == 0
    assert "24 kept" in capsys.readouterr().out and not (tmp_path / "new").exists()
    model = build_model({"model": {"name_or_path": str(result.folder)}, "loader": {"dtype": "fp32"}})
    np.testing.assert_array_equal(logits(model), logits(result.model))
    assert main(["train", config, named[0]]) == 1
    assert "is this run's own folder" in capsys.readouterr().err
    with pytest.raises(ValueError, match=r"set model\.name_or_path=.*run and trainer\.save_directory=.*run-2$"):
        train(tiny.config(tmp_path, result.folder / "export", trainer={"save_directory": str(result.folder)}))


@pytest.mark.slow
def test_a_run_teaches_is_planned_and_serves_with_only_its_export(first, tmp_path, llama):
    old = shutil.copytree(first[1].folder, tmp_path / "old")
    teacher = {"teacher_model": {"name_or_path": str(old)}}
    config = with_evaluation(tmp_path, old, trainer_type="distillation", max_training_steps=1) | teacher
    assert main(["plan", written(tmp_path, config)]) == 0
    assert train(config).history[0]["eval_kl"] == pytest.approx(0, abs=1e-6)
    shutil.rmtree(old / "checkpoints")
    result = train(with_evaluation(tmp_path / "late", old, max_training_steps=1))
    assert held_out(result.folder)[0] == pytest.approx(reply_loss(load_model(old / "export"), HELD_OUT), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "sections", [{}, {"quantization": {"model": "nf4", "block_size": 16}}, {"model": {"special_tokens": ["<tool>"]}}]
)
def test_the_same_adapter_is_trained_further_and_another_starts_from_the_merge(tmp_path, llama, capsys, sections):
    config = with_evaluation(tmp_path, llama, max_training_steps=1, lora={"rank": 2}, learning_rate=0.03)
    config |= {name: config.get(name, {}) | section for name, section in sections.items()}
    command, run = ["train", written(tmp_path, config)], tmp_path / "run"
    assert main(command) == 0
    trained = sum(tensor.size for tensor in load_file(run / "adapter/adapter_model.safetensors").values())
    total = trained + sum(tensor.size for tensor in load_file(llama / "model.safetensors").values())
    assert "model" in sections or f"weights: {trained:,} of {total:,} " in capsys.readouterr().out
    for seed in (1, 2) if sections else (1,):
        assert main([*command, f"trainer.seed={seed}"]) == 1
        assert main(command := suggested(capsys)) == 0
        old, run = run, run.with_name(f"{run.name}-2")
        assert held_out(old)[0] != held_out(old)[-1] == pytest.approx(held_out(run)[0], abs=1e-6)
        assert json.loads((run / "adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(llama)

    assert main([*command, "trainer.lora.rank=4"]) == 1
    assert main(suggested(capsys)) == 0
    if "quantization" in sections:
        assert "would round away" in capsys.readouterr().err
    else:
        assert held_out(run.with_name(f"{run.name}-2"))[0] == pytest.approx(held_out(run)[-1], abs=1e-5)


@pytest.mark.slow
def test_a_new_head_gets_a_new_adapter(tmp_path, llama):
    trainer = {"max_training_steps": 1, "lora": {"rank": 2}}
    old = train(tiny.config(tmp_path, llama, trainer=trainer))
    new = train(tiny.config(tmp_path / "new", old.folder, pairs(4), trainer=trainer | {"trainer_type": "reward"}))
    assert any("score" in name for name in load_file(new.folder / "adapter/adapter_model.safetensors"))
    merged = [
        (folder / "model.safetensors").read_bytes() for folder in (old.folder / "export", new.folder / "starting_model")
    ]
    assert merged[0] == merged[1]


@pytest.mark.parametrize(("loader", "ratio", "hints"), [({}, 3.0, 1), ({}, 0.5, 0), ({"dtype": "bf16"}, 3.0, 0)])
def test_only_a_slow_cpu_with_no_dtype_gets_the_hint(tmp_path, llama, monkeypatch, caplog, loader, ratio, hints):
    assert 0 < summary.bf16_slowdown() < math.inf
    monkeypatch.setattr(summary, "bf16_slowdown", lambda: ratio)
    monkeypatch.setattr("easydel.trainers.training.fit", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(tiny.config(tmp_path, llama) | {"loader": loader})
    assert caplog.text.count("3.0 times as long to multiply in bf16") == hints
