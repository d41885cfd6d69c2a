"""Compiles the real training step on shapes alone, and reads its memory from the compiler."""

import contextlib
import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any, NamedTuple, cast

import jax
import numpy as np
from flax import nnx

from easydel import kernels
from easydel.core.hypergraph import DatasetNode, Task
from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.base_module.lora.factors import IN_USE
from easydel.infra.base_module.parallel.mesh import build_mesh
from easydel.infra.elarge_model import Settings, build_model
from easydel.infra.elarge_model.fit import check_batch
from easydel.infra.elarge_model.methods.distillation import SampledSettings
from easydel.infra.elarge_model.schema import TrainerSettings
from easydel.infra.etils.notices import warn_once
from easydel.infra.factory.hub import Json
from easydel.trainers.data.prepare import task_kind
from easydel.trainers.methods import Method, find_method
from easydel.trainers.methods.rl.batches import FOR_EACH_SAMPLE
from easydel.trainers.plan.program import kernels_in, product_flops
from easydel.trainers.plan.target import Target
from easydel.trainers.step.assembly import add_objective, new_graph
from easydel.trainers.step.models import (
    check_model,
    find_models,
    load_guide,
    load_trained_model,
    trained_count,
    trained_filter,
)

_MEDIA_KEYS = ("vision_config", "image_size", "patch_size", "num_mel_bins")
_TOO_LARGE = re.compile(r"(?is)out of memory.{0,30}?hbm.{0,80}?([\d.]+)([KMGT])\b")
_NATIVE_ATTENTION = ("cudnn", "splash", "blocksparse")
_MOST_TOKENS, _MOST_MICRO_BATCHES = 2**26, 128


@dataclasses.dataclass(frozen=True)
class Estimate:
    mesh: dict[str, int]
    parameters: int
    trained_parameters: int
    tokens_per_step: int
    flops_per_step: int
    bytes_by_kind: dict[str, int]
    """On one device, at the step's peak."""
    target: str | None = None
    kernels: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    host_bytes: int = 0
    """What one device's step keeps in its host's memory."""
    compiled_flops: int | None = None
    """The products that one device makes in a step, recomputation and padding included. Only for a GPU."""
    refused: bool = False
    """The TPU compiler gives no program for a step that doesn't fit, only the memory that it would need."""

    @property
    def bytes_per_device(self) -> int:
        return sum(self.bytes_by_kind.values())


class Step(NamedTuple):
    program: jax.stages.Compiled | None
    """None if it doesn't fit a TPU, whose compiler then tells only the `needed_bytes`."""
    method: Method
    batch: dict[str, jax.ShapeDtypeStruct]
    model: EasyDeLBaseModule
    guide: EasyDeLBaseModule | None
    lowered: jax.stages.Lowered
    needed_bytes: int = 0


def compile_step(settings: Settings, target: Target | None = None) -> Step:
    """The program that `easydel train` runs on a batch of the longest rows. No weights or data are read."""
    with _as_seen_from(settings, target) as (compilable, options):
        step = lower_step(compilable, options, settings.loader.dtype == "float16")
        try:
            return step._replace(program=step.lowered.compile(target.compiler_options if target else None))
        except jax.errors.JaxRuntimeError as error:
            if not (needed := _TOO_LARGE.search(str(error))):
                raise
            return step._replace(needed_bytes=round(float(needed[1]) * 1024 ** ("KMGT".index(needed[2]) + 1)))


@contextlib.contextmanager
def _as_seen_from(settings: Settings, target: Target | None) -> Iterator[tuple[Settings, dict[str, object]]]:
    """Gives the settings to compile, and the options with which their models are declared."""
    if target is None:
        yield _compilable(settings), {"abstract": True}
        return
    with kernels.compiling_for(kernels.Device.of(target.devices[0], local=False)):
        yield settings, {"abstract": True, "sharding": build_mesh(settings.sharding.to_dict(), devices=target.devices)}


def lower_step(settings: Settings, options: Mapping[str, object], scaled: bool) -> Step:
    """The step, traced and not compiled. `options` are those with which its models are declared."""
    task, hf_config = find_models(settings)
    trainer, method = settings.trainer, find_method(settings, task)
    if task_kind(task) == "vision_chat":
        warn_once("This plan is for rows of text. Images add their tower's activations, gradients and optimizer state.")
    elif reads_media(hf_config):
        raise ValueError(
            f"{settings.model.name_or_path} reads images or sound, whose sizes config.json doesn't give: "
            "`easydel plan` is for text models. Train for a step instead, with trainer.max_training_steps=1."
        )
    model = load_trained_model(settings, **options)
    check_model(settings, model)
    batch = _longest_batch(method.kind, trainer, hf_config)
    graph, guide = new_graph(trainer, model, scaled), load_guide(settings, method, model, None, **options)
    graph.add("data", DatasetNode([batch]))
    add_objective(graph, trainer, method, model, guide, "data", trainer.max_training_steps or 1000, text_only=True)
    lowered = graph.lower(Task(train=True, steps=1), {"data": batch})
    return Step(None, method, batch, model, guide, lowered)


