"""One file, run by TRL's own script and by us once it is converted."""

import importlib

import numpy as np
import peft
import pytest
import trl
import yaml

from easydel.infra.base_module.text import Tokenizer
from easydel.infra.elarge_model.convert import convert
from easydel.modules import load_model, lora
from easydel.trainers import train
from tests.trainers import tiny

CHATS = tiny.chats(8)
TEXTS = [{"prompt": f"{n}+{n}=", "completion": f"{2 * n}" + "!" * (n % 3)} for n in range(8)]
PAIRS = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "no"} for row in TEXTS]


@pytest.mark.parametrize(
    ("method", "rows"),
    [
        pytest.param("sft", CHATS, id="chats"),
        pytest.param("sft", TEXTS, id="completions"),
        pytest.param("dpo", PAIRS, id="pairs", marks=pytest.mark.slow),
    ],
)
def test_the_first_losses_are_trls(tmp_path, monkeypatch, made_by_transformers, method, rows):
    """Schedule, rank, alpha, targets, masking and packing are left to TRL's defaults."""
    monkeypatch.chdir(tmp_path)
    base, data = made_by_transformers(), tiny.write_rows("rows.jsonl", rows)
    theirs = {"model_name_or_path": base, "datasets": [{"path": "json", "data_files": data}], "output_dir": "theirs"}
    theirs |= {"use_peft": True, "bf16": False, "use_cpu": True, "learning_rate": 5e-3}
    theirs |= {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "warmup_steps": 0.2}
    theirs |= {"weight_decay": 0.1, "logging_steps": 1, "train_sampling_strategy": "sequential"}
    if method == "sft":  # TRL's DPO switches the default dropout off.
        theirs["lora_dropout"] = 0.0
    (tmp_path / "trl.yaml").write_text(yaml.safe_dump(theirs))

    result = convert("trl.yaml")
    assert result.unsupported == []
    ours = tiny.losses(train(result.config | {"trainer": result.config["trainer"] | {"save_directory": "ours"}}).folder)

    assert Tokenizer.from_pretrained("ours/export").has_template

    # The two draw an adapter's first values from different generators, so TRL is given ours.
    model = load_model(base)
    lora.add_lora(model, **result.config["trainer"]["lora"], seed=42)
    lora.save_adapter(model, "start", base_model=base)
    trainer_class, expected = getattr(trl, f"{method.upper()}Trainer"), []
    run = trainer_class.train

    def from_our_start(trainer, **options):
        peft.set_peft_model_state_dict(trainer.model, peft.load_peft_weights("start"))
        run(trainer, **options)
        expected.extend(line["loss"] for line in trainer.state.log_history if "loss" in line)

    monkeypatch.setattr(trainer_class, "train", from_our_start)
    script = importlib.import_module(f"trl.scripts.{method}")
    script.main(*script.make_parser().parse_args_and_config(["--config", "trl.yaml"]))
    assert len(expected) == 6 and expected[4] < expected[0] - 0.05
    np.testing.assert_allclose(ours, expected, atol=1e-4, rtol=0)
