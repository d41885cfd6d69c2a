"""RMS normalization for GPUs: one pass each way, with nothing saved but the input."""

import functools

import jax
import jax.numpy as jnp
import triton
import triton.language as tl
from jax import Array, ShapeDtypeStruct
from jaxtyping import Float

from .. import _triton

STRIPS = 256  # The backward pass sums the gain's gradient over this many strips of rows, so it needs no atomics.


@triton.jit
def _normalize(x: tl.tensor, WIDTH: tl.constexpr, EPS: tl.constexpr) -> tuple:
    x = x.to(tl.float32)
    scale = 1 / tl.sqrt(tl.sum(x * x) / WIDTH + EPS)
    return x * scale, scale


@triton.jit
def rms_norm_forward(
    x: tl.tensor, gain: tl.tensor, out: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EPS: tl.constexpr
) -> None:
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + columns, columns < WIDTH
    unit, _ = _normalize(tl.load(x + at, inside, 0.0), WIDTH, EPS)
    tl.store(out + at, unit * tl.load(gain + columns, inside, 0.0), inside)


@triton.jit
def rms_norm_backward(
    x: tl.tensor, gain: tl.tensor, d_out: tl.tensor, dx: tl.tensor, d_gain: tl.tensor,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, EPS: tl.constexpr,
) -> None:  # fmt: skip
    strip, columns = tl.program_id(0), tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gains, total = tl.load(gain + columns, inside, 0.0), tl.zeros([BLOCK], tl.float32)
    for row in range(strip, ROWS, tl.num_programs(0)):
        at = tl.cast(row, tl.int64) * WIDTH + columns
        unit, scale = _normalize(tl.load(x + at, inside, 0.0), WIDTH, EPS)
        gradient = tl.load(d_out + at, inside, 0.0).to(tl.float32)
        total += gradient * unit
        gradient *= gains
        tl.store(dx + at, scale * (gradient - unit * (tl.sum(gradient * unit) / WIDTH)), inside)
    tl.store(d_gain + strip * WIDTH + columns, total, inside)


def _settings(gain: Float[Array, "width"], eps: float) -> dict:
    block = triton.next_power_of_2(len(gain))
    return {"WIDTH": len(gain), "BLOCK": block, "EPS": float(eps), "num_warps": min(max(block // 512, 1), 16)}


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def rms_norm(x: Float[Array, "*tokens width"], gain: Float[Array, "width"], eps: float) -> Array:
    return _triton.launch(rms_norm_forward, (x.size // len(gain),), [x, gain], [x], **_settings(gain, eps))[0]


def _backward(eps: float, saved: tuple[Array, Array], d_out: Float[Array, "*tokens width"]) -> tuple[Array, Array]:
    x, gain = saved
    rows = x.size // len(gain)
    strips = min(rows, STRIPS)
    outputs: list = [x, ShapeDtypeStruct((strips, len(gain)), jnp.float32)]
    dx, d_gain = _triton.launch(
        rms_norm_backward, (strips,), [x, gain, d_out], outputs, ROWS=rows, **_settings(gain, eps)
    )
    return dx, d_gain.sum(0)


rms_norm.defvjp(lambda x, gain, eps: (rms_norm(x, gain, eps), (x, gain)), _backward)
