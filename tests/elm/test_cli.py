import importlib.metadata
import json
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
import yaml

from easydel.infra.elarge_model import resolve_config
from easydel.infra.elarge_model.cli import doctor

ROOT = Path(__file__).parents[2]
GOOD = "model: {name_or_path: m}\nloader: {token: secret}\n"


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_validate_goes_through_every_file(write, easydel):
    result = easydel("validate", write("bad.yaml", GOOD + "trainr: 1"), "gone.yaml", write("lr=1.yaml", GOOD))
    assert (result.status, result.out) == (1, "lr=1.yaml: ok\n")
    assert result.err.splitlines() == [
        "error: bad.yaml:3: trainr: unknown key; did you mean 'trainer'?",
        "error: gone.yaml: No such file or directory",
    ]
    result = easydel("validate", "--lenient", "bad.yaml")
    assert result.status == 0 and result.err.startswith("warning: bad.yaml:3: trainr")


def test_show(write, easydel):
    result = easydel("show", write("run.yaml", GOOD + "eval: {seed: 1}"), "trainer.learning_rate=1e-4")
    shown = json.loads(result.out)
    assert (shown["trainer"], shown["loader"]) == ({"learning_rate": 0.0001}, {"dtype": "bf16", "param_dtype": "fp32"})
    assert result.err == "warning: run.yaml: these keys have no effect: eval.seed\n"
    result = easydel("show", "run.yaml", "--resolved", "trainer.seed=3")
    assert json.loads(result.out)["trainer"]["optimizer"] == "adamw" and "secret" not in result.out


def test_schema(easydel):
    rate = json.loads(easydel("schema").out)["properties"]["trainer"]["properties"]["learning_rate"]
    assert (rate["type"], rate["minimum"]) == ("number", 0)


def test_mistakes_have_no_traceback_unless_asked(write, easydel, monkeypatch):
    assert easydel("valdate").err == "error: unknown command 'valdate'; did you mean 'validate'?\n"
    assert (easydel("show", "gone.yaml").status, easydel("--help").status) == (1, 0)
    monkeypatch.setenv("EASYDEL_DEBUG", "1")
    with pytest.raises(FileNotFoundError):
        easydel("show", "gone.yaml")


def test_each_heavy_command_names_its_package(easydel, monkeypatch):
    monkeypatch.setattr(importlib.metadata, "entry_points", lambda group: importlib.metadata.EntryPoints())
    listed = dict(re.findall(r"^  (\w+) .*\(needs (.+)\)$", easydel().out, re.MULTILINE))
    projects = [tomllib.loads(path.read_text())["project"] for path in ROOT.glob("packages/*/pyproject.toml")]
    owners = {name: one["name"] for one in projects for name in one.get("entry-points", {}).get("easydel.commands", ())}
    assert listed == owners and owners["train"] == "easydel-trainers"
    for name, package in owners.items():
        result = easydel(name, "run.yaml")
        assert result.status == 1 and package in result.err


def test_doctor(write, install, easydel, monkeypatch):
    write("jax.py", "raise SystemExit('a script of the working folder')")
    result = easydel("doctor")
    assert result.status == 0 and re.search(r"easydel-elm +\d.*devices +\d+ x cpu", result.out, re.DOTALL)
    monkeypatch.setattr(doctor, "_PROBE", "raise SystemExit('no driver')")
    install("easydel", {})
    result = easydel("doctor")
    assert result.status == 1 and "no driver" in result.err and "pip uninstall easydel" in result.err


