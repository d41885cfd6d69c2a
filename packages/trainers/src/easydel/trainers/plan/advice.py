"""What to change so that a run fits. No saving is guessed: each change is compiled, and kept only if it helps."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax

from easydel.infra.elarge_model import resolve_config
from easydel.infra.etils.axes import axis_rules
from easydel.trainers.plan.estimate import Estimate, estimate
from easydel.trainers.plan.target import Target

Config = Mapping[str, Any]

_WORTHWHILE = 0.98


class Change(NamedTuple):
    reason: str
    overrides: list[str]
    bytes_per_device: int
    """With this change and those before it."""


def advise(config: Config, planned: Estimate, memory: int, target: Target | None = None) -> Iterator[Change]:
    """Changes that add up, the least intrusive first, until the run fits in `memory` or none is left."""
    exact = _shard_replicas, _recompute, _accumulate, _split_rows, _offload
    for remedy in (*exact, _narrow_optimizer, _narrow_products, _adapt, _quantize):
        while planned.bytes_per_device > memory and (proposal := remedy(config, planned, memory)):
            reason, values = proposal
            overrides = [f"{key}={_written(value)}" for key, value in values.items()]
            trial = resolve_config(config, overrides)
            if (found := estimate(trial, target)).bytes_per_device > max(
                memory, _WORTHWHILE * planned.bytes_per_device
            ):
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
    return "Recompute each layer in the backward pass, and the MLP in chunks on long rows", {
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
        "trainer.total_batch_size": settings["total_batch_size"] // 2,
        "trainer.gradient_accumulation_steps": settings["gradient_accumulation_steps"] * 2,
    }


def _offload(config: Config, planned: Estimate, memory: int) -> Proposal:
    """Only an accelerator has a memory apart from its host's."""
    if config["base_config"]["values"]["offload_activations"] or not (planned.target or jax.default_backend() != "cpu"):
        return None
    return "Keep activations in host memory", {"base_config.values.offload_activations": True}


def _narrow_optimizer(config: Config, planned: Estimate, memory: int) -> Proposal:
    if config["trainer"]["optimizer"] != "adamw":
        return None
    values = {"trainer.optimizer": "adamw_8bit"} | _narrow_weights(config)
    return "Keep Adam's moments in 8 bits (changes the rounding)", values


def _narrow_products(config: Config, planned: Estimate, memory: int) -> Proposal:
    """It halves the copies of weights that a layer makes for its products."""
    if config["loader"]["dtype"] != "bfloat16" or not (planned.target or jax.default_backend() != "cpu"):
        return None
    return "Multiply in float8 (changes the rounding)", {"loader.dtype": "fp8"}


def _narrow_weights(config: Config) -> dict[str, Any]:
    dtype = config["loader"]["dtype"]
    dtype = "bfloat16" if dtype.startswith("float8") else dtype
    return {} if dtype in ("float32", config["loader"]["param_dtype"]) else {"loader.param_dtype": dtype}


def _adapt(config: Config, planned: Estimate, memory: int) -> Proposal:
    if planned.trained_parameters < planned.parameters:
        return None
    values = {"trainer.lora.rank": 16, "trainer.lora.alpha": 32}
    return "Train an adapter alone (changes the result)", values | _narrow_weights(config)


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
