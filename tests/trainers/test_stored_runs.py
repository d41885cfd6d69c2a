"""Every later version must open these run folders. Add one for each new format, and never rewrite the old ones."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from easydel.infra.elarge_model import load_elm_config
from easydel.infra.elarge_model.cli import main
from easydel.trainers import export, train
from tests.trainers import tiny


@pytest.fixture(params=["format-1", "format-2"])
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "fixtures" / request.param, tmp_path / "stored"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return int(request.param[-1])


def test_a_stored_run_exports_the_weights_that_it_did(stored):
    np.testing.assert_equal(*(load_file(f"{path}/model.safetensors") for path in (export("run", "out"), "run/export")))


def test_a_stored_run_goes_on_as_an_unbroken_one(stored, caplog):
    first_steps = tiny.losses("run")
    train(load_elm_config("run/config.json", ["trainer.max_training_steps=5"]))
    assert ("began with an earlier release" in caplog.text) == (stored == 1)
    overrides = ["trainer.max_training_steps=5", "trainer.save_directory=unbroken", f"mixture.rules={stored}"]
    train(load_elm_config("run.json", overrides))
    assert tiny.losses("run")[:2] == first_steps
    assert tiny.losses("run") == pytest.approx(tiny.losses("unbroken"), abs=1e-5)


@pytest.mark.heavy
def test_a_stored_run_is_checked_as_it_can_be_and_pinned_from_then_on(stored, caplog, capsys):
    assert main(["generate", "run", "--prompt", "1+1", "--max-new-tokens", "1"]) == 0
    weights = Path("model/model.safetensors")
    weights.write_bytes((original := weights.read_bytes())[:-1] + b"@")
    with pytest.raises(ValueError, match="holds other weights"):
        train(load_elm_config("run.json", ["trainer.max_training_steps=3"]))
    weights.write_bytes(original)
    train(load_elm_config("run.json", ["trainer.max_training_steps=3"]))
    caplog.clear()
    train(load_elm_config("run.json", ["trainer.max_training_steps=4"]))
    assert "earlier release" not in caplog.text and load_elm_config("run/config.json")["mixture"]["rules"] == stored


def test_a_stored_export_is_known_by_its_mark_or_its_place_in_a_run(stored):
    export("run", shutil.copytree("run", "copy") + "/export")
    shutil.copytree("run/export", "out", ignore=shutil.ignore_patterns(".*"))
    with pytest.raises(FileExistsError, match="--force"):
        export("run", "out")
    shutil.copy(Path(__file__).parent / "fixtures" / f"export-mark-{stored}.json", "out/.easydel-export.json")
    assert export("run", "out") == Path("out")
