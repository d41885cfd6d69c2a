"""Multi-head latent attention: queries, keys and values come through low-rank bottlenecks."""

from dataclasses import dataclass

import jax.numpy as jnp

from easydel.infra.base_module.linear import Linear
from easydel.infra.base_module.runtime import Runtime
from easydel.infra.base_module.shapes import Heads, Hidden

from .attention import AttentionSpec, BaseAttention, Source
from .norms import NormSpec
from .rotary import Angles, rotate


@dataclass(frozen=True, kw_only=True)
class LatentAttentionSpec(AttentionSpec):
    """The last `rotary_dim` of a head's `head_dim` channels carry the position, and all heads share that key part."""

    query_rank: int | None
    kv_rank: int
    rotary_dim: int
    value_dim: int
    interleaved: bool
    norm: NormSpec

    def build(self, width: int, runtime: Runtime) -> "LatentAttention":
        return LatentAttention(self, width, runtime)


class LatentAttention(BaseAttention):
    spec: LatentAttentionSpec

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

    def project(self, x: Hidden, memory: Source, angles: Angles | None) -> tuple[Heads, Heads, Heads]:
        assert angles is not None
        spec = self.spec
        plain, by_head = spec.head_dim - spec.rotary_dim, (*x.shape[:2], spec.heads, -1)
        q = self.q_proj(x) if spec.query_rank is None else self.q_b_proj(self.q_a_layernorm(self.q_a_proj(x)))
        q, q_position = jnp.split(q.reshape(by_head), [plain], -1)
        latent, k_position = jnp.split(self.kv_a_proj_with_mqa(memory), [spec.kv_rank], -1)
        k, v = jnp.split(self.kv_b_proj(self.kv_a_layernorm(latent)).reshape(by_head), [plain], -1)
        q_position = rotate(q_position, angles, spec.interleaved)
        k_position = jnp.broadcast_to(rotate(k_position[:, :, None], angles, spec.interleaved), q_position.shape)
        return jnp.concatenate([q, q_position], -1), jnp.concatenate([k, k_position], -1), v
