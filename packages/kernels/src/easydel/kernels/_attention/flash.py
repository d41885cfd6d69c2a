"""The derivative rule of every kernel that keeps only each query's log-sum-exp for its backward pass."""

import functools
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from .problem import SAVED, Mask, Operands, Options, PerQuery, Result


class Kernel(Protocol):
    """A query that sees nothing has a low but finite `lse`."""

    def forward(self, operands: Operands, mask: Mask, options: Options) -> tuple[Result, PerQuery]:
        """The result and `lse`."""

    def backward(
        self, operands: Operands, mask: Mask, options: Options, d_out: Result, lse: PerQuery, delta: PerQuery
    ) -> Operands:
        """The gradients, but for the sinks'. `lse` and `delta` may cover more keys than `operands` holds."""


def _forward(kernel: Any, operands: Operands, mask: Mask, options: Options) -> tuple[Array, tuple]:
    out, lse = (checkpoint_name(x, SAVED) for x in kernel.forward(operands, mask, options))
    return out, (operands, mask, out, lse)


def _backward(kernel: Any, options: Options, saved: tuple, d_out: Result) -> tuple[Operands, None]:
    operands, mask, out, lse = saved
    delta = (out.astype(lse.dtype) * d_out).sum(-1).mT
    gradients = kernel.backward(operands, mask, options, d_out, lse, delta)
    if operands.sinks is not None:
        gradients = gradients._replace(sinks=-(jnp.exp(operands.sinks[:, None] - lse) * delta).sum((0, 2)))
    return gradients, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 3))
def attend(kernel: Any, operands: Operands, mask: Mask, options: Options) -> Result:
    return _forward(kernel, operands, mask, options)[0]


attend.defvjp(_forward, _backward)