def estimate(settings: Settings, target: Target | None = None, dump: Callable[[str], object] | None = None) -> Estimate:
    """`dump` is given the program's text: the compiled one, unless the compiler refused it."""
    trainer, small = settings.trainer, _cut_down(settings, len(target.devices) if target else jax.device_count())
    step = compile_step(small, target)
    program, method, batch, model, _, lowered, _ = step
    check_batch(settings, dict(model.mesh.shape) if model.mesh else {})
    more_rows = trainer.total_batch_size / small.trainer.total_batch_size
    more_batches = trainer.gradient_accumulation_steps / small.trainer.gradient_accumulation_steps
    with _as_seen_from(settings, target) as (settings, options):
        judge = None
        if settings.reward_model:
            judge = cast(EasyDeLBaseModule, build_model(settings, "reward_model", **options))
        plain = settings.with_value("quantization.model", None)
        unquantized = load_trained_model(plain, **options, widen=True)
        guide = load_guide(plain, method, unquantized, None, **options, widen=True)
        on_gpu = kernels.current_device().backend == "gpu"
    text = (program.as_text() or "") if program else lowered.as_text()
    if dump:
        dump(text)

    *rows, length = batch["input_ids"].shape
    queries = rows[0] if "query_input_ids" in batch else 0
    sequences = round((math.prod(rows) + queries) * more_rows) * trainer.gradient_accumulation_steps
    forward, backward = unquantized.row_flops(length)
    flops = forward + backward // (2 if method.kind == "unpaired" else 1)  # KTO's baseline has no backward pass.
    if method.needs_guide and type(method).consult is not Method.consult:
        flops += forward if guide is None else guide.row_flops(length)[0]
    by_kind = _bytes_by_kind(step, judge, trainer.optimizer == "adamw_8bit")
    uncompiled = trainer.gradient_accumulation_steps - small.trainer.gradient_accumulation_steps
    stacked = uncompiled * whole_bytes(batch) // (model.mesh.size if model.mesh else 1)
    by_kind["activations and buffers"] = round((by_kind["activations and buffers"] + stacked) * more_rows)
    return Estimate(
        mesh=dict(model.mesh.shape) if model.mesh else {},
        parameters=_count(unquantized, IN_USE),
        trained_parameters=trained_count(model, text_only=True),
        tokens_per_step=sequences * length,
        flops_per_step=sequences * flops,
        bytes_by_kind=by_kind,
        target=target.name if target else None,
        kernels=kernels_in(lowered.as_text(debug_info=True)),
        host_bytes=round(getattr(program and program.memory_analysis(), "host_temp_size_in_bytes", 0) * more_rows),
        compiled_flops=round(product_flops(text) * more_rows * more_batches) if on_gpu else None,
        refused=program is None,
    )


def samples_of(trainer: TrainerSettings, kind: str | None) -> tuple[int, int] | None:
    """If the step reads samples: how many a prompt has, and the most tokens of one with its prompt."""
    if isinstance(trainer, SampledSettings):
        return trainer.samples_per_prompt(), trainer.longest_row()
    if kind != "prompts":
        return None
    prompt, completion = trainer.max_prompt_length, trainer.max_completion_length
    return trainer.to_dict()[
        "num_return_sequences"
    ], prompt + completion if prompt and completion else trainer.max_length


