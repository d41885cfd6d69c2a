"""The training methods, by `trainer_type`."""

from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any

from easydel.infra.factory import TaskType
from easydel.trainers.data import data_kind
from easydel.trainers.methods import distillation, dpo, grpo, kto, orpo, supervised
from easydel.trainers.methods import reward_modeling as reward
from easydel.trainers.methods.base import Method, Terms

__all__ = ["Method", "Terms"]

_BUILT_IN: dict[str, type[Method]] = {
    "distillation": distillation.Distillation,
    "dpo": dpo.DPO,
    "grpo": grpo.GRPO,
    "kto": kto.KTO,
    "orpo": orpo.ORPO,
    "reward": reward.Reward,
}


def find_method(config: Mapping[str, Any], task: TaskType) -> Method:
    settings = config["trainer"]
    name = settings["trainer_type"]
    if name in ("sft", "base"):
        kind = data_kind(config, task)
        method = supervised.BY_KIND[kind](settings)
        method.kind = kind
        return method
    if name in _BUILT_IN:
        return _BUILT_IN[name](settings)
    for entry in entry_points(group="easydel.methods", name=name):
        return entry.load()(settings)
    raise ValueError(f"No installed package provides trainer_type {name!r} in the easydel.methods entry-point group.")
