"""`easydel plan`, against figures worked by hand. A benchmark compares it with a measured run."""

import json
import shlex
import subprocess
from pathlib import Path

import pytest

from easydel.infra.elarge_model.cli import main
from easydel.modules import load_model, lora
from easydel.trainers.plan import target
from tests.models import towers
from tests.trainers import tiny
from tests.trainers.scale import runs

pytestmark = pytest.mark.heavy

# The tiny Llama: width 32, 2 layers, keys and values of 16, an MLP of 64, a vocabulary of 260.
ATTENTION, MLP, HEAD, NORMS = 2 * (2 * 32 * 32 + 2 * 32 * 16), 2 * 3 * 32 * 64, 260 * 32, 5 * 32
PARAMETERS = ATTENTION + MLP + 2 * HEAD + NORMS


def write_sizes(folder, **sizes):
    """A model with neither weights nor a tokenizer."""
    (folder / "model").mkdir()
    (folder / "model" / "config.json").write_text(json.dumps(tiny.LLAMA | sizes))
    return folder / "model"


def plan(*arguments, status=0):
    command = [*runs.EASYDEL, "plan", *map(str, arguments)]
    child = subprocess.run(command, cwd=runs.ROOT, env=runs.environment(1), capture_output=True, text=True)
    assert child.returncode == status, child.stderr
    return child.stdout


def test_the_figures_of_a_small_model(tmp_path, capsys):
    config = runs.write_config(tmp_path, write_sizes(tmp_path), max_length=64)
    assert main(["plan", config, "--json", "--memory", "1GiB"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["parameters"], found["tokens_per_step"], found["fits"]) == (PARAMETERS, 8 * 64, True)
    # Six FLOPs for each weight and token; in each layer, two products of width 32 with half of the keys.
    assert found["flops_per_step"] == 6 * 8 * 64 * (ATTENTION + MLP + HEAD + 2 * 2 * 32 * 32)
    kinds = found["bytes_by_kind"]
    assert kinds["trained weights"] == kinds["gradients"] == 4 * PARAMETERS
    assert 0 <= kinds["optimizer state"] - 8 * PARAMETERS < 64
    assert found["bytes_per_device"] == sum(kinds.values())
    assert not (tmp_path / "run").exists()


def test_a_model_with_images_is_planned_on_text(tmp_path, capsys):
    model = towers.describe(tmp_path / "model", "mistral3", text_config=tiny.LLAMA)
    assert main(["plan", runs.write_config(tmp_path, model, max_length=64), "--json"]) == 0
    printed = capsys.readouterr()
    found = json.loads(printed.out)
    assert "This plan is for rows of text" in printed.err
    assert found["parameters"] > found["trained_parameters"] == PARAMETERS
    assert found["flops_per_step"] == 6 * 8 * 64 * (ATTENTION + MLP + HEAD + 2 * 2 * 32 * 32)
    assert 0 <= found["bytes_by_kind"]["optimizer state"] - 8 * PARAMETERS < 64


def test_flops_leave_out_idle_experts_and_the_gradients_of_frozen_weights(tmp_path):
    folder = write_sizes(tmp_path, model_type="mixtral", num_local_experts=8, num_experts_per_tok=2)
    model = load_model(folder, "causal_lm", abstract=True)
    weights, scores = ATTENTION + 2 * MLP + 2 * 8 * 32 + HEAD, 2 * 2 * 32 * 5
    assert model.row_flops(10) == (20 * (weights + scores), 40 * (weights + scores))
    lora.add_lora(model, rank=4, target_modules=["q_proj"])
    factors = 2 * 2 * 4 * 32
    assert model.row_flops(10) == (20 * (weights + factors + scores), 20 * (weights + 2 * factors + 2 * scores))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--memory", "lots"], "such as 80GB"),
        (["--memory", "0"], "such as 80GB"),
        (["--devices", "0"], "at least 1"),
        (["--devices", "8", "sharding.dcn_axis_dims=[-1,1,1,1,1]"], "give their number"),
        (["--target", "h100:0"], "from 1 to 16,384 devices"),
        (["--target", "v5e:1000x1000"], "from 1 to 16,384 devices"),
        (["--target", "h100x:8"], "takes a100, h100, h200, b200"),
        (["--target", "h100:2x2"], "takes a100, h100, h200, b200"),
        (["--target", "v6e"], "such as v6e:4x4"),
        (["--dump", "no/such/step.hlo"], "there is no folder no/such"),
        (["model.extra_kwargs.vision_config={}"], "for text models"),
    ],
)
def test_mistakes(tmp_path, capsys, arguments, message):
    assert main(["plan", runs.write_config(tmp_path, write_sizes(tmp_path)), *arguments]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(("name", "extra"), [("h100:8", "[cuda] or [cuda13]"), ("v6e:4x4", "[tpu]")])
def test_a_target_that_is_not_installed_names_its_extra(tmp_path, capsys, monkeypatch, name, extra):
    monkeypatch.setattr(target, "_installed", lambda distribution: False)
    assert main(["plan", runs.write_config(tmp_path, write_sizes(tmp_path)), "--target", name]) == 1
    assert f"install easydel-trainers{extra}" in capsys.readouterr().err


def test_a_stand_in_says_so_and_a_dump_replaces_only_a_dump(tmp_path, capsys):
    config, dump = runs.write_config(tmp_path, write_sizes(tmp_path), max_length=64), tmp_path / "step.hlo"
    dump.write_text("HloModule earlier")
    assert main(["plan", config, "platform.backend=gpu", "--dump", str(dump)]) == 0
    assert "This plan is a stand-in" in capsys.readouterr().err and "ENTRY" in dump.read_text()
    assert main(["plan", config, "--dump", config]) == 1
    assert "not an earlier dump" in capsys.readouterr().err and json.loads(Path(config).read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "sequences", "passes"),
    [
        (["trainer.trainer_type=dpo"], 16, 4),
        (["trainer.trainer_type=kto"], 16, 3),
        (["trainer.trainer_type=grpo", "trainer.reward_funcs=[exact_match]"], 32, 3),
    ],
)
def test_other_methods(tmp_path, capsys, overrides, sequences, passes):
    """A backward pass counts as two forward ones, and a reference model as one."""
    assert main(["plan", runs.write_config(tmp_path, write_sizes(tmp_path), max_length=64), "--json", *overrides]) == 0
    found = json.loads(capsys.readouterr().out)
    assert found["flops_per_step"] == 2 * passes * sequences * 64 * (ATTENTION + MLP + HEAD + 2 * 2 * 32 * 32)
    assert found["bytes_by_kind"]["frozen weights"] == 4 * PARAMETERS * (sequences == 16)


@pytest.mark.slow
def test_a_70b_llama_on_64_devices_fits_once_the_advice_is_taken():
    arguments = "examples/llama-70b/run.yaml", "--devices", 64, "--memory", "80GB"
    report = plan(*arguments, status=1)
    assert "does not fit" in report
    found = json.loads(plan(*arguments, "--json", *shlex.split(report.partition("overrides:")[2])))
    assert found["parameters"] == 70_553_706_496  # As published.
    assert found["bytes_by_kind"]["trained weights"] == pytest.approx(4 * found["parameters"] / 64, rel=0.01)
    assert found["fits"] and found["tokens_per_step"] == 128 * 4096
