"""Compiling a model's methods, and the random key that dropout draws from while they are traced."""

import functools
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

Method = TypeVar("Method", bound=Callable[..., Any])

_keys: ContextVar[Iterator[jax.Array] | None] = ContextVar("dropout_keys", default=None)


@contextmanager
def drawing_from(key: jax.Array | None) -> Iterator[None]:
    """Makes `next_key` derive its keys from `key`."""
    token = _keys.set(None if key is None else (jax.random.fold_in(key, count) for count in itertools.count()))
    try:
        yield
    finally:
        _keys.reset(token)


def next_key() -> jax.Array | None:
    """A new random key, or None when no dropout is on."""
    keys = _keys.get()
    return None if keys is None else next(keys)


class Dropout(nnx.Module):
    """Off until `model.train()`. It has no state, so it can sit anywhere in a stack of layers."""

    def __init__(self, rate: float) -> None:
        if not 0 <= rate < 1:
            raise ValueError(f"A dropout rate must be at least 0 and below 1, not {rate}")
        self.rate = rate
        self.deterministic = True

    @property
    def active(self) -> bool:
        return self.rate > 0 and not self.deterministic

    def __call__(self, x: jax.Array) -> jax.Array:
        if not self.active:
            return x
        if (key := next_key()) is None:
            raise RuntimeError("Dropout gets its key from a model's method that is decorated with @compiled")
        return self._randomize(x, key)

    def _randomize(self, x: jax.Array, key: jax.Array) -> jax.Array:
        return jnp.where(jax.random.bernoulli(key, 1 - self.rate, x.shape), x / (1 - self.rate), 0)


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
    def run(model: Any, key: jax.Array | None, arguments: Any) -> Any:
        args, kwargs = thaw(arguments)
        with on_mesh(model.mesh), drawing_from(key):
            return method(model, *args, **kwargs)

    @functools.wraps(method)
    def call(model: Any, *args: Any, **kwargs: Any) -> Any:
        key = next_key()
        if key is None and any(isinstance(part, Dropout) and part.active for _, part in nnx.iter_modules(model)):
            key = model.rngs.dropout()
        arguments = [as_array(value) for value in args], {name: as_array(value) for name, value in kwargs.items()}
        return run(model, key, freeze(arguments))

    return cast(Method, call)
