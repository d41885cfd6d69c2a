"""A causal convolution of each channel over a few tokens, and the mixer that is little more."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from easydel.infra.base_module.config import check_sizes
from easydel.infra.base_module.linear import Linear
from easydel.infra.base_module.params import param
from easydel.infra.base_module.runtime import Runtime
from easydel.infra.base_module.shapes import Hidden, Ids

from .mixer import Mixer, Where
from .state import FixedState

Channels = Float[Array, "batch length channels"]
Recent = Float[Array, "batch taps-1 channels"]  # the inputs before a call's first
Inputs = Float[Array, "batch taps-1+length channels"]
Taps = Float[Array, "taps channels"]

_CPU_BLOCK = 16  # tokens whose products stay in the cache


class Convolution(nnx.Module):
    """It sums in float32, and reaches back no further than the start of a token's own sequence."""

    def __init__(self, channels: int, taps: int, runtime: Runtime, bias: bool = False) -> None:
        check_sizes({"A convolution's width": taps})
        self.runtime = runtime
        self.state = FixedState((taps - 1, channels))
        self.weight = param((channels, 1, taps), runtime, init=(3 * taps) ** -0.5)
        self.bias: Any = param((channels,), runtime, kind="bias", init="zeros") if bias else None

    @property
    def flops(self) -> int:
        return 2 * self.weight.shape[-3] * self.weight.shape[-1]

    def __call__(self, x: Channels, recent: Recent, where: Where) -> tuple[Channels, Recent]:
        inputs, kept = jnp.concatenate([recent, x], 1), recent.shape[1]
        convolve = _convolve_on_cpu if self.runtime.on_cpu else _convolve
        y = convolve(inputs, self.weight[:, 0].T.astype(jnp.float32), where.positions)
        y = y if self.bias is None else y + self.bias[...]
        return y, jax.vmap(lambda row, end: jax.lax.dynamic_slice_in_dim(row, end, kept))(inputs, where.ends)


def _shifted(inputs: Inputs, positions: Ids) -> list[Channels]:
    """What each tap reads."""
    length = positions.shape[1]
    kept = inputs.shape[1] - length
    return [jnp.where(positions[..., None] >= kept - tap, inputs[:, tap : tap + length], 0) for tap in range(kept + 1)]


def _convolve(inputs: Inputs, weights: Taps, positions: Ids) -> Channels:
    return functools.reduce(jnp.add, map(jnp.multiply, weights, _shifted(inputs, positions)))


def _backward(saved: tuple[Inputs, Taps, Ids], d_out: Channels) -> tuple[Inputs, Taps, None]:
    """XLA would write out each tap's products before it sums them, and compute `d_out` again for each."""
    inputs, weights, positions = saved
    batch, length, channels = d_out.shape
    block, kept = math.gcd(length, _CPU_BLOCK), len(weights) - 1

    def add_block(index: jax.Array, sums: list[Channels]) -> list[Channels]:
        def part(x: jax.Array, more: int = 0) -> jax.Array:
            return jax.lax.dynamic_slice_in_dim(x, index * block, block + more, 1)

        return [
            total + part(d_out) * x
            for total, x in zip(sums, _shifted(part(inputs, kept), part(positions)), strict=True)
        ]

    sums = jax.lax.fori_loop(
        0, length // block, add_block, [jnp.zeros((batch, block, channels), d_out.dtype)] * len(weights)
    )
    (d_inputs,) = jax.vjp(lambda x: _convolve(x, weights, positions), inputs)[1](d_out)
    return d_inputs, jnp.stack(sums).sum((1, 2)), None


_convolve_on_cpu = jax.custom_vjp(_convolve)
_convolve_on_cpu.defvjp(lambda *arguments: (_convolve(*arguments), arguments), _backward)


@dataclass(frozen=True)
class ShortConvSpec:
    """A convolution with a gate on either side."""

    taps: int
    bias: bool = False

    def build(self, width: int, runtime: Runtime) -> "ShortConv":
        return ShortConv(self, width, runtime)


class ShortConv(Mixer):
    reads_distinct = True

    def __init__(self, spec: ShortConvSpec, width: int, runtime: Runtime) -> None:
        self.in_proj = Linear(width, 3 * width, runtime, bias=spec.bias, axes=("embed", "heads"))
        self.conv = Convolution(width, spec.taps, runtime, spec.bias)
        self.out_proj = Linear(width, width, runtime, bias=spec.bias, axes=("heads", "embed"))
        self.state = self.conv.state

    def extend(self, x: Hidden, state: Recent, where: Where) -> tuple[Hidden, Recent]:
        before, after, x = jnp.split(self.in_proj(x), 3, -1)
        y, state = self.conv(where.sharing.spread(before * x), state, where)
        return self.out_proj(after * where.sharing.pick(y)), state

    def mixing_flops(self, length: int) -> int:
        return self.conv.flops
