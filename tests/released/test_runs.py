"""Runs that a release left stopped go on to the losses that it reached unbroken, and its plug-ins still work."""

import json
from pathlib import Path

import pytest

from easydel.modules import load_model
from easydel.trainers import train
from tests.trainers import tiny

pytestmark = pytest.mark.usefixtures("working_copy")


def expected(part, name):
    return json.loads(Path("expected.json").read_text())[part][name]


RUNS = ["full", "lora", "experts", "experts-lora", "dpo", "plugin-method", "plugin-model"]


@pytest.mark.parametrize("name", [*RUNS, pytest.param("grpo", marks=pytest.mark.slow)])
def test_a_stopped_run_goes_on_to_the_same_losses(name):
    before = tiny.metrics(f"run-{name}")
    train(f"{name}.json")
    assert tiny.metrics(f"run-{name}")[: len(before)] == before  # with their timings, so no step was run again
    assert tiny.losses(f"run-{name}") == pytest.approx(expected("runs", name), abs=1e-4)


@pytest.mark.parametrize("name", ["mixed", "acme", "running"])
def test_a_model_generates_the_same_tokens(name):
    assert load_model(name).generate([[5, 6, 7]], max_new_tokens=8).tolist() == expected("generated", name)
