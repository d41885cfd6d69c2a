"""RMS normalization."""

import functools
import math

from jax import Array
from jax.sharding import PartitionSpec as P
from jaxtyping import Float

from easydel.infra.etils.axes import DEFAULT_RULES, Rules

from .. import _choice, _mesh
from .._arrays import wide
from .._device import current_device
from .._platform import offered, resolve_platform
from . import reference
from .trial import NORMS, NormTrial


def rms_norm(
    x: Float[Array, "*tokens width"],
    weight: Float[Array, "width"],
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    platform: str | None = None,
    interpret: bool = False,
    rules: Rules = DEFAULT_RULES,
) -> Float[Array, "*tokens width"]:
    """`x / sqrt(mean(x ** 2) + eps) * (weight + offset)` over the last axis: in float32, returned in the type of `x`.

    Platform "pallas" runs the JAX version, since XLA already makes one pass of it on a TPU.
    """
    if not x.ndim or weight.shape != x.shape[-1:]:
        raise ValueError(
            f"rms_norm takes x [..., width] and weight [width], but they are {x.shape} and {weight.shape}."
        )
    backend, gain = current_device().backend, weight.astype(wide(x)) + offset
    platform = resolve_platform(platform, backend, interpret)
    names = offered("jax" if platform == "pallas" or not x.size else platform, backend, NORMS)
    tokens = _mesh.token_axes(x.shape[:-1][:2], rules)
    rows = math.prod(x.shape[:-1]) // math.prod(map(_mesh.shards, tokens))
    name = _choice.choose(NormTrial(rows, len(gain), x.dtype), names)
    with _choice.scope("rms_norm", name):
        if name == "jax":
            return reference.rms_norm(x, gain, eps)
        from . import triton

        return _mesh.on_shards(functools.partial(triton.rms_norm, eps=eps), (P(*tokens), P()), P(*tokens))(x, gain)
