"""A node's state as JSON, with its device arrays set apart. Reading it back runs no code."""

import base64
import dataclasses
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


@dataclasses.dataclass(frozen=True)
class Stored:
    """An array that is still in the checkpoint, and how it should arrive."""

    key: str
    shape: tuple[int, ...]
    saved_dtype: np.dtype
    dtype: np.dtype
    sharding: jax.sharding.Sharding | None


class Encoder:
    """Every JSON object that it writes has one key, which names the type of the value under it."""

    def __init__(self) -> None:
        self.arrays: dict[str, jax.Array] = {}
        self._keys: dict[int, str] = {}

    def encode(self, value: Any, path: str) -> Any:
        if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            return {"key": self.encode(np.asarray(jax.random.key_data(value)), path)}
        if isinstance(value, jax.Array):
            if not value.size or (jax.process_count() > 1 and value.is_fully_addressable):
                return {"local": self.encode(np.asarray(value), path)}
            return {"array": [self._set_apart(value, path), value.dtype.name, value.shape]}
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "O":
            dtype = value.dtype.str if value.dtype.kind in "SU" else value.dtype.name
            kind = "numpy" if isinstance(value, np.ndarray) else "scalar"
            return {kind: [base64.b64encode(value.tobytes()).decode(), dtype, value.shape]}
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, dict):
            return {"dict": [[self.encode(k, path), self.encode(v, f"{path}.{k}")] for k, v in value.items()]}
        if type(value) in (list, tuple, set):
            return {type(value).__name__: [self.encode(item, f"{path}.{i}") for i, item in enumerate(value)]}
        if (leaves := jax.tree.leaves(value)) and leaves[0] is value:
            raise ValueError(
                f"{path} is a {type(value).__name__}, which a checkpoint can't hold; "
                "have state_dict give arrays, numbers, text and containers of them"
            )
        return {"pytree": self.encode(leaves, path)}

    def _set_apart(self, array: jax.Array, path: str) -> str:
        if id(array) not in self._keys:
            key = re.sub(r"[^\w.]+", "_", path, flags=re.ASCII).strip("_")
            self._keys[id(array)] = key = f"{key}_{len(self.arrays)}" if key in self.arrays else key
            self.arrays[key] = array
        return self._keys[id(array)]


def decode(encoded: Any, like: Any = None) -> Any:
    """Undoes `Encoder.encode`, with `Stored` for arrays. `like` lends its shardings, types and pytree classes."""
    if not isinstance(encoded, dict):
        return encoded
    ((kind, body),) = encoded.items()
    match kind:
        case "array":
            key, dtype, shape = body
            if isinstance(like, jax.Array | jax.ShapeDtypeStruct) and like.shape == tuple(shape):
                return Stored(key, like.shape, jnp.dtype(dtype), like.dtype, like.sharding)
            return Stored(key, tuple(shape), jnp.dtype(dtype), jnp.dtype(dtype), None)
        case "numpy" | "scalar":
            array = np.frombuffer(base64.b64decode(body[0]), jnp.dtype(body[1])).reshape(body[2]).copy()
            return array if kind == "numpy" else array[()]
        case "local":
            return jnp.asarray(decode(body))
        case "key":
            return jax.random.wrap_key_data(decode(body))
        case "bytes":
            return base64.b64decode(body)
        case "dict":
            items = [(decode(key), value) for key, value in body]
            return {key: decode(value, like.get(key) if isinstance(like, dict) else None) for key, value in items}
        case "list" | "tuple" | "set":
            likes = like if isinstance(like, list | tuple) and len(like) == len(body) else [None] * len(body)
            return {"list": list, "tuple": tuple, "set": set}[kind](map(decode, body, likes))
        case "pytree":
            leaves, structure = jax.tree.flatten(like)
            if like is None or len(leaves) != len(body["list"]):
                raise ValueError("a saved object can be rebuilt only if the node's state_dict already has one like it")
            return jax.tree.unflatten(structure, decode(body, leaves))
    raise ValueError(f"a checkpoint holds a value of the unknown kind {kind!r}")


def map_stored(function: Callable[[Stored], Any], tree: Any) -> Any:
    """Unlike `jax.tree.map`, this keeps a dict's order and takes keys that can't be sorted."""
    if isinstance(tree, dict):
        return {key: map_stored(function, value) for key, value in tree.items()}
    if isinstance(tree, Stored):
        return function(tree)
    if jax.tree_util.all_leaves([tree]):
        return tree
    return jax.tree.map(lambda child: map_stored(function, child), tree, is_leaf=lambda child: child is not tree)
