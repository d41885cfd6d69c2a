"""Every later version must open these run folders. Add one for each new format, and never rewrite the old ones."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from easydel.infra.elarge_model import load_elm_config
from easydel.trainers import export, train
from tests.trainers import tiny


@pytest.fixture(params=["format-1"])
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "fixtures" / request.param, tmp_path / "stored"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_a_stored_run_exports_the_weights_that_it_did(stored):
    np.testing.assert_equal(*(load_file(f"{path}/model.safetensors") for path in (export("run", "out"), "run/export")))


def test_a_stored_run_goes_on_as_an_unbroken_one(stored):
    first_steps = tiny.losses("run")
    train(load_elm_config("run/config.json", ["trainer.max_training_steps=5"]))
    train(load_elm_config("run.json", ["trainer.max_training_steps=5", "trainer.save_directory=unbroken"]))
    assert tiny.losses("run")[:2] == first_steps
    assert tiny.losses("run") == pytest.approx(tiny.losses("unbroken"), abs=1e-5)


def test_a_stored_export_is_known_by_its_mark_or_its_place_in_a_run(stored):
    export("run", shutil.copytree("run", "copy") + "/export")
    shutil.copytree("run/export", "out")
    with pytest.raises(FileExistsError, match="--force"):
        export("run", "out")
    shutil.copy(Path(__file__).parent / "fixtures" / "export-mark-1.json", "out/.easydel-export.json")
    assert export("run", "out") == Path("out")
