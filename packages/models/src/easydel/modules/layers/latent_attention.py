"""Multi-head latent attention: queries, keys and values come through low-rank bottlenecks."""

from dataclasses import dataclass

import jax.numpy as jnp

from easydel.infra.base_module.linear import Linear
from easydel.infra.base_module.runtime import Runtime
from easydel.infra.base_module.shapes import Heads, Hidden

from .attention import AttentionSpec, BaseAttention, Source
from .mixer import Where
from .norms import NormSpec
from .rotary import Angles, rotate
from .state import InPages, PagedState


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(AttentionSpec):
    """The last `rotary_dim` of a head's `head_dim` channels carry the position, and all heads share that key part."""

    query_rank: int | None
    kv_rank: int
    rotary_dim: int
    value_dim: int
    norm: NormSpec

    def build(self, width: int, runtime: Runtime) -> "LatentAttention":
        return LatentAttention(self, width, runtime)


class LatentAttention(BaseAttention):
    spec: LatentAttentionSpec
    reads_distinct = True

    def __init__(self, spec: LatentAttentionSpec, width: int, runtime: Runtime) -> None:
        super().__init__(spec, width, spec.value_dim, runtime)
        q_width, kv_width = spec.heads * spec.head_dim, spec.heads * (spec.head_dim - spec.rotary_dim + spec.value_dim)
        if spec.query_rank is None:
            self.q_proj = Linear(width, q_width, runtime, axes=("embed", "heads"))
        else:
            self.q_a_proj = Linear(width, spec.query_rank, runtime, bias=spec.bias)
            self.q_a_layernorm = spec.norm.build(spec.query_rank, runtime)
            self.q_b_proj = Linear(spec.query_rank, q_width, runtime, axes=("embed", "heads"))
        self.kv_a_proj_with_mqa = Linear(width, spec.kv_rank + spec.rotary_dim, runtime, bias=spec.bias)
        self.kv_a_layernorm = spec.norm.build(spec.kv_rank, runtime)
        self.kv_b_proj = Linear(spec.kv_rank, kv_width, runtime, axes=("embed", "heads"))

    @property
    def paged_state(self) -> PagedState | None:
        spec = self.spec
        return super().paged_state and PagedState(1, spec.kv_rank + spec.rotary_dim, spec.kv_rank, latent=True)

    def project(self, x: Hidden, memory: Source, angles: Angles | None) -> tuple[Heads, Heads, Heads]:
        q, q_position, latent, k_position = self._compressed(x, memory, angles)
        k, v = jnp.split(self.kv_b_proj(latent).reshape(*q.shape[:3], -1), [q.shape[-1]], -1)
        k_position = jnp.broadcast_to(k_position, q_position.shape)
        return jnp.concatenate([q, q_position], -1), jnp.concatenate([k, k_position], -1), v

    def _attend_in_pages(self, x: Hidden, state: InPages, where: Where) -> tuple[Heads, InPages]:
        """Pages hold the latent. What would widen it to keys is applied to the queries, and to values, afterwards."""
        q, q_position, latent, k_position = self._compressed(x, x, where.angles)
        widening = self.kv_b_proj.merged().astype(q.dtype).reshape(self.spec.kv_rank, self.spec.heads, -1)
        to_keys, to_values = jnp.split(widening, [q.shape[-1]], -1)
        q = jnp.einsum("bthd,rhd->bthr", q, to_keys, precision=self.runtime.precision)
        q, k = jnp.concatenate([q, q_position], -1), jnp.concatenate([latent[:, :, None], k_position], -1)
        context, state = self._paged(q, k, None, state, where)
        return jnp.einsum("bthr,rhd->bthd", context, to_values, precision=self.runtime.precision), state

    def _compressed(self, x: Hidden, memory: Source, angles: Angles | None) -> tuple[Heads, Heads, Source, Heads]:
        """The queries without and with their position, the latent, and the part of a key that has its position."""
        assert angles is not None
        spec = self.spec
        q = self.q_proj(x) if spec.query_rank is None else self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        q, q_position = jnp.split(q.reshape(*x.shape[:2], spec.heads, -1), [spec.head_dim - spec.rotary_dim], -1)
        latent, k_position = jnp.split(self.kv_a_proj_with_mqa(memory), [spec.kv_rank], -1)
        q_position, k_position = (rotate(a, angles, spec.interleaved) for a in (q_position, k_position[:, :, None]))
        return q, q_position, self.kv_a_layernorm(latent), k_position