def _cut_down(settings: Settings, devices: int) -> Settings:
    """A step that compiles quickly and within 32-bit indices. The figures of a larger one grow in proportion."""
    trainer = settings.trainer
    tokens = math.prod(samples_of(trainer, trainer.method_traits.kind) or [trainer.max_length])
    if tokens > _MOST_TOKENS:
        raise ValueError(f"A prompt's samples come to {tokens:,} tokens, and a device takes {_MOST_TOKENS:,} at most.")
    rows = min(trainer.total_batch_size, devices * (_MOST_TOKENS // tokens))
    batches = min(trainer.gradient_accumulation_steps, _MOST_MICRO_BATCHES)
    return settings.with_value("trainer.total_batch_size", rows).with_value(
        "trainer.gradient_accumulation_steps", batches
    )


def _bytes_by_kind(step: Step, judge: EasyDeLBaseModule | None, narrow_gradients: bool) -> dict[str, int]:
    """The step donates the trained weights and the optimizer's state, and nothing else."""
    trained = nnx.state(step.model, trained_filter(step.model, text_only=True))
    weights = _shard_bytes(trained)
    models = [model for model in (step.model, step.guide, judge) if model is not None]
    frozen = _shard_bytes([nnx.state(model, nnx.Not(nnx.RngState)) for model in models]) - weights
    if step.program:
        memory: Any = step.program.memory_analysis()
        donated = memory.alias_size_in_bytes
        working = memory.temp_size_in_bytes + memory.output_size_in_bytes - donated
    else:  # The state is split as the weights are.
        given = [leaf for leaf in jax.tree.leaves(step.lowered.args_info) if leaf.donated]
        donated = weights * whole_bytes(given) // whole_bytes(trained)
        working = step.needed_bytes - donated - frozen
    gradients = min(_shard_bytes(trained, None if narrow_gradients else 4), working)
    return {
        "trained weights": weights,
        "frozen weights": frozen,
        "optimizer state": donated - weights,
        "gradients": gradients,
        "activations and buffers": working - gradients,
    }


def reads_media(hf_config: Json) -> bool:
    return any(key in hf_config for key in _MEDIA_KEYS)


def is_stand_in(settings: Settings) -> bool:
    """Whether, with no target, CPUs would stand in for the accelerators that the config names."""
    chosen = {settings.platform.platform, settings.platform.backend, settings.base_config.values.attn_mechanism}
    return jax.default_backend() == "cpu" and bool(chosen & {"gpu", "tpu", "pallas", "triton", *_NATIVE_ATTENTION})


def _compilable(settings: Settings) -> Settings:
    """A config for accelerators as CPUs can stand in for it: with the portable kernels, and float16 for bfloat16.

    The CPU compiler keeps float32 copies of bfloat16 arrays. It leaves float16 as narrow as an accelerator would.
    """
    if not is_stand_in(settings):
        return settings
    for path in ("loader.dtype", "loader.param_dtype", "base_config.values.attn_dtype", "base_config.values.kvdtype"):
        if str(attrgetter(path)(settings)).startswith(("bfloat16", "float8")):
            settings = settings.with_value(path, "float16")
    if settings.base_config.values.attn_mechanism in _NATIVE_ATTENTION:
        settings = settings.with_value("base_config.values.attn_mechanism", "auto")
    return settings.with_value("platform.platform", None).with_value("platform.backend", None)


def whole_bytes(tree: Any) -> int:
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _shard_bytes(tree: Any, itemsize: int | None = None) -> int:
    return sum(
        math.prod(leaf.sharding.shard_shape(leaf.shape) if leaf.sharding else leaf.shape)
        * (itemsize or leaf.dtype.itemsize)
        for leaf in jax.tree.leaves(tree)
    )


def _longest_batch(kind: str, trainer: TrainerSettings, hf_config: Json) -> dict[str, jax.ShapeDtypeStruct]:
    rows, length = trainer.total_batch_size, trainer.max_length
    if samples := samples_of(trainer, kind):
        kind, rows, length = "tokens" if isinstance(trainer, SampledSettings) else kind, rows * samples[0], samples[1]
    elif kind == "retrieval":
        return _retrieval_batch(trainer, min(length, hf_config.get("max_position_embeddings") or length))
    elif kind == "labelled":
        length = min(length, hf_config.get("max_position_embeddings") or length)
    ids, pairs = (jax.ShapeDtypeStruct(shape, np.int32) for shape in ((rows, length), (rows, 2, length)))
    whole, real = (jax.ShapeDtypeStruct((rows,), dtype) for dtype in (np.int32, np.float32))
    packed = "input_ids", "segment_ids", "targets"
    return {
        "tokens": dict.fromkeys(packed, ids),
        "vision_chat": dict.fromkeys(packed, ids),
        "pairs": dict.fromkeys(packed, pairs) | {"valid": real},
        "unpaired": dict.fromkeys(packed, pairs) | {"valid": real, "label": real},
        "prompts": dict.fromkeys(packed, ids) | dict.fromkeys(FOR_EACH_SAMPLE, real),
        "labelled": {"input_ids": ids, "attention_mask": ids, "labels": whole, "valid": real},
        "seq2seq": {"input_ids": ids, "attention_mask": ids, "labels": ids},
    }[kind]


def _retrieval_batch(trainer: TrainerSettings, length: int) -> dict[str, jax.ShapeDtypeStruct]:
    if (negatives := trainer.to_dict()["max_negatives"]) is None:
        warn_once("This plan is for one hard negative a row. Set trainer.max_negatives to plan for another number.")
    rows, slots = trainer.total_batch_size, 2 if negatives is None else 1 + negatives
    widths = dict.fromkeys(("input_ids", "attention_mask", "pooled"), length) | {"keys": 2}
    return {"valid": jax.ShapeDtypeStruct((rows,), np.float32)} | {
        side + name: jax.ShapeDtypeStruct((*shape, width), np.int32)
        for side, shape in (("query_", (rows,)), ("", (rows, slots)))
        for name, width in widths.items()
    }


def _count(model: nnx.Module, which: nnx.filterlib.Filter) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(model, which)))
