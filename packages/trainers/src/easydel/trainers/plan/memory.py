"""For `easydel train`: a step that is too large ends in a message, rather than a traceback or a kill."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import psutil
from flax import nnx

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.elarge_model import Settings
from easydel.infra.elarge_model.methods.sampling import SamplingSettings
from easydel.infra.factory.hub import Json
from easydel.modules.decoder.tasks import DecoderModule
from easydel.trainers.data.batching.sharing import count_distinct
from easydel.trainers.job import Job
from easydel.trainers.methods import Method
from easydel.trainers.methods.pairs import packing_of
from easydel.trainers.methods.scoring import flat_rows
from easydel.trainers.plan.estimate import estimate, reads_media, samples_of, whole_bytes
from easydel.trainers.plan.sizes import size_text
from easydel.trainers.step.models import load_trained_model, trained_filter

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_WIDTHS = ("hidden_size", "n_embd", "d_model", "dim")
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "encoder_layers")
_NARROWEST_ROW = 64
_SAMPLED_ROWS = 2**16
_READ_ROWS = 32
_DOUBTFUL = 1 / 32  # Past this share of the memory, a lower bound on the activations proves nothing.
_SURE = 0.7  # A compiler's figure may be too high, but not by more than this allows for.
# Orbax reports a full disk as RESOURCE_EXHAUSTED too.
_EXHAUSTED = re.compile(r"(?s)RESOURCE_EXHAUSTED.*(?i:memory|allocat)|INTERNAL.*Out of memory")
_ASKED = re.compile(r"(?i)allocat\w* (?:of )?([\d.]+) ?([KMGTP]?)(?:iB|B|bytes)")


class _Row(NamedTuple):
    """What one of `total_batch_size` becomes in the step."""

    sequences: int
    width: int
    size: int  # in bytes
    computed: float = 1.0  # the share of its positions that packing leaves


def check_memory(job: Job[Method]) -> None:
    """Refuses a step that certainly can't fit the memory or the model's positions, before any weights are read.

    It goes by a lower bound. Only on CPUs, where too large a step may get the process killed, and only if that bound
    leaves a doubt, does it compile the step to be sure.
    """
    settings, trainer = job.resolved, job.resolved.trainer
    model = load_trained_model(settings, abstract=True, adapter=None)
    devices = list(model.mesh.devices.flat) if model.mesh else jax.local_devices()[:1]
    local = next(device for device in devices if device.process_index == jax.process_index())
    host = _host_memory() * jax.process_count()
    own = (local.memory_stats() or {}).get("bytes_limit", math.inf) * len(devices)
    memory = host if local.platform == "cpu" else own

    row = _row(job, model)
    _check_positions(settings, model, row.width)
    rows, (hidden, layers) = trainer.total_batch_size, _sizes(job.hf_config)
    layer = round(row.sequences * row.width * row.computed) * hidden * model.runtime.dtype.itemsize
    values = settings.base_config.values
    # Every layer keeps its input. With no recomputation it keeps its queries and a part of its MLP too.
    kept = 1 if values.offload_activations else layers * (1 if values.gradient_checkpointing else 3)
    weights = whole_bytes(nnx.state(model, nnx.Param))
    if trainer.optimizer == "adamw" and not settings.model.adapter:
        weights += 2 * whole_bytes(nnx.state(model, trained_filter(model, job.data.text_only)))

    needs = [
        (weights + rows * layer * kept, memory, "total_batch_size"),
        (rows * row.size * trainer.gradient_accumulation_steps, host, "total_batch_size"),
        (weights + (trainer.eval_batch_size or 0) * layer * 3 if job.data.eval else 0, memory, "eval_batch_size"),
    ]
    for needed, available, key in needs:
        if needed > available:
            raise ValueError(_message(settings, f"at least {size_text(needed)}", available, key))
    # A plan would give a decoder's labels the width of its input, and can't make a plug-in's batch.
    is_ours = type(job.method).__module__.startswith("easydel.trainers.")
    can_plan = is_ours and job.method.kind != "seq2seq" and not reads_media(job.hf_config)
    if local.platform == "cpu" and can_plan and rows * layer * kept > _DOUBTFUL * memory:
        planned = estimate(_with_width(settings, row.width))  # Its rows are not packed.
        spared = round((1 - row.computed) * planned.bytes_by_kind["activations and buffers"])
        needed = (planned.bytes_per_device - spared) * len(devices)
        if _SURE * needed > memory:
            raise ValueError(_message(settings, f"about {size_text(needed)}", memory, "total_batch_size"))


@contextlib.contextmanager
def explaining_memory(settings: Settings) -> Iterator[None]:
    """Turns an allocation that fails, in XLA or in Python, into a ValueError that says what to do."""
    try:
        yield
    except (MemoryError, jax.errors.JaxRuntimeError, ValueError) as error:
        if not isinstance(error, MemoryError) and not _EXHAUSTED.match(str(error)):
            raise
        asked = _ASKED.search(str(error))
        size = asked and size_text(round(float(asked[1]) * 1024 ** " KMGTP".index(asked[2].upper() or " ")))
        needs = f"The run is out of memory{f': it asked for {size} more' if size else ''}."
        raise ValueError(f"{needs} {_cure(settings, 'total_batch_size', 'SIZE')}") from error


def _message(settings: Settings, needed: str, memory: float, key: str) -> str:
    each = "SIZE" if jax.device_count() > 1 else size_text(int(memory)).replace(" ", "")
    return f"A step needs {needed} of memory, and there is {size_text(int(memory))}. {_cure(settings, key, each)}"


def _cure(settings: Settings, key: str, memory: str) -> str:
    return (
        f"Lower trainer.{key} ({getattr(settings.trainer, key):,}) or trainer.max_length, or use more devices. "
        f"`easydel plan CONFIG --memory {memory}` shows what takes the memory, and what to change."
    )


def _row(job: Job[Method], model: EasyDeLBaseModule) -> _Row:
    """By the start of the first batch."""
    settings, trainer, packing = job.resolved, job.resolved.trainer, packing_of(job.resolved, job.method, model)
    sides = 2 if job.method.kind == "pairs" else 1  # KTO's second side has no backward pass.
    width, size, computed = min(trainer.max_length, _NARROWEST_ROW), 0, 1.0
    if not settings.mixture.streaming:  # A stream can't be read ahead cheaply.
        rows = min(trainer.total_batch_size, _SAMPLED_ROWS)
        read = math.gcd(rows, _READ_ROWS) if packing else 1
        batch = job.data.train.batches(0, rows, trainer.gradient_accumulation_steps, (0, rows // read))[0]
        width = batch.get("input_ids", np.empty(1)).shape[-1]
        size = sum(getattr(array, "nbytes", 0) for array in batch.values()) // read
        if packing:
            ids, segments = flat_rows(batch).values()
            computed = count_distinct(np.asarray(ids), np.asarray(segments), 1).item() / ids.size
    if samples := samples_of(trainer, trainer.method_traits.kind):  # They may be short, whatever their limit.
        return _Row(samples[0], min(samples[1], _NARROWEST_ROW), size)
    return _Row(sides, width, size or 4 * width, computed)


def _check_positions(settings: Settings, model: EasyDeLBaseModule, width: int) -> None:
    """For a decoder with learned positions. Other models' rows are cut to theirs."""
    trainer, keys = settings.trainer, "trainer.max_length"
    if isinstance(trainer, SamplingSettings) and (width := trainer.longest_row()) != trainer.max_length:
        keys = "trainer.max_prompt_length or trainer.max_completion_length"
    if isinstance(model, DecoderModule) and (most := model.model.spec.learned_positions) and width > most:
        raise ValueError(f"The model has {most} positions, too few for rows of {width}: lower {keys}.")


def _with_width(settings: Settings, width: int) -> Settings:
    for key, value in (("max_length", width), ("max_prompt_length", None), ("max_completion_length", None)):
        settings = settings.with_value(f"trainer.{key}", value)
    return settings


def _sizes(hf_config: Json) -> tuple[int, int]:
    """The model's width and its number of layers, or 1 for what config.json doesn't show."""
    sizes = hf_config | (text if isinstance(text := hf_config.get("text_config"), dict) else {})

    def first(names: Sequence[str]) -> int:
        return next((sizes[name] for name in names if isinstance(sizes.get(name), int)), 1)

    return first(_WIDTHS), first(_DEPTHS)


def _host_memory() -> int:
    """All that this process could ever have, swap included."""
    swap, limits = psutil.swap_memory().total, [psutil.virtual_memory().total]
    for path in map(Path, _CGROUP_LIMITS):
        with contextlib.suppress(OSError, ValueError):  # It is absent, or says `max`.
            limits.append(int(path.read_text()))
    cap = psutil.Process().rlimit(psutil.RLIMIT_AS)[0] if psutil.LINUX else 0
    return min(min(limits) + swap, cap) if cap > 0 else min(limits) + swap
