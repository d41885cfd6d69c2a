"""Dropout, and the random key that it draws from while a model is traced."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Key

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

    def __call__(self, x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        if not self.active:
            return x
        if (key := next_key()) is None:
            raise RuntimeError("Dropout gets its key from a model's method that is decorated with @compiled")
        return self._randomize(x, key)

    def _randomize(self, x: Float[Array, "*shape"], key: Key[Array, ""]) -> Float[Array, "*shape"]:
        return jnp.where(jax.random.bernoulli(key, 1 - self.rate, x.shape), x / (1 - self.rate), 0)
