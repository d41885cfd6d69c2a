"""Normalization over the last axis, computed in float32."""

from dataclasses import dataclass
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from easydel import kernels
from easydel.infra.base_module.params import param
from easydel.infra.base_module.runtime import Runtime


@dataclass(frozen=True)
class NormSpec:
    kind: Literal["rms", "layer"]
    eps: float
    offset: float = 0.0  # an RMS norm scales by offset + weight

    def build(self, width: int, runtime: Runtime) -> "RMSNorm | LayerNorm":
        return (RMSNorm if self.kind == "rms" else LayerNorm)(self, width, runtime)


class RMSNorm(nnx.Module):
    def __init__(self, spec: NormSpec, width: int, runtime: Runtime) -> None:
        self.spec = spec
        self.runtime = runtime
        self.weight = param((width,), runtime, kind="norm", init="zeros" if spec.offset else "ones")

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        spec = self.spec
        return kernels.rms_norm(
            x,
            self.weight[...],
            eps=spec.eps,
            offset=spec.offset,
            platform=self.runtime.platform,
            rules=self.runtime.rules,
        )


class LayerNorm(nnx.Module):
    def __init__(self, spec: NormSpec, width: int, runtime: Runtime) -> None:
        self.spec = spec
        self.weight = param((width,), runtime, kind="norm", init="ones")
        self.bias = param((width,), runtime, kind="bias", init="zeros")

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        centred = x.astype(jnp.float32) - x.mean(-1, jnp.float32, keepdims=True)
        scale = jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + self.spec.eps)
        return (centred * scale * self.weight[...] + self.bias[...]).astype(x.dtype)
