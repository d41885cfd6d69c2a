"""What the Triton back ends share. Sizes and strides are compile-time constants, since JAX compiles per shape."""

import functools
from typing import Any

import jax
import jax_triton
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct
from jax.lax import PrecisionLike
from jax.typing import DTypeLike

from ._arrays import needs_every_bit
from ._device import current_device

DTYPES = ("bfloat16", "float16", "float32")
# Triton writes the newest PTX that its own assembler reads, but JAX assembles it, with the ptxas on the PATH if any.
_PTX_VERSIONS = dict.fromkeys((80, 86, 89, 90), 83) | dict.fromkeys((100, 120), 87) | dict.fromkeys((103, 121), 88)


def launch(
    kernel: Any, grid: tuple[int, ...], inputs: list[Array], outputs: list[Array | ShapeDtypeStruct], **settings: Any
) -> list[Array]:
    """Run `kernel(*inputs, *results, **settings)`, where the results are new arrays shaped like `outputs`."""
    outputs = [ShapeDtypeStruct(x.shape, x.dtype) for x in outputs]
    capability = current_device().capability or None
    if jax_triton.__version_info__ < (0, 4, 1):
        settings |= {"out_shape": outputs, "compute_capability": capability}
    else:
        options = {"ptx_version": _PTX_VERSIONS[capability]} if capability in _PTX_VERSIONS else {}
        settings |= {"out_type": outputs, "compute_capability": capability, "backend_options": options}
    call = functools.partial(jax_triton.triton_call, kernel=kernel, grid=grid, name=kernel.__name__, **settings)
    # jax-triton 0.4.1 keeps a call whose results are unused, where `jit` drops it. And without the barrier XLA runs
    # a kernel twice if a scan stores its result and goes on with it too.
    return jax.lax.optimization_barrier(jax.jit(call)(*inputs))


def input_precision(dtype: DTypeLike, precision: PrecisionLike) -> str:
    return "ieee" if needs_every_bit(dtype, precision) else "tf32"


@triton.jit
def cap(logits: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP is not None:
        x = logits / SOFTCAP
        # tanh from exp cancels near zero, where most logits lie; its series is exact to float32 there.
        s = x * x
        series = x + x * s * (-1 / 3 + s * (2 / 15 + s * (-17 / 315 + s * (62 / 2835))))
        logits = SOFTCAP * tl.where(s < 1 / 16, series, 1 - 2 / (tl.exp(2 * tl.minimum(x, 20.0)) + 1))
    return logits


@triton.jit
def cap_gradient(gradient: tl.tensor, capped: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    if SOFTCAP is not None:
        gradient *= 1 - (capped / SOFTCAP) * (capped / SOFTCAP)
    return gradient
