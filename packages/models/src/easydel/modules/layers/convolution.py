"""A causal convolution of each channel over a few tokens, and the mixer that is little more."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from easydel.infra.base_module.linear import Linear
from easydel.infra.base_module.params import param
from easydel.infra.base_module.runtime import Runtime
from easydel.infra.base_module.shapes import Hidden

from .mixer import Mixer, Where
from .state import FixedState

Channels = Float[Array, "batch length channels"]
Recent = Float[Array, "batch taps-1 channels"]  # the inputs before a call's first


def check_sizes(**sizes: Any) -> None:
    for name, size in sizes.items():
        if type(size) is not int or size < 1:
            raise ValueError(
                f"config.json: a mixer's {name.replace('_', ' ')} must be a positive integer, not {size!r}"
            )


class Convolution(nnx.Module):
    """It sums in float32, and reaches back no further than the start of a token's own sequence."""

    def __init__(self, channels: int, taps: int, runtime: Runtime, bias: bool = False) -> None:
        check_sizes(convolution_width=taps)
        self.state = FixedState((taps - 1, channels))
        self.weight = param((channels, 1, taps), runtime, init=(3 * taps) ** -0.5)
        self.bias: Any = param((channels,), runtime, kind="bias", init="zeros") if bias else None

    @property
    def flops(self) -> int:
        return 2 * self.weight.shape[-3] * self.weight.shape[-1]

    def __call__(self, x: Channels, recent: Recent, where: Where) -> tuple[Channels, Recent]:
        inputs, kept = jnp.concatenate([recent, x], 1), recent.shape[1]
        y: Any = 0 if self.bias is None else self.bias[...]
        for tap, weight in enumerate(jnp.unstack(self.weight[:, 0].astype(jnp.float32), axis=1)):
            y += weight * jnp.where(where.positions[..., None] >= kept - tap, inputs[:, tap : tap + x.shape[1]], 0)
        return y, jax.vmap(lambda row, end: jax.lax.dynamic_slice_in_dim(row, end, kept))(inputs, where.ends)


@dataclass(frozen=True)
class ShortConvSpec:
    """A convolution with a gate on either side."""

    taps: int
    bias: bool = False

    def build(self, width: int, runtime: Runtime) -> "ShortConv":
        return ShortConv(self, width, runtime)


class ShortConv(Mixer):
    def __init__(self, spec: ShortConvSpec, width: int, runtime: Runtime) -> None:
        self.in_proj = Linear(width, 3 * width, runtime, bias=spec.bias, axes=("embed", "heads"))
        self.conv = Convolution(width, spec.taps, runtime, spec.bias)
        self.out_proj = Linear(width, width, runtime, bias=spec.bias, axes=("heads", "embed"))
        self.state = self.conv.state

    def extend(self, x: Hidden, state: Recent, where: Where) -> tuple[Hidden, Recent]:
        before, after, x = jnp.split(self.in_proj(x), 3, -1)
        y, state = self.conv(before * x, state, where)
        return self.out_proj(after * y), state

    def mixing_flops(self, length: int) -> int:
        return self.conv.flops
