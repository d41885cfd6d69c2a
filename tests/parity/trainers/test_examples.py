from pathlib import Path

import pytest

from easydel.infra.elarge_model.cli import main
from tests.trainers import tiny

ROOT = Path(__file__).parents[3]
EXAMPLES = sorted(path for path in ROOT.glob("examples/methods/*.yaml") if path.stem != "common")


@pytest.mark.slow
@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_each_method_example_trains_the_real_model(example, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert main(["train", str(example), f"trainer.save_directory={tmp_path}"]) == 0
    assert any(line["grad_norm"] > 0 for line in tiny.metrics(tmp_path))
    before, after = (line["eval_loss"] for line in tiny.metrics(tmp_path, "eval_loss"))
    # GRPO's loss is 0 on average, whatever the model has learned.
    assert after < before or example.stem in ("grpo", "rloo")
