"""Checks and times every kernel that can run on this device. `easydel doctor --kernels` runs it."""

import sys
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from easydel.infra.etils.terminal import say

from . import _trial
from ._arrays import UNLIMITED
from ._attention import back_ends as attention
from ._attention.problem import Options
from ._attention.trial import AttentionTrial
from ._device import Device, current_device
from ._grouped_matmul import back_ends as grouped
from ._grouped_matmul.trial import GroupedTrial
from ._loss.trial import HEADS, LossTrial
from ._paged_attention import back_ends as paged
from ._paged_attention import problem as paged_problem
from ._paged_attention.trial import PagedTrial
from ._platform import offered
from ._recurrence.trial import RecurrenceTrial
from ._rms_norm.trial import NORMS, NormTrial
from ._trial import Trial


def trials(device: Device) -> Iterator[tuple[Trial, list[str]]]:
    """Calls of a 1B model, a hybrid and a 30B one with experts, with their kernels. A CPU's are smaller."""
    dtype, shrink = (jnp.float32, 8) if device.backend == "cpu" else (jnp.bfloat16, 1)
    precision = "highest" if device.backend == "cpu" else None
    tokens, width = 4096 // shrink, 2048 // shrink
    for dim, softcap, window, segments in (
        (64, None, UNLIMITED, False),
        (64, None, UNLIMITED, True),
        (256, 50.0, None, True),
    ):
        options = Options(dim**-0.5, softcap, precision, device.backend, False, (-UNLIMITED, 0))
        scores, sinks = (1, max(width // dim, 4), tokens, tokens), window is None
        trial = AttentionTrial(
            scores, 4, (dim, dim), dtype, precision, options, segments=segments, window=window, sinks=sinks
        )
        names = offered(None, device.backend, attention.PREFERENCE)
        yield trial, [name for name in names if not attention.obstacle(name, *trial.problem(*trial.inputs()))]
    for rows_and_length in (32 // shrink, 1), (16 // shrink, 64):
        settings = paged_problem.Options(4, 128, UNLIMITED, 1.0, None, precision, device, False)
        serving = PagedTrial(rows_and_length, (64, 128), width // 256, (128, 128), dtype, dtype, precision, settings)
        yield serving, paged.candidates(*serving.problem(*serving.inputs()), None)
    for delta, heads, dims in (True, (16 // shrink, 2), (128, 128)), (False, (1, 64 // shrink), (128, 64)):
        yield RecurrenceTrial(delta, (1, tokens, *heads), dims, dtype, precision), ["chunked"]
    for float8 in (False, True) if device.capability >= 89 else (False,):
        experts = GroupedTrial(8 * tokens, (128 // shrink, width, 768 // shrink), dtype, precision, float8=float8)
        yield experts, grouped.candidates(experts.weights, experts.options, None)
    yield LossTrial(tokens, (128_256 // shrink, width), dtype, precision, 1024), offered(None, device.backend, HEADS)
    yield NormTrial(tokens, width, dtype), offered(None, device.backend, NORMS)


def main() -> int:
    """The status is 1 if a kernel is wrong or fails."""
    device, status = current_device(), 0
    say(f"Kernels on {device.kind}, with their gradients if they have any, under JAX {jax.__version__}")
    for trial, names in trials(device):
        say(f"{trial.operation}: {trial.describe()}")
        for name in names:
            if isinstance(found := _trial.check(trial, name) or _trial.seconds(trial, name), str):
                status = 1
            say(f"  {name:<12}" + (f"BROKEN: {found}" if isinstance(found, str) else f"ok {found * 1e3:9.2f} ms"))
    return status


if __name__ == "__main__":
    sys.exit(main())