@pytest.mark.slow
def test_doctor_tries_the_kernels_in_a_process_of_their_own():
    command = [sys.executable, "-m", "easydel.infra.elarge_model", "doctor", "--kernels"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    for operation in "attention", "grouped_matmul", "loss", "rms_norm":
        assert re.search(rf"^{operation}: .*\n  \w+ +ok +[\d.]+ ms$", done.stdout, re.MULTILINE), operation


def test_validate_imports_nothing_heavy(write):
    code = (
        "import sys; from easydel.infra.elarge_model.cli import main; main(['validate', 'a.yaml']); print(*sys.modules)"
    )
    write("a.yaml", GOOD)
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert output.startswith("a.yaml: ok")
    assert not {"jax", "numpy", "huggingface_hub"} & set(output.split())


def test_the_example_plugin(write, install, easydel, monkeypatch):
    project = tomllib.loads((ROOT / "examples/plugin/pyproject.toml").read_text())["project"]
    install("easydel_bigram", project["entry-points"])
    monkeypatch.syspath_prepend(ROOT / "examples/plugin/src")
    assert easydel("tokens", write("run.yaml", GOOD), "trainer.total_batch_size=3").out == f"{3 * 1024}\n"

    monkeypatch.setenv("PYTHONPATH", str(ROOT / "examples/plugin/src"))
    listing = "import sys; from easydel.infra.factory import registry; assert 'bigram' in registry.model_types()\n"
    listing += "assert not {'easydel_bigram', 'jax'} & set(sys.modules)\n"
    code = listing + next(code for code in snippets("extending.md", "python") if "build_model" in code)
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.stdout == f"{np.eye(3, dtype='float32')[[2]]}\n", result.stderr


def test_a_third_partys_method_settings(write, install):
    write("simpo_settings.py", next(code for code in snippets("extending.md", "python") if "TypedDict" in code))
    install("simpo", {"easydel.method_settings": {"simpo": "simpo_settings:SimPOSettings"}})
    config = {"model": {"name_or_path": "m"}, "trainer": {"trainer_type": "SimPO", "beta": 2}}
    trainer = resolve_config(config)["trainer"]
    assert (trainer["trainer_type"], trainer["gamma"], trainer["beta"]) == ("simpo", 0.5, 2)
    for overrides, message in (("gamma=-1", ">= 0"), ("gama=1", "mean 'gamma'"), ("trainer_type=simp", "mean 'simpo'")):
        with pytest.raises(ValueError, match=message):
            resolve_config(config, [f"trainer.{overrides}"])


def test_the_pre_commit_hook(write, easydel):
    (hook,) = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    names = [write("configs/a.yaml", GOOD), write("configs/b.toml", "modle = 1"), write("pyproject.toml", "")]
    result = easydel(*hook["entry"].split()[1:], *(name for name in names if re.search(hook["files"], name)))
    assert (result.status, result.out) == (1, "configs/a.yaml: ok\n") and "pyproject" not in result.err


def test_the_reference_is_current(easydel):
    command = "sed -i '/^## Keys$/,$d' docs/config.md && easydel schema --markdown >> docs/config.md"
    page = (ROOT / "docs/config.md").read_text()
    assert page[page.index("\n## Keys\n") + 1 :] == easydel("schema", "--markdown").out, f"run: {command}"


def test_the_manuals_examples_run(write, easydel):
    for text in snippets("config.md", "yaml"):
        write(text.partition("\n")[0].removeprefix("# "), text)
    for line in snippets("config.md", "sh")[0].splitlines():
        assert easydel(*shlex.split(line, comments=True)[1:]).status == 0, line
    command, *expected = snippets("config.md", "console")[0].splitlines()
    assert easydel(*command.split()[2:]).err.splitlines() == expected
    subprocess.run([sys.executable, "-c", snippets("config.md", "python")[0]], check=True)
    assert json.loads(Path("copy.json").read_text())["trainer"]["seed"] == 1


def test_ctrl_c_runs_a_commands_exit_handlers_and_skips_the_teardown():
    """A teardown around a compilation that is still going on ends in a segmentation fault."""
    program = """
import atexit, sys
from easydel.infra.elarge_model.cli import dispatch

def command(argv):
    atexit.register(print, "tidied")
    raise KeyboardInterrupt

atexit.register(print, "torn down")
dispatch.BUILT_IN["show"] = command
sys.exit(dispatch.main())
"""
    done = subprocess.run([sys.executable, "-c", program, "show"], capture_output=True, text=True, check=False)
    assert (done.returncode, done.stdout) == (130, "tidied\n")
