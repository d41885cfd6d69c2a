"""The kernels of the grouped product by name, which of them may run a call, and the derivative rule of them all."""

import functools
import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import cast

import jax
import jax.numpy as jnp
from jax import Array
from jaxtyping import Float

from .. import _float8
from .._arrays import needs_full_precision
from .._device import current_device
from .._platform import offered
from .problem import Kernel, Options, Products, Rows, Sizes, Weights, zero_spare_rows

_PLAIN = {"cpu": ["tiled"], "gpu": ["batched"]}  # Where `ragged_dot` multiplies every row by every group's matrix


def load(name: str) -> Kernel:
    return cast(Kernel, importlib.import_module(f".{name}", __package__))


def candidates(shape: tuple[int, ...], options: Options, platform: str | None) -> list[str]:
    """The platform's kernels that take weights of this shape, in order of preference."""
    (_, k, n), backend, dtype = shape, current_device().backend, jnp.dtype(options.dtype)
    plain = _PLAIN.get(backend, ["ragged_dot"])
    suits_megablox = dtype in (jnp.bfloat16, jnp.float32) and not needs_full_precision(dtype, options.precision)
    if platform == "pallas" and not suits_megablox:
        raise ValueError(
            f"megablox takes bfloat16, or float32 at default precision, not {dtype} at "
            f"{options.precision or 'default'}. Leave platform unset to choose another kernel."
        )
    triton, megablox = ["triton"] * (dtype.itemsize <= 4), ["megablox"] * suits_megablox
    if min(k, n) >= 32 and not k % 16 and not n % 16:
        return offered(platform, backend, {"triton": triton, "pallas": megablox, "jax": plain}) or plain
    # Triton's blocks would be mostly padding at a width such as a LoRA rank, so there it has to win on time.
    return (
        plain
        if platform == "triton"
        else offered(platform, backend, {"pallas": megablox, "jax": plain, "triton": triton})
    )


def _operand(x: Float[Array, "..."], dtype: type, sizes: Sizes | None, options: Options) -> tuple[Array, Array | None]:
    """`x` as the kernel takes it, and its scale. With `sizes`, it has spare rows, which must not set that scale."""
    if not options.float8:
        return x, None
    x, scale = _float8.narrow(x if sizes is None else zero_spare_rows(x, sizes), dtype)
    if current_device().capability < 89:  # Only NVIDIA's GPUs from Ada on multiply float8 in these kernels.
        x = jax.lax.optimization_barrier(x).astype(options.dtype)
    return x, scale


def _product(
    kernel: Callable[..., Array], first: tuple, second: tuple, sizes: Sizes, options: Options, *flags: bool
) -> Array:
    """Of two operands, each with its scale."""
    if not options.float8:
        return kernel(first[0], second[0], sizes, options, *flags)
    unscaled = replace(options, dtype=_float8.sum_dtype(options.dtype))
    return _float8.rescale(kernel(first[0], second[0], sizes, unscaled, *flags), first[1], second[1], options.dtype)


def _forward(name: str, x: Rows, weights: Weights, sizes: Sizes, options: Options) -> tuple[Array, tuple]:
    operands = _operand(x, _float8.VALUES, sizes, options), _operand(weights, _float8.VALUES, None, options)
    return _product(load(name).by_row, *operands, sizes, options, False), (*operands, sizes)


def _backward(name: str, options: Options, saved: tuple, d_out: Products) -> tuple[Array, Array, None]:
    x, weights, sizes = saved
    gradient = _operand(d_out, _float8.GRADIENTS, sizes, options)
    # Two calls, so that the second is dead code when the weights are frozen.
    dx = _product(load(name).by_row, gradient, weights, sizes, options, True)
    return dx, _product(load(name).by_group, x, gradient, sizes, options), None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 4))
def multiply(name: str, x: Rows, weights: Weights, sizes: Sizes, options: Options) -> Array:
    return _forward(name, x, weights, sizes, options)[0]


multiply.defvjp(_forward, _backward)
