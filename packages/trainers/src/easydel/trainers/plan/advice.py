"""What to change so that a run fits. No saving is guessed: each change is compiled, and kept only if it helps."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax

from easydel.infra.elarge_model import Settings, load_settings
from easydel.infra.elarge_model.methods.grpo import PolicySettings
from easydel.infra.elarge_model.schema.limits import LIMITS
from easydel.infra.etils.axes import axis_rules
from easydel.trainers.plan.estimate import Estimate, estimate
from easydel.trainers.plan.target import Target

_WORTHWHILE = 0.98


class Change(NamedTuple):
    reason: str
    overrides: list[str]
    bytes_per_device: int
    """With this change and those before it."""


def advise(settings: Settings, planned: Estimate, memory: int, target: Target | None = None) -> Iterator[Change]:
    """Changes that add up, the least intrusive first, until the run fits in `memory` or none is left."""
    exact = _shard_replicas, _recompute, _accumulate, _split_rows, _offload
    for remedy in (*exact, _narrow_optimizer, _narrow_products, _adapt, _quantize):
        while planned.bytes_per_device > memory and (proposal := remedy(settings, planned, memory)):
            reason, values = proposal
            overrides = [f"{key}={_written(value)}" for key, value in values.items()]
            trial = load_settings(settings, overrides)
            found = estimate(trial, target)
            if found.bytes_per_device > max(memory, _WORTHWHILE * planned.bytes_per_device):
                break
            settings, planned = trial, found
            yield Change(reason, overrides, found.bytes_per_device)


Proposal = tuple[str, Mapping[str, object]] | None


def _shard_replicas(settings: Settings, planned: Estimate, memory: int) -> Proposal:
    """fsdp takes the largest power of two, which divides most widths, and leaves dp the rest."""
    sizes = _axes(settings, planned)
    devices = sizes.get("dp", 1) * sizes.get("fsdp", 1)
    if (shards := devices & -devices) == sizes.get("fsdp", 1):
        return None
    sizes |= {"dp": devices // shards, "fsdp": shards}
    return "Shard the weights instead of copying them", _mesh(settings, sizes)


def _recompute(settings: Settings, planned: Estimate, memory: int) -> Proposal:
    if settings.base_config.values.gradient_checkpointing == "nothing_saveable":
        return None
    return "Recompute each layer in the backward pass, and the MLP in chunks on long rows", {
        "base_config.values.gradient_checkpointing": "nothing_saveable"
    }


def _accumulate(settings: Settings, planned: Estimate, memory: int) -> Proposal:
    """The largest micro-batch that could fit if activations shrank with it. The update sees the same rows."""
    rows = settings.trainer.total_batch_size
    rules = dict(axis_rules(settings.base_config.values.partition_axis or settings.sharding.partition_axis))
    per_device = rows // math.prod(planned.mesh.get(axis, 1) for axis in rules["batch"])
    small = [n for n in range(1, math.isqrt(per_device) + 1) if per_device % n == 0]
    splits = sorted({*small, *(per_device // n for n in small)})
    if not (splits := [n for n in splits[1:] if _can_split(settings, n)]):
        return None
    activations = planned.bytes_by_kind["activations and buffers"]
    room = memory - (planned.bytes_per_device - activations)
    split = next((n for n in splits if activations / n <= room), splits[-1])
    return "Accumulate over smaller micro-batches", _smaller_batches(settings, split)


def _split_rows(settings: Settings, planned: Estimate, memory: int) -> Proposal:
    """Once a device is down to one row, halves of rows. The weights stay spread over as many devices."""
    sizes, trainer = _axes(settings, planned), settings.trainer
    crowded = planned.bytes_per_device - planned.bytes_by_kind["activations and buffers"] >= memory
    if crowded or sizes.get("fsdp", 1) % 2 or trainer.total_batch_size % 2 or not _can_split(settings, 2):
        return None
    sizes |= {"fsdp": sizes["fsdp"] // 2, "sp": sizes.get("sp", 1) * 2}
    return "Split each row over more devices", _mesh(settings, sizes) | _smaller_batches(settings, 2)


def _smaller_batches(settings: Settings, parts: int) -> dict[str, int]:
    """An update keeps its rows, and so does a generation of samples."""
    trainer = settings.trainer
    values = {
        "trainer.total_batch_size": trainer.total_batch_size // parts,
        "trainer.gradient_accumulation_steps": trainer.gradient_accumulation_steps * parts,
    }
    if isinstance(trainer, PolicySettings) and trainer.steps_per_generation:
        values["trainer.steps_per_generation"] = trainer.steps_per_generation * parts
    return values


def _can_split(settings: Settings, parts: int) -> bool:
    """Whether training would take micro-batches that many times smaller. KTO's need two rows."""
    trainer, fewest = settings.trainer, 2 if settings.trainer.method_traits.kind == "unpaired" else 1
    if trainer.method_traits.kind == "retrieval":  # Its queries would have fewer negatives.
        return False
    batches = trainer.generation_size() if isinstance(trainer, PolicySettings) else trainer.gradient_accumulation_steps
    most = LIMITS["trainer.gradient_accumulation_steps"]
    return trainer.total_batch_size >= fewest * parts and batches * parts <= most


