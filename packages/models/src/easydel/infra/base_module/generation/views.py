"""A model as it is run for single tokens: with dropout off, and each layer's weights apart."""

import dataclasses
import types
from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..module import EasyDeLBaseModule
from ..stack import Stack

Model = TypeVar("Model", bound=EasyDeLBaseModule)


def for_inference(model: Model, leases: list[np.ndarray]) -> tuple[Model, Model]:
    """Two views of the model: one for the prompt, one for single tokens.

    The second is valid while `leases` lives, which keeps the weights from being donated.
    """
    # One token gains nothing from float8.
    runtime = dataclasses.replace(model.runtime, scan_layers=True, float8=False, decoding=True)
    widen = runtime.on_cpu  # where 16-bit matrix-vector products are many times slower
    if widen:
        runtime = dataclasses.replace(runtime, dtype=jnp.dtype("float32"), param_dtype=jnp.dtype("float32"))
    reader = jax.tree.map(lambda x: x.astype("float32") if widen and x.dtype in ("bfloat16", "float16") else x, model)
    reader.set_attributes(runtime=runtime, deterministic=True, raise_if_not_found=False)
    if not runtime.on_cpu or runtime.mesh is not None:
        return reader, reader

    # On a CPU, XLA copies a slice before it multiplies by it; NumPy slices the same memory for free.
    def take(array: jax.Array, index: int) -> jax.Array:
        leases.append(np.asarray(array)[index])
        # JAX lets go of an input some time after the result is ready, so it gets the address and not the lease.
        address = types.SimpleNamespace(__array_interface__=leases[-1].__array_interface__, owner=array)
        return jax.device_put(np.asarray(address).view(array.dtype))  # The address can't spell float8.

    return reader, unstacked(reader, take)


def unstacked(model: Model, take: Callable[[jax.Array, int], jax.Array] = lambda array, index: array[index]) -> Model:
    view = jax.tree.map(lambda x: x, model)
    for stack in [part for _, part in nnx.iter_modules(view) if isinstance(part, Stack) and part.stacked]:
        stack.unstack(take)
    return view
