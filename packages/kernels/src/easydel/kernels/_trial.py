"""Trying a kernel on this machine's device: is its result right, and how long does it take?"""

import contextvars
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, ShapeDtypeStruct
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from ._arrays import needs_every_bit
from ._device import Device, compiling_for, current_device

Result = TypeVar("Result")
Arrays = dict[str, Array]

_TIMED_SECONDS = 0.05


class Trial(ABC):
    """One call of an operation on one device, described by its shapes and settings."""

    operation: ClassVar[str]
    reference: ClassVar[str] = "reference"
    """The name under which `run` gives the plain version."""
    has_gradients: ClassVar[bool] = True

    dtype: DTypeLike
    precision: PrecisionLike

    @abstractmethod
    def describe(self) -> str:
        """All that can change which kernel is right or fastest. Calls with one description share a choice."""

    @abstractmethod
    def small(self) -> Self:
        """The same call at sizes that the reference can afford."""

    @abstractmethod
    def inputs(self) -> tuple[dict[str, ShapeDtypeStruct], dict[str, Any]]:
        """The shapes of the floating-point arrays, which are drawn at random, and values for the rest."""

    @abstractmethod
    def run(self, name: str, arrays: Arrays, fixed: Arrays) -> Array:
        """The result of the kernel of that name."""


def rounded_up(size: int) -> int:
    """To a power of two, so that a run whose batches vary times few shapes."""
    return 1 << (size - 1).bit_length()


def apart(device: Device, work: Callable[[], Result]) -> Result:
    """Does `work` on the device at once, even under `jit` or `shard_map`: JAX's tracing belongs to one thread."""

    def on_device() -> Result:
        with compiling_for(device), jax.default_device(device.local):
            return work()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(contextvars.copy_context().run, on_device).result()


def check(trial: Trial, name: str) -> str | None:
    """What is wrong with a kernel's value or gradients on a small input, if anything is."""
    trial = trial.small()
    # bfloat16 rounds each operand by up to 4e-3, and so may an accelerator that is given float32.
    # A TPU's logarithm may be off by 1e-3.
    exact = 2e-3 if current_device().backend == "tpu" else 1e-4
    rounding = exact if needs_every_bit(trial.dtype, trial.precision) else 2e-2
    arrays, fixed, d_out = _draw(trial)
    with jax.default_matmul_precision("highest"):
        widened = jax.tree.map(lambda x: x.astype(jnp.float32), arrays)
        expected = jax.device_get(_program(trial, trial.reference)(widened, fixed, d_out))
    try:
        found = jax.device_get(_program(trial, name)(arrays, fixed, d_out))
    except Exception as error:  # Compilers and drivers raise whatever they like.
        return f"it failed with {_brief(error)}"
    for part, right in sorted(expected.items(), key=lambda item: item[0] != "result"):
        difference = np.nan_to_num(found[part].astype(np.float32) - right, nan=np.inf)
        # The whole array's error shows a wrong factor, and the worst element's a wrong edge.
        off = max(
            float(np.linalg.norm(difference)) / max(float(np.linalg.norm(right)), 1e-3),
            abs(difference).max() / max(abs(right).max(), 1e-3) / 2,
        )
        # A few sums, such as the sinks' gradients, may all happen to cancel to little.
        if off > (tolerance := rounding * (5 if right.size <= 8 else 1)):
            return f"its {part} is off by {off:.1e} of the reference's, where rounding explains {tolerance:.0e}"
    return None


def seconds(trial: Trial, name: str) -> float | str:
    """The time of a forward and any backward pass at the trial's own sizes, or the reason that they failed."""

    def timed(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            jax.block_until_ready(program(*arguments))
        return (time.perf_counter() - started) / calls

    try:
        arguments = _draw(trial)
        program = _program(trial, name).lower(*arguments).compile()
        timed(1)  # A Triton kernel is assembled at its first launch.
        if (first := timed(1)) > 20 * _TIMED_SECONDS:
            return first
        return min(timed(min(math.ceil(_TIMED_SECONDS / first), 100)) for _ in range(3))
    except Exception as error:
        return f"it failed with {_brief(error)}"


def lacked_room(failure: str) -> bool:
    """Whether the device was too full for a trial, which has copies of its own and every gradient. A step may fit."""
    return "RESOURCE_EXHAUSTED" in failure and "vmem" not in failure.lower()


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def _draw(trial: Trial) -> tuple[Arrays, Arrays, Array]:
    """Random inputs and a cotangent, with so few bits that every format down to float8 holds them exactly."""
    shapes, fixed = trial.inputs()
    fixed = jax.device_put(fixed)
    result = jax.eval_shape(lambda arrays, fixed: trial.run(trial.reference, arrays, fixed), shapes, fixed)
    leaves, structure = jax.tree.flatten((shapes, result))

    @jax.jit
    def draw(key: Array) -> list[Array]:
        keys = jax.random.split(key, len(leaves))
        bits = (jax.random.bits(key, leaf.shape, jnp.uint8) for key, leaf in zip(keys, leaves, strict=True))
        return [((x % 15).astype(leaf.dtype) - 7) / 4 for x, leaf in zip(bits, leaves, strict=True)]

    arrays, d_out = jax.tree.unflatten(structure, draw(jax.random.key(0)))
    return arrays, fixed, d_out


def _program(trial: Trial, name: str) -> Any:
    def both_ways(arrays: Arrays, fixed: Arrays, d_out: Array) -> Arrays:
        if not trial.has_gradients:
            return {"result": trial.run(name, arrays, fixed)}
        out, pull_back = jax.vjp(lambda arrays: trial.run(name, arrays, fixed), arrays)
        return {"result": out} | {f"gradient of {key}": x for key, x in pull_back(d_out.astype(out.dtype))[0].items()}

    return jax.jit(both_ways)