def _offload(settings: Settings, planned: Estimate, memory: int) -> Proposal:
    """Only an accelerator has a memory apart from its host's."""
    if settings.base_config.values.offload_activations or not (planned.target or jax.default_backend() != "cpu"):
        return None
    return "Keep activations in host memory", {"base_config.values.offload_activations": True}


def _narrow_optimizer(settings: Settings, planned: Estimate, memory: int) -> Proposal:
    if settings.trainer.optimizer != "adamw":
        return None
    values = {"trainer.optimizer": "adamw_8bit"} | _narrow_weights(settings)
    return "Keep Adam's moments in 8 bits (changes the rounding)", values


def _narrow_products(settings: Settings, planned: Estimate, memory: int) -> Proposal:
    """It halves the copies of weights that a layer makes for its products."""
    if settings.loader.dtype != "bfloat16" or not (planned.target or jax.default_backend() != "cpu"):
        return None
    return "Multiply in float8 (changes the rounding)", {"loader.dtype": "fp8"}


def _narrow_weights(settings: Settings) -> dict[str, str]:
    dtype = settings.loader.dtype
    dtype = "bfloat16" if dtype.startswith("float8") else dtype
    return {} if dtype in ("float32", settings.loader.param_dtype) else {"loader.param_dtype": dtype}


def _adapt(settings: Settings, planned: Estimate, memory: int) -> Proposal:
    if settings.trainer.lora or settings.model.adapter:
        return None
    values = {"trainer.lora.rank": 16, "trainer.lora.alpha": 32}
    return "Train an adapter alone (changes the result)", values | _narrow_weights(settings)


def _quantize(settings: Settings, planned: Estimate, memory: int) -> Proposal:
    if not (settings.trainer.lora or settings.model.adapter) or settings.quantization.model == "nf4":
        return None
    return "Keep frozen weights in 4 bits (changes the result)", {"quantization.model": "nf4"}


def _axes(settings: Settings, planned: Estimate) -> dict[str, int]:
    """The mesh within one slice. Traffic between slices is slow, so advice leaves `dcn_axis_dims` as it is."""
    across = _across(settings)
    return {axis: size // across.get(axis, 1) for axis, size in planned.mesh.items()}


def _across(settings: Settings) -> dict[str, int]:
    return dict(zip(settings.sharding.axis_names, settings.sharding.dcn_axis_dims or (), strict=False))


def _mesh(settings: Settings, sizes: dict[str, int]) -> dict[str, object]:
    values: dict[str, object] = {"sharding.axis_dims": list(sizes.values())}
    if tuple(sizes) != tuple(settings.sharding.axis_names):
        values["sharding.axis_names"] = list(sizes)
        if across := _across(settings):
            values["sharding.dcn_axis_dims"] = [across.get(axis, 1) for axis in sizes]
    return values


def _written(value: object) -> str:
    return json.dumps(value, separators=(",", ":")).replace('"', "")
