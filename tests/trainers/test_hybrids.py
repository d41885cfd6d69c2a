"""Models with recurrent layers, from a config to an export that the engine runs."""

import numpy as np
import pytest

from easydel.inference import SamplingParams, eSurge
from easydel.trainers import train
from tests.models.test_carried import assert_holds, with_tensors
from tests.trainers import tiny

DELTA = {"linear_num_key_heads": 2, "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
FAMILIES = {
    "qwen3_5_text": DELTA | {"head_dim": 16, "full_attention_interval": 2},
    "nemotron_h": {"hybrid_override_pattern": "M*E", "num_hidden_layers": 3, "head_dim": 8, "n_groups": 2}
    | {"mamba_num_heads": 4, "mamba_head_dim": 8, "ssm_state_size": 8, "time_step_limit": [0.0, float("inf")]}
    | {"moe_intermediate_size": 16, "moe_shared_expert_intermediate_size": 16},
}
PREDICTION = {"mtp.layers.0.eh_proj.weight": np.arange(6, dtype=np.float16).reshape(2, 3)}
ANSWERS = {"cat": "purr", "dog": "woof", "owl": "hoot"}

pytestmark = pytest.mark.slow


def write_model(folder, family):
    config = FAMILIES[family] | {"model_type": family, "architectures": None, "initializer_range": 0.1}
    return with_tensors(tiny.write_model(folder, **config), PREDICTION)


@pytest.mark.parametrize(
    ("family", "dtype", "lora"), [("qwen3_5_text", "fp32", None), ("nemotron_h", "bf16", {"rank": 8, "alpha": 32})]
)
def test_packed_chats_teach_what_the_engine_then_says(family, dtype, lora, tmp_path, capsys):
    rows = [tiny.chat(*pair) for pair in ANSWERS.items()] * 2
    trainer = {"learning_rate": 1e-2, "max_training_steps": 50, "lora": lora}
    model = write_model(tmp_path / "model", family)
    run = train(tiny.config(tmp_path, model, rows, loader={"dtype": dtype}, trainer=trainer)).folder
    assert "2 packed rows each; an epoch has 1" in capsys.readouterr().out
    assert_holds(run / "export", PREDICTION)
    engine = eSurge(run / "export", max_model_len=64, max_num_seqs=2, precompile=False)
    results = engine.chat([row["messages"][:1] for row in rows[:3]], SamplingParams(temperature=0))
    assert [result.outputs[0].text for result in results] == list(ANSWERS.values())
