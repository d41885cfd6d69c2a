"""Compiling a model's methods."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar, cast

import jax
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from .dropout import Dropout, drawing_from, next_key

Method = TypeVar("Method", bound=Callable[..., Any])


class Placed(Protocol):
    """What `compiled` needs of a model."""

    rngs: nnx.Rngs

    @property
    def mesh(self) -> Mesh | None: ...


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Static:
    value: Any


def freeze(tree: Any) -> Any:
    """Hides the Python values in a tree from `jit` and `scan`, so that they stay Python values."""
    return jax.tree.map(lambda leaf: _Static(leaf) if isinstance(leaf, bool | int | float | str) else leaf, tree)


def thaw(tree: Any) -> Any:
    def is_static(node: Any) -> bool:
        return isinstance(node, _Static)

    return jax.tree.map(lambda leaf: leaf.value if is_static(leaf) else leaf, tree, is_leaf=is_static)


def on_mesh(mesh: Mesh | None) -> Any:
    """Tells the kernels traced inside about the mesh. Unlike `jax.set_mesh`, it works under `jit`."""
    return nullcontext() if mesh is None else jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


def as_array(value: Any) -> Any:
    """Takes the lists and foreign tensors that tokenizers return."""
    foreign = isinstance(value, list) or (hasattr(value, "__array__") and not isinstance(value, jax.Array))
    return np.asarray(value) if foreign else value


def compiled(method: Method) -> Method:
    """Runs a model's method as one compiled program on the model's mesh, with a key for dropout.

    Inside another `jit` it is inlined. Arguments that are Python scalars or strings are static.
    """

    @functools.partial(jax.jit, inline=True)
    def run(model: Placed, key: jax.Array | None, arguments: Any) -> Any:
        args, kwargs = thaw(arguments)
        with on_mesh(model.mesh), drawing_from(key):
            return method(model, *args, **kwargs)

    @functools.wraps(method)
    def call(model: Placed, *args: Any, **kwargs: Any) -> Any:
        key = next_key()
        if key is None and any(isinstance(part, Dropout) and part.active for _, part in nnx.iter_graph(model)):
            key = model.rngs.dropout()
        arguments = [as_array(value) for value in args], {name: as_array(value) for name, value in kwargs.items()}
        return run(model, key, freeze(arguments))

    return cast(Method, call)
