"""What a run says before its first step: what it will do, and with which kernels."""

import contextlib
import logging
import math
import time
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
from flax import nnx

from easydel.core.hypergraph import Task
from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.base_module.lora.factors import IN_USE
from easydel.modules import lora
from easydel.trainers.job import Job
from easydel.trainers.plan.program import kernels_in
from easydel.trainers.process import tell
from easydel.trainers.step.models import load_trained_model, trained_count

logger = logging.getLogger(__name__)

_SLOW = 1.3  # times float32's time
_SIZE, _TRIES = 512, 5


def describe_run(job: Job, model: EasyDeLBaseModule) -> str:
    trainer, loader = job.resolved.trainer, job.resolved.loader
    trained = trained_count(model, job.data.text_only)
    total = sum(leaf.size for leaf in jax.tree.leaves(nnx.state(_unpacked(job, model), IN_USE)))
    share = f"all {total:,}" if trained == total else f"{trained:,} of {total:,} ({100 * trained / total:.3g}%)"
    rows, batches = trainer.total_batch_size, trainer.gradient_accumulation_steps
    parts = f", as {batches} micro-batches of {rows}" * (batches > 1)
    devices = list(model.mesh.devices.flat) if model.mesh else jax.devices()[:1]
    axes = ", ".join(f"{axis} {size}" for axis, size in (model.mesh.shape if model.mesh else {}).items() if size > 1)
    processes = f", in {jax.process_count()} processes" * (jax.process_count() > 1)
    return (
        f"weights: {share} are trained, by {trainer.trainer_type} with {trainer.optimizer}\n"
        f"effective batch: {rows * batches} row{'s' * (rows * batches > 1)}{parts}\n"
        f"device: {len(devices)} x {devices[0].device_kind}{axes and f' ({axes})'}{processes}; "
        f"computing in {loader.dtype}, with {loader.param_dtype} weights"
    )


def _unpacked(job: Job, model: EasyDeLBaseModule) -> EasyDeLBaseModule:
    """Packed weights share bytes, and have scales beside them."""
    if not lora.is_quantized(model):
        return model
    plain = job.resolved.with_value("quantization.model", None)
    return load_trained_model(plain, abstract=True, widen=True, sharding=None)


@contextlib.contextmanager
def naming_kernels() -> Iterator[Callable[[Task, jax.stages.Lowered], None]]:
    """Gives a `before_compile` that ends the summary with the kernels, in place of a notice for each."""
    named: dict[str, list[str]] = {}
    read: set[str] = set()

    def name(task: Task, lowered: jax.stages.Lowered) -> None:
        if task.mode in read or jax.process_index() > 0:
            return
        read.add(task.mode)
        found = kernels_in(lowered.as_text(debug_info=True))
        if new := {operation: kernels for operation, kernels in found.items() if named.get(operation) != kernels}:
            tell("kernels: " + ", ".join(f"{operation} ({', '.join(kernels)})" for operation, kernels in new.items()))
        named.update(found)

    def is_no_name(record: logging.LogRecord) -> bool:
        return record.funcName != "announce"

    notices = logging.getLogger("easydel.kernels")
    notices.addFilter(is_no_name)
    try:
        yield name
    finally:
        notices.removeFilter(is_no_name)


def hint_at_float32(job: Job, model: EasyDeLBaseModule) -> None:
    """For a new run that leaves the dtype to its default. The dtype of one that has begun can't change."""
    if "dtype" in job.resolved.loader.model_fields_set or not model.runtime.on_cpu or jax.process_index() > 0:
        return
    if (ratio := bf16_slowdown()) > _SLOW:
        logger.warning(
            f"This CPU takes {ratio:.1f} times as long to multiply in bf16, the default, as in float32. "
            "loader.dtype=fp32 is likely to train faster, with more memory; loader.dtype=bf16 silences this."
        )


def bf16_slowdown() -> float:
    """The time of a layer's three products, forward and backward, in bf16 over that in float32: each at its best."""
    products = jax.jit(lambda x, weight: ((y := x @ weight) @ weight.T, x.T @ y))
    with jax.default_device(jax.local_devices(backend="cpu")[0]):
        matrices = [jnp.ones((_SIZE, _SIZE), dtype) for dtype in (jnp.bfloat16, jnp.float32)]
    best = [math.inf, math.inf]
    for _ in range(_TRIES):
        for index, matrix in enumerate(matrices):
            began = time.process_time()  # Other programs hardly move it.
            jax.block_until_ready(products(matrix, matrix))
            best[index] = min(best[index], time.process_time() - began)
    return best[0] / best[1] if best[1] else 1.0
