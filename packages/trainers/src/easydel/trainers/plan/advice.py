"""What to change so that a run fits. No saving is guessed: each change is compiled, and kept only if it helps."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from easydel.infra.base_module.mesh import axis_rules
from easydel.infra.elarge_model import resolve_config
from easydel.trainers.plan.estimate import Estimate, estimate

Config = Mapping[str, Any]

_WORTHWHILE = 0.98


class Change(NamedTuple):
    reason: str
    overrides: list[str]
    bytes_per_device: int
    """With this change and those before it."""


def advise(config: Config, planned: Estimate, memory: int) -> Iterator[Change]:
    """Changes that add up, the least intrusive first, until the run fits in `memory` or none is left."""
    for remedy in (_shard_replicas, _recompute, _accumulate, _split_rows, _adapt, _quantize):
        while planned.bytes_per_device > memory and (proposal := remedy(config, planned, memory)):
            reason, values = proposal
            overrides = [f"{key}={_written(value)}" for key, value in values.items()]
            trial = resolve_config(config, overrides)
            if (found := estimate(trial)).bytes_per_device > max(memory, _WORTHWHILE * planned.bytes_per_device):
                break
            config, planned = trial, found
            yield Change(reason, overrides, found.bytes_per_device)


Proposal = tuple[str, dict[str, Any]] | None


def _shard_replicas(config: Config, planned: Estimate, memory: int) -> Proposal:
    """fsdp takes the largest power of two, which divides most widths, and leaves dp the rest."""
    sizes = _axes(config, planned)
    devices = sizes.get("dp", 1) * sizes.get("fsdp", 1)
    if (shards := devices & -devices) == sizes.get("fsdp", 1):
        return None
    sizes |= {"dp": devices // shards, "fsdp": shards}
    return "Shard the weights instead of copying them", _mesh(config, sizes)


def _recompute(config: Config, planned: Estimate, memory: int) -> Proposal:
    if config["base_config"]["values"]["gradient_checkpointing"] == "nothing_saveable":
        return None
    return "Recompute each layer in the backward pass", {
        "base_config.values.gradient_checkpointing": "nothing_saveable"
    }


def _accumulate(config: Config, planned: Estimate, memory: int) -> Proposal:
    """The largest micro-batch that could fit if activations shrank with it. The update sees the same rows."""
    rows, steps = config["trainer"]["total_batch_size"], config["trainer"]["gradient_accumulation_steps"]
    per_device = rows // _ways(config, planned, "batch")
    if not (splits := [n for n in range(2, per_device + 1) if per_device % n == 0]):
        return None
    activations = planned.bytes_by_kind["activations and buffers"]
    room = memory - (planned.bytes_per_device - activations)
    split = next((n for n in splits if activations / n <= room), per_device)
    values = {"trainer.total_batch_size": rows // split, "trainer.gradient_accumulation_steps": steps * split}
    return "Accumulate over smaller micro-batches", values


def _split_rows(config: Config, planned: Estimate, memory: int) -> Proposal:
    """Once a device is down to one row, halves of rows. The weights stay spread over as many devices."""
    sizes, settings = _axes(config, planned), config["trainer"]
    crowded = planned.bytes_per_device - planned.bytes_by_kind["activations and buffers"] >= memory
    if crowded or sizes.get("fsdp", 1) % 2 or settings["total_batch_size"] % 2:
        return None
    sizes |= {"fsdp": sizes["fsdp"] // 2, "sp": sizes.get("sp", 1) * 2}
    return "Split each row over more devices", _mesh(config, sizes) | {
        "sharding.partition_axis.embed": ["fsdp", "sp"],
        "trainer.total_batch_size": settings["total_batch_size"] // 2,
        "trainer.gradient_accumulation_steps": settings["gradient_accumulation_steps"] * 2,
    }


def _adapt(config: Config, planned: Estimate, memory: int) -> Proposal:
    if planned.trained_parameters < planned.parameters:
        return None
    narrow = {} if (dtype := config["loader"]["dtype"]) == "float32" else {"loader.param_dtype": dtype}
    return "Train an adapter alone (changes the result)", {"trainer.lora.rank": 16, "trainer.lora.alpha": 32} | narrow


def _quantize(config: Config, planned: Estimate, memory: int) -> Proposal:
    if planned.trained_parameters == planned.parameters or config["quantization"]["model"] == "nf4":
        return None
    return "Keep frozen weights in 4 bits (changes the result)", {"quantization.model": "nf4"}


def _axes(config: Config, planned: Estimate) -> dict[str, int]:
    """The mesh within one slice. Traffic between slices is slow, so advice leaves `dcn_axis_dims` as it is."""
    across = _across(config)
    return {axis: size // across.get(axis, 1) for axis, size in planned.mesh.items()}


def _across(config: Config) -> dict[str, int]:
    return dict(zip(config["sharding"]["axis_names"], config["sharding"]["dcn_axis_dims"] or (), strict=False))


def _mesh(config: Config, sizes: dict[str, int]) -> dict[str, Any]:
    values: dict[str, Any] = {"sharding.axis_dims": list(sizes.values())}
    if tuple(sizes) != tuple(config["sharding"]["axis_names"]):
        values["sharding.axis_names"] = list(sizes)
        if across := _across(config):
            values["sharding.dcn_axis_dims"] = [across.get(axis, 1) for axis in sizes]
    return values


def _ways(config: Config, planned: Estimate, logical: str) -> int:
    rules = dict(axis_rules(config["sharding"]["partition_axis"]))
    return math.prod(planned.mesh.get(axis, 1) for axis in rules[logical])


def _written(value: Any) -> str:
    return json.dumps(value, separators=(",", ":")).replace('"', "")
