"""A LoRA config of each peer converts, validates and trains."""

import json
from pathlib import Path

import pytest

from easydel.infra.elarge_model.cli import main
from tests.trainers import tiny

SHARED = {"gradient_accumulation_steps": 2, "learning_rate": "2e-2", "output_dir": "run", "bf16": False}
SHARED |= {"gradient_checkpointing": False, "lora_alpha": 8}
CONFIGS = {
    "axolotl": {"base_model": "base", "datasets": [{"path": "data/rows.jsonl", "type": "chat_template"}]}
    | {"chat_template": "chatml", "adapter": "lora", "lora_r": 4, "lora_target_linear": True}
    | {"micro_batch_size": 2, "num_epochs": 2, "sequence_len": 64},
    "llama-factory": {"model_name_or_path": "base", "dataset": "sums", "template": "llama3", "lora_rank": 4}
    | {"per_device_train_batch_size": 2, "num_train_epochs": 2.0, "cutoff_len": 192},
    "trl": {"model_name_or_path": "base", "datasets": [{"path": "json", "data_files": "data/rows.jsonl"}]}
    | {"use_peft": True, "lora_r": 4, "per_device_train_batch_size": 2, "num_train_epochs": 2},
}


@pytest.mark.heavy
@pytest.mark.parametrize("peer", ["axolotl", "llama-factory", pytest.param("trl", marks=pytest.mark.slow)])
def test_a_converted_lora_config_trains(tmp_path, monkeypatch, peer):
    monkeypatch.chdir(tmp_path)
    tiny.write_model(tmp_path / "base")
    Path("data").mkdir()
    tiny.write_rows("data/rows.jsonl", [tiny.chat("1+1", "2")] * 12)
    entry = {"file_name": "rows.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}}
    entry["tags"] = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
    Path("data/dataset_info.json").write_text(json.dumps({"sums": entry}))
    Path("theirs.json").write_text(json.dumps(CONFIGS[peer] | SHARED))
    for command in ("convert theirs.json -o ours.yaml", "validate ours.yaml", "train ours.yaml"):
        assert main(command.split()) == 0, command

    losses = tiny.losses("run")
    assert len(losses) == 2 * 12 // (2 * 2) and losses[-1] < losses[0] - 0.01
    adapter = json.loads(Path("run/adapter/adapter_config.json").read_text())
    assert (adapter["r"], adapter["lora_alpha"]) == (4, 8)
