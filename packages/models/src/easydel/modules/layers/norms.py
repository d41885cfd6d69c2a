"""Normalization over the last axis, computed in float32."""

from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from easydel import kernels
from easydel.infra.base_module.params import Init, param
from easydel.infra.base_module.runtime import Runtime


@dataclass(frozen=True)
class NormSpec:
    kind: Literal["rms", "layer"]
    eps: float
    offset: float = 0.0  # an RMS norm scales by offset + weight
    weight: bool = True  # of an RMS norm
    bias: bool = True  # of a layer norm

    def build(self, width: int, runtime: Runtime) -> "RMSNorm | LayerNorm":
        return (RMSNorm if self.kind == "rms" else LayerNorm)(self, width, runtime)


class RMSNorm(nnx.Module):
    def __init__(self, spec: NormSpec, width: int, runtime: Runtime) -> None:
        self.spec = spec
        self.runtime = runtime
        init: Init = "zeros" if spec.offset else "ones"
        self.weight: Any = param((width,), runtime, kind="norm", init=init) if spec.weight else None

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        spec = self.spec
        return kernels.rms_norm(
            x,
            self.weight[...] if spec.weight else jnp.full(x.shape[-1], 1 - spec.offset),
            eps=spec.eps,
            offset=spec.offset,
            platform=self.runtime.platform,
            rules=self.runtime.rules,
        )


class LayerNorm(nnx.Module):
    def __init__(self, spec: NormSpec, width: int, runtime: Runtime) -> None:
        self.spec = spec
        self.weight = param((width,), runtime, kind="norm", init="ones")
        self.bias: Any = param((width,), runtime, kind="bias", init="zeros") if spec.bias else None

    def __call__(self, x: Float[Array, "*rows width"]) -> Float[Array, "*rows width"]:
        centred = x.astype(jnp.float32) - x.mean(-1, jnp.float32, keepdims=True)
        scale = jax.lax.rsqrt(jnp.square(centred).mean(-1, keepdims=True) + self.spec.eps)
        y = centred * scale * self.weight[...]
        return (y + self.bias[...] if self.spec.bias else y).astype(x.dtype)
