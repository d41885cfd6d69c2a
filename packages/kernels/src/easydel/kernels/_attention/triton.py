"""Our flash attention for GPUs: padding, block schedules and the derivative rule around the Triton kernels."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jax.ad_checkpoint import checkpoint_name

from .. import _triton
from .._arrays import pad_to
from . import triton_kernels as kernels
from .problem import SAVED, Mask, Operands, Options, broadcast_axes, live_span, pad_bias


def obstacle(operands: Operands, mask: Mask, options: Options) -> str | None:
    """Why this kernel can't take the call, if it can't."""
    q, _, v, _, _ = operands
    if q.dtype not in (jnp.bfloat16, jnp.float16, jnp.float32):
        return f"takes bfloat16, float16 or float32, not {q.dtype}"
    if max(q.shape[-1], v.shape[-1]) > 256:
        return f"takes head sizes up to 256, not {q.shape[-1]} and {v.shape[-1]}"
    return None


def _padded_dim(x: Array) -> int:
    return max(16, 1 << (x.shape[-1] - 1).bit_length())


class _Launcher:
    """The arguments that the three kernels share."""

    def __init__(self, operands: Operands, mask: Mask, options: Options) -> None:
        q, k, v, bias, _ = operands
        # Wide heads and float32 get smaller blocks, to stay within registers and shared memory.
        row_bytes = max(_padded_dim(q), _padded_dim(v)) * q.dtype.itemsize
        self.own, self.step = (128, 64) if row_bytes <= 128 else (128, 32) if row_bytes <= 256 else (32, 16)
        self.mask, self.segments = mask, mask.padded_segments(q, k, self.own, self.own)
        self.q, self.k, self.v = (self.pad(x) for x in (q, k, v))

        q_segments, kv_segments = self.segments
        first, last = mask.reach(jnp.arange(q_segments.shape[1], dtype=jnp.int32))
        rules = jnp.stack(jnp.broadcast_arrays(first, jnp.where(q_segments == 0, -1, last), q_segments), 1)
        strides = None
        if bias is not None:
            bias = pad_bias(bias, self.own, self.own)
            strides = tuple(math.prod(bias.shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(bias.shape))
        self.inputs = [self.q, self.k, self.v, jnp.zeros(1) if bias is None else bias, rules, kv_segments]
        self.settings: dict[str, Any] = {
            "QUERIES": self.q.shape[1],
            "KEYS": self.k.shape[1],
            "HEADS": q.shape[2],
            "GROUP": q.shape[2] // k.shape[2],
            "DIM": self.q.shape[3],
            "V_DIM": self.v.shape[3],
            "OWN": self.own,
            "STEP": self.step,
            "SCALE": options.scale,
            "SOFTCAP": options.softcap,
            "BIAS": strides,
            "num_warps": 8,
            "num_stages": 2,
        }

    def pad(self, x: Array) -> Array:
        return pad_to(pad_to(x, self.own, 1), _padded_dim(x), 3)

    def over_queries(self, kernel: Any, inputs: list[Array], outputs: list, **settings: Any) -> list[Array]:
        live = self.mask.live_blocks(*self.segments, self.own, self.step)
        return self._launch(kernel, live, self.q.shape[2], inputs, outputs, **settings)

    def over_keys(self, kernel: Any, inputs: list[Array], outputs: list) -> list[Array]:
        live = self.mask.live_blocks(*self.segments, self.step, self.own).mT
        return self._launch(kernel, live, self.k.shape[2], inputs, outputs)

    def _launch(
        self, kernel: Any, live: Array, heads: int, inputs: list, outputs: list, **settings: Any
    ) -> list[Array]:
        inputs = [*self.inputs, jnp.stack(live_span(live), -1), *inputs]
        return _triton.launch(kernel, (live.shape[1], heads, len(live)), inputs, outputs, **self.settings, **settings)


def _crop(x: Array, shape: tuple[int, ...]) -> Array:
    return x[tuple(map(slice, shape))]


def _forward(operands: Operands, mask: Mask, options: Options) -> tuple[Array, tuple]:
    q, _, v, _, sinks = operands
    launcher = _Launcher(operands, mask, options)
    batch, queries, heads, _ = launcher.q.shape
    out, lse = launcher.over_queries(
        kernels.attention_forward,
        [jnp.full(heads, -jnp.inf, jnp.float32) if sinks is None else sinks],
        [
            ShapeDtypeStruct((batch, queries, heads, _padded_dim(v)), q.dtype),
            ShapeDtypeStruct((batch, heads, queries), jnp.float32),
        ],
    )
    out, lse = (checkpoint_name(x, SAVED) for x in (_crop(out, (*q.shape[:3], v.shape[3])), lse))
    return out, (operands, mask, out, lse)


def _backward(options: Options, saved: tuple, d_out: Array) -> tuple[Operands, None]:
    operands, mask, out, lse = saved
    q, k, v, bias, sinks = operands
    launcher = _Launcher(operands, mask, options)
    delta = pad_to((out.astype(jnp.float32) * d_out).sum(-1).mT, launcher.own, 2)
    inputs = [launcher.pad(d_out), lse, delta]
    all_scores = ShapeDtypeStruct((1,) if bias is None else (*lse.shape, launcher.k.shape[1]), jnp.float32)
    dq, d_scores = launcher.over_queries(kernels.attention_dq, inputs, [launcher.q, all_scores], zeroed_outputs=(1,))
    dk, dv = launcher.over_keys(kernels.attention_dk_dv, inputs, [launcher.k, launcher.v])
    d_bias = d_sinks = None
    if bias is not None:
        d_bias = _crop(d_scores.sum(broadcast_axes(bias), keepdims=True), bias.shape).astype(bias.dtype)
    if sinks is not None:
        d_sinks = -(jnp.exp(sinks[:, None] - lse) * delta).sum((0, 2))
    return Operands(_crop(dq, q.shape), _crop(dk, k.shape), _crop(dv, v.shape), d_bias, d_sinks), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def attend(operands: Operands, mask: Mask, options: Options) -> Array:
    return _forward(operands, mask, options)[0]


attend.defvjp(_forward, _backward)
