"""RMS normalization."""

import functools

from jax import Array
from jax.sharding import PartitionSpec as P

from .. import _mesh
from .._arrays import wide
from .._platform import announce, current_backend, resolve_platform
from . import reference


def rms_norm(
    x: Array,
    weight: Array,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    platform: str | None = None,
    interpret: bool = False,
) -> Array:
    """`x / sqrt(mean(x ** 2) + eps) * (weight + offset)` over the last axis: in float32, returned in the type of `x`.

    Platform "pallas" runs the JAX version, since XLA already makes one pass of it on a TPU.
    """
    if not x.ndim or weight.shape != x.shape[-1:]:
        raise ValueError(
            f"rms_norm takes x [..., width] and weight [width], but they are {x.shape} and {weight.shape}."
        )
    backend = current_backend()
    gain = weight.astype(wide(x)) + offset
    if resolve_platform(platform, backend, interpret) != "triton" or not x.size:
        announce("rms_norm", "jax", backend)
        return reference.rms_norm(x, gain, eps)

    from . import triton

    announce("rms_norm", "triton", backend)
    spec = P(*_mesh.token_axes(x.shape[:-1][:2]))
    return _mesh.on_shards(functools.partial(triton.rms_norm, eps=eps), (spec, P()), spec)(x, gain)
