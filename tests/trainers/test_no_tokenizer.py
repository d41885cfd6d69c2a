"""A model that reads no text, from a folder that holds no tokenizer."""

from pathlib import Path

import numpy as np
import pytest

from easydel.modules import load_model
from easydel.trainers import export, train
from tests.trainers import task_types


@pytest.mark.heavy
def test_vit_trains_and_exports(tmp_path):
    config = task_types.SETUPS["vit"].config(tmp_path, max_training_steps=2)
    base = Path(config["model"]["name_or_path"])
    for name in ("tokenizer.json", "tokenizer_config.json"):
        (base / name).unlink()
    train(config)
    folders = tmp_path / "run/export", export(tmp_path / "run", tmp_path / "again")
    for folder in folders:
        assert not list(folder.glob("tokenizer*"))
        assert (folder / "preprocessor_config.json").read_bytes() == (base / "preprocessor_config.json").read_bytes()
    first, second = (load_model(folder)(np.ones((1, 3, 8, 8), np.float32)).logits for folder in folders)
    assert np.isfinite(first).all() and (first == second).all()
