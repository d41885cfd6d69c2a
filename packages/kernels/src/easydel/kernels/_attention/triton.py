"""Our flash attention for GPUs: padding and block schedules around the Triton kernels."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, ShapeDtypeStruct
from jaxtyping import Float, Shaped

from .. import _triton, _work
from .._arrays import pad_to
from . import triton_kernels as kernels
from .problem import Mask, Operands, Options, PerQuery, Result, broadcast_axes, live_span, pad_bias


class _Blocks(NamedTuple):
    own: int
    step: int
    warps: int
    stages: int


# By the bytes of one head's vector: for the forward pass, and for the backward pass, which holds more at once.
# Up to 1,024 bytes they fit the 99 kB of shared memory that every GPU from Ampere on has.
_BLOCKS = {
    128: (_Blocks(128, 64, 8, 3), _Blocks(128, 64, 8, 2)),
    256: (_Blocks(128, 64, 8, 2), _Blocks(64, 32, 4, 2)),
    512: (_Blocks(64, 32, 4, 2), _Blocks(32, 32, 8, 2)),
    1024: (_Blocks(32, 16, 8, 2), _Blocks(16, 16, 8, 1)),
    2048: (_Blocks(16, 16, 8, 1), _Blocks(16, 16, 8, 1)),
}


def obstacle(operands: Operands, mask: Mask, options: Options) -> str | None:
    """Why this kernel can't take the call, if it can't."""
    q, _, v, _, _ = operands
    if q.dtype.name not in _triton.DTYPES:
        return f"takes bfloat16, float16 or float32, not {q.dtype}"
    if max(q.shape[-1], v.shape[-1]) > 512:
        return f"takes head sizes up to 512, not {q.shape[-1]} and {v.shape[-1]}"
    return None


def _padded_dim(x: Float[Array, "batch length heads _"]) -> int:
    return max(16, 1 << (x.shape[-1] - 1).bit_length())


class _Launcher:
    """The arguments that the three kernels share."""

    def __init__(self, operands: Operands, mask: Mask, options: Options, backward: bool) -> None:
        q, k, v, bias, _ = operands
        vector_bytes = max(_padded_dim(q), _padded_dim(v), 64) * q.dtype.itemsize
        self.own, self.step, warps, stages = _BLOCKS[vector_bytes][backward]
        self.mask, self.options, self.segments = mask, options, mask.padded_segments(q, k, self.own, self.own)
        self.q, self.k, self.v = (self.pad(x) for x in (q, k, v))

        strides = None
        if bias is not None:
            bias = pad_bias(bias, self.own, self.own)
            strides = tuple(math.prod(bias.shape[axis + 1 :]) * (size > 1) for axis, size in enumerate(bias.shape))
        rules = mask.rules(self.segments[0])
        self.inputs = [self.q, self.k, self.v, jnp.zeros(1) if bias is None else bias, rules, self.segments[1]]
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
            "PRECISION": _triton.input_precision(q.dtype, options.precision),
            "num_warps": warps,
            "num_stages": stages,
        }

    def pad(self, x: Float[Array, "batch length heads _"]) -> Array:
        return pad_to(pad_to(x, self.own, 1), _padded_dim(x), 3)

    def launch(
        self, kernel: Any, inputs: list, outputs: list, products: tuple[int, int], by_key: bool = False, **settings: Any
    ) -> list[Array]:
        """`products` counts a tile's products along the keys' and along the values' width."""
        blocks = (self.step, self.own) if by_key else (self.own, self.step)
        live = self.mask.live_blocks(*self.segments, *blocks)
        spans = jnp.stack(live_span(live.mT if by_key else live), -1)
        (batch, queries, heads, dim), (_, keys, kv_heads, value_dim) = self.q.shape, self.v.shape
        scores = batch * heads * self.options.tiles(queries, keys, *blocks) * self.own * self.step
        grid = spans.shape[1], kv_heads if by_key else heads, batch
        with _work.flops(2 * scores * (products[0] * dim + products[1] * value_dim)):
            return _triton.launch(kernel, grid, [*self.inputs, spans, *inputs], outputs, **self.settings, **settings)


def _crop(x: Shaped[Array, "batch length ..."], shape: tuple[int, ...]) -> Array:
    return x[tuple(map(slice, shape))]


def forward(operands: Operands, mask: Mask, options: Options) -> tuple[Result, PerQuery]:
    q, _, v, _, sinks = operands
    launcher = _Launcher(operands, mask, options, backward=False)
    batch, queries, heads, _ = launcher.q.shape
    outputs = [
        ShapeDtypeStruct((batch, queries, heads, _padded_dim(v)), q.dtype),
        ShapeDtypeStruct((batch, heads, queries), jnp.float32),
    ]
    sinks = jnp.full(heads, -jnp.inf, jnp.float32) if sinks is None else sinks
    out, lse = launcher.launch(kernels.attention_forward, [sinks], outputs, (1, 1))
    return _crop(out, (*q.shape[:3], v.shape[3])), lse[..., : q.shape[1]]


def backward(
    operands: Operands, mask: Mask, options: Options, d_out: Result, lse: PerQuery, delta: PerQuery
) -> Operands:
    q, k, v, bias, _ = operands
    launcher = _Launcher(operands, mask, options, backward=True)
    inputs = [launcher.pad(d_out), pad_to(lse, launcher.own, 2), pad_to(delta, launcher.own, 2)]
    all_scores = ShapeDtypeStruct((1,) if bias is None else (*inputs[1].shape, launcher.k.shape[1]), jnp.float32)
    zeroed: dict[str, Any] = {} if bias is None else {"zeroed_outputs": (1,)}
    dq, d_scores = launcher.launch(kernels.attention_dq, inputs, [launcher.q, all_scores], (2, 1), **zeroed)
    dk, dv = launcher.launch(kernels.attention_dk_dv, inputs, [launcher.k, launcher.v], (2, 2), by_key=True)
    d_bias = None
    if bias is not None:
        d_bias = _crop(d_scores.sum(broadcast_axes(bias), keepdims=True), bias.shape).astype(bias.dtype)
    return Operands(_crop(dq, q.shape), _crop(dk, k.shape), _crop(dv, v.shape), d_bias, None)
