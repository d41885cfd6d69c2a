"""Mamba-2 (Dao and Gu, 2024). Its B and C are a key and a query here, and its state size is their width."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from easydel import kernels
from easydel.infra.base_module.linear import Linear
from easydel.infra.base_module.params import param
from easydel.infra.base_module.runtime import Runtime
from easydel.infra.base_module.shapes import Hidden

from .convolution import Channels
from .mixer import Where
from .recurrent import RecurrentMixer, State


@dataclass(frozen=True)
class Mamba2Spec:
    heads: int
    groups: int
    key_dim: int
    value_dim: int
    taps: int
    eps: float
    activation: str = "silu"  # after the convolution
    step_limits: tuple[float, float] = (0.0, math.inf)
    bias: bool = False
    conv_bias: bool = True
    output_bias: bool = False
    norm: Literal["after_gate", "before_gate"] | None = "after_gate"
    gains: tuple[float, ...] | None = None  # of the input projection's five parts: the gate, x, B, C and dt
    adapts_output: bool = False  # PEFT refuses an adapter on `out_proj` in most families

    def build(self, width: int, runtime: Runtime) -> "Mamba2":
        return Mamba2(self, width, runtime)


def step_limits(given: Sequence[Any] | None) -> tuple[float, float]:
    """From config.json, where transformers 5 writes infinity as an object."""
    try:
        low, high = (float(x["__float__"] if isinstance(x, Mapping) else x) for x in given or (0, math.inf))
    except (KeyError, TypeError, ValueError):
        low = high = math.nan
    if not low <= high:
        raise ValueError(f"time_step_limit in config.json must be a lower and an upper limit, not {given!r}")
    return low, high


class GroupedNorm(nnx.Module):
    """An RMS norm of each group of channels."""

    def __init__(self, width: int, groups: int, eps: float, runtime: Runtime) -> None:
        self.groups, self.eps = groups, eps
        self.weight = param((width,), runtime, kind="norm", init="ones")

    def __call__(self, x: Channels) -> Channels:
        grouped = x.reshape(*x.shape[:-1], self.groups, -1)
        grouped *= jax.lax.rsqrt(jnp.square(grouped).mean(-1, keepdims=True) + self.eps)
        return grouped.reshape(x.shape) * self.weight[...]


class Mamba2(RecurrentMixer):
    spec: Mamba2Spec
    reads_distinct = True

    def __init__(self, spec: Mamba2Spec, width: int, runtime: Runtime) -> None:
        super().__init__(spec, runtime, spec.conv_bias)
        keys, values = self.key_width, self.value_width
        self.widths = values, values, keys, keys, spec.heads
        self.in_proj = Linear(width, sum(self.widths), runtime, bias=spec.bias, axes=("embed", "heads"))
        self.D = param((spec.heads,), runtime, init="ones")
        self.norm: Any = GroupedNorm(values, spec.groups, spec.eps, runtime) if spec.norm else None
        self.out_proj = Linear(values, width, runtime, bias=spec.output_bias, axes=("heads", "embed"))
        self.out_proj.adaptable = spec.adapts_output

    def extend(self, x: Hidden, state: State, where: Where) -> tuple[Hidden, State]:
        spec, projected = self.spec, self.in_proj(x)
        if spec.gains:
            gains = jnp.asarray(np.repeat(spec.gains, self.widths), jnp.float32)
            projected = (projected * gains).astype(projected.dtype)
        gate, xbc, dt = jnp.split(projected, [self.value_width, sum(self.widths[:-1])], -1)
        xbc, dt = map(where.sharing.spread, (xbc, dt))
        rows, (xbc, recent) = xbc.shape[:2], self.convolved(xbc, state[0], where)
        x, b, c = jnp.split(xbc, np.cumsum(self.widths[1:3]), -1)
        x, b, c = x.reshape(*rows, spec.heads, -1), b.reshape(*rows, spec.groups, -1), c.reshape(*rows, spec.groups, -1)
        dt = self.steps(dt).clip(*spec.step_limits)
        y, memory = kernels.mamba2_scan(x, dt, self.rates, b, c, **self.scan_options(state[1], where))
        y = where.sharing.pick(y + x * self.D[...].astype(jnp.float32)[:, None]).reshape(gate.shape)
        gate = jax.nn.silu(gate.astype(jnp.float32))
        y = self.norm(y * gate) if spec.norm == "after_gate" else (self.norm(y) if spec.norm else y) * gate
        return checkpoint_name(self.out_proj(y), "attn_output"), (recent, memory)

    def mixing_flops(self, length: int) -> int:
        """A state is written and read."""
        return self.conv1d.flops + 4 * self.spec.key_dim * self.value_width
