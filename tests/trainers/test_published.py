"""Training on quantized checkpoints, against the same run on the weights that their libraries decode."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer, models

from easydel.modules import load_model, lora
from easydel.trainers import export, train
from tests.models import published
from tests.models.adapters import adapted
from tests.trainers import tiny


def run(folder, model, adapter, **trainer):
    Tokenizer(models.WordLevel({str(id): id for id in range(40)}, "0")).save(str(model / "tokenizer.json"))
    (model / "tokenizer_config.json").write_text(json.dumps({"eos_token": "2"}))
    rows = [{"input_ids": row} for row in published.IDS.tolist()]
    # Adam would turn the rounding of a gradient near zero into a whole step.
    trainer |= {"max_length": 8, "max_training_steps": 3, "adam_epsilon": 1e-3}
    return train(tiny.config(folder, model, rows, model={"adapter": adapter}, trainer=trainer)).folder


@pytest.mark.parametrize(
    ("name", "trainer"),
    [
        pytest.param("compressed_fp8_channels", {}, marks=pytest.mark.heavy, id="whole"),
        pytest.param("mxfp4", {"lora": {"rank": 2}}, marks=pytest.mark.slow, id="lora"),
        pytest.param("compressed_fp8_channels", {"lora": {"rank": 2}}, marks=pytest.mark.slow, id="lora-fp8"),
        pytest.param("nf4_with_a_wide_layer", {}, marks=pytest.mark.slow, id="regrouped"),
    ],
)
def test_a_run_is_the_one_on_the_decoded_weights(name, trainer, tmp_path):
    plain, adapter = published.unquantized(name, tmp_path / "plain"), None
    if name == "nf4_with_a_wide_layer":  # A new adapter's first values depend on how the layers are grouped.
        lora.save_adapter(adapted(load_model(plain)), adapter := str(tmp_path / "adapter"))
    ours = run(tmp_path / "ours", published.copy(name, tmp_path / "packed"), adapter, **trainer)
    expected = run(tmp_path / "expected", plain, adapter, **trainer)
    np.testing.assert_allclose(tiny.losses(ours), tiny.losses(expected), atol=1e-5)
    weights, start = published.read(expected / "export"), published.decoded(name)
    assert all(abs(weights[key] - start[key]).max() > 1e-4 for key in weights if key.endswith(("proj", "proj.weight")))
    for folder in ours / "export", export(ours, tmp_path / "again"):
        assert "quantiz" not in (folder / "config.json").read_text()
        exported = published.read(folder)
        assert exported.keys() == weights.keys()
        for key, weight in weights.items():
            np.testing.assert_allclose(exported[key], weight, atol=1e-4, err_msg=key)
