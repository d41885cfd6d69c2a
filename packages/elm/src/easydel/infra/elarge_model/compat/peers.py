"""Recognises another trainer's config, which `easydel convert` reads."""

from collections.abc import Mapping
from typing import Any

_OURS = ("model", "mixture", "trainer", "loader")
# The first with any of its keys wins: LLaMA-Factory has most of TRL's.
_MARKS = {
    "Axolotl": ("base_model", "micro_batch_size", "sequence_len"),
    "LLaMA-Factory": ("stage", "finetuning_type", "cutoff_len", "template", "dataset", "lora_target", "lora_rank"),
    "TRL": ("model_name_or_path", "dataset_name", "per_device_train_batch_size", "use_peft"),
}


def peer_of(config: Mapping[str, Any]) -> str | None:
    if len(config) < 2 or config.keys() & _OURS:
        return None
    return next((peer for peer, marks in _MARKS.items() if config.keys() & marks), None)
