"""The gated delta net (Yang, Kautz and Hatamizadeh, 2025): each token replaces what its key held before."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from easydel import kernels
from easydel.infra.base_module.linear import Linear
from easydel.infra.base_module.runtime import Runtime
from easydel.infra.base_module.shapes import Heads, Hidden

from .convolution import Channels
from .mixer import Where
from .norms import NormSpec
from .recurrent import Gates, RecurrentMixer, State


@dataclass(frozen=True)
class DeltaNetSpec:
    heads: int
    groups: int  # the heads of queries and keys
    key_dim: int
    value_dim: int
    taps: int
    eps: float
    activation: str = "silu"  # after the convolution
    fused: bool = False  # two projections, laid out by group, in place of four

    def build(self, width: int, runtime: Runtime) -> "DeltaNet":
        return DeltaNet(self, width, runtime)


class DeltaNet(RecurrentMixer):
    spec: DeltaNetSpec
    reads_distinct = True

    def __init__(self, spec: DeltaNetSpec, width: int, runtime: Runtime) -> None:
        super().__init__(spec, runtime)
        keys, values, by_head = self.key_width, self.value_width, ("embed", "heads")
        if spec.fused:
            self.in_proj_qkvz = Linear(width, 2 * keys + 2 * values, runtime, axes=by_head)
            self.in_proj_ba = Linear(width, 2 * spec.heads, runtime)
        else:
            self.in_proj_qkv = Linear(width, 2 * keys + values, runtime, axes=by_head)
            self.in_proj_z = Linear(width, values, runtime, axes=by_head)
            self.in_proj_b = Linear(width, spec.heads, runtime)
            self.in_proj_a = Linear(width, spec.heads, runtime)
        self.norm = NormSpec("rms", spec.eps).build(spec.value_dim, runtime)
        self.out_proj = Linear(values, width, runtime, axes=("heads", "embed"))

    def extend(self, x: Hidden, state: State, where: Where) -> tuple[Hidden, State]:
        qkv, gate, beta, dt = self._project(x)
        qkv, beta, dt = map(where.sharing.spread, (qkv, beta, dt))
        spec, rows = self.spec, qkv.shape[:2]
        qkv, recent = self.convolved(qkv, state[0], where)
        q, k, v = jnp.split(qkv, [self.key_width, 2 * self.key_width], -1)
        y, memory = kernels.gated_delta_rule(
            _unit(q.reshape(*rows, spec.groups, -1)) * spec.key_dim**-0.5,
            _unit(k.reshape(*rows, spec.groups, -1)),
            v.reshape(*rows, spec.heads, -1),
            self.steps(dt) * self.rates,
            jax.nn.sigmoid(beta.astype(jnp.float32)),
            **self.scan_options(state[1], where),
        )
        y = self.norm(where.sharing.pick(y)).reshape(gate.shape) * jax.nn.silu(gate.astype(jnp.float32))
        return checkpoint_name(self.out_proj(y), "attn_output"), (recent, memory)

    def mixing_flops(self, length: int) -> int:
        """A state is read by the key, written, and read by the query."""
        return self.conv1d.flops + 6 * self.spec.key_dim * self.value_width

    def _project(self, x: Hidden) -> tuple[Channels, Channels, Gates, Gates]:
        if not self.spec.fused:
            return self.in_proj_qkv(x), self.in_proj_z(x), self.in_proj_b(x), self.in_proj_a(x)

        def parts(projection: Linear, *widths: int) -> list[jax.Array]:
            by_group = projection(x).reshape(*x.shape[:2], self.spec.groups, -1)
            edges = np.cumsum(widths[:-1]) // self.spec.groups
            return [part.reshape(*x.shape[:2], -1) for part in jnp.split(by_group, edges, -1)]

        *qkv, gate = parts(self.in_proj_qkvz, self.key_width, self.key_width, self.value_width, self.value_width)
        beta, dt = parts(self.in_proj_ba, self.spec.heads, self.spec.heads)
        return jnp.concatenate(qkv, -1), gate, beta, dt


def _unit(x: Heads) -> Heads:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)
