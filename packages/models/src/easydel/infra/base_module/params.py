"""Declaring weights. Constructors allocate nothing: they declare shapes, and the loader fills them."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from .runtime import Axes, Runtime

Kind = Literal["matrix", "embedding", "norm", "bias", "other"]
Init = Literal["normal", "zeros", "ones"] | float | Callable[[tuple[int, ...]], Any]


class Buffer(nnx.Variable):
    """A float32 tensor of the checkpoint that is not trained."""


def param(
    shape: Sequence[int],
    runtime: Runtime,
    *,
    kind: Kind = "other",
    axes: Axes | None = None,
    init: Init = "normal",
    stacked: int = 0,
) -> nnx.Param:
    """Declares a weight. `init` is a standard deviation ("normal": the config's), or makes the values from a shape."""
    return _declare(nnx.Param, shape, runtime.param_dtype, kind=kind, axes=axes, init=init, stacked=stacked)


def buffer(shape: Sequence[int], init: Init = "zeros") -> Buffer:
    return _declare(Buffer, shape, jnp.float32, kind="other", axes=None, init=init, stacked=0)


def is_frozen(path: Any, variable: Any) -> bool:
    """An NNX filter for the variables of which no part is trained."""
    return getattr(variable, "frozen", ()) is True


def to_device(values: np.ndarray, device: Any) -> jax.Array:
    """`values` in memory that JAX owns. A CPU borrows a NumPy array that happens to be aligned, and can't donate it."""
    array = jax.device_put(values, device)
    if array.device.platform == "cpu" and array.unsafe_buffer_pointer() == values.ctypes.data:
        return jax.device_put(array, may_alias=False)
    return array


def _declare(cls: type, shape: Sequence[int], dtype: Any, axes: Axes | None, **metadata: Any) -> Any:
    return cls(jax.ShapeDtypeStruct(tuple(shape), dtype), axes=tuple(axes or [None] * len(shape)), **metadata)
