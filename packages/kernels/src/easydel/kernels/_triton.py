"""What the Triton back ends share. Sizes and strides are compile-time constants, since JAX compiles per shape."""

from typing import Any

import jax_triton
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct


def launch(
    kernel: Any, grid: tuple[int, ...], inputs: list[Array], outputs: list[Array | ShapeDtypeStruct], **settings: Any
) -> list[Array]:
    """Run `kernel(*inputs, *results, **settings)`, where the results are new arrays shaped like `outputs`."""
    return jax_triton.triton_call(
        *inputs, kernel=kernel, grid=grid, out_shape=outputs, name=kernel.__name__, **settings
    )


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
