"""A model's arrays, as the engine's programs take them."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from easydel.infra.base_module import GenerativeModule
from easydel.infra.base_module.generation.views import for_inference, unstacked

from .programs import shapes_of


class Weights:
    """The model's own arrays, with no copy. They are a flat list, since flattening a model takes milliseconds.

    With `own`, the stacked arrays of the layers are split and freed, so that no product has to slice one.
    """

    def __init__(self, model: GenerativeModule, own: bool = False) -> None:
        self._leases: list[np.ndarray] = []
        self.model = for_inference(model, self._leases)[1]
        if own:
            self.model = _split(self.model)
        self.arrays = jax.tree.leaves(self.model)
        self.structure: Any = jax.tree.structure(self.model)

    def let_go(self) -> None:
        """Keeps only the shapes, so that a training step may overwrite the arrays."""
        self.arrays = shapes_of(self.arrays)
        self.model = jax.tree.unflatten(self.structure, self.arrays)
        self._leases.clear()


def assembled(structure: Any, arrays: list[jax.Array]) -> Any:
    """The model, inside a program."""
    return unstacked(jax.tree.unflatten(structure, arrays))


def _split(model: GenerativeModule) -> GenerativeModule:
    parts: dict[int, Any] = {}

    def take(array: Any, index: int) -> Any:
        if id(array) not in parts:
            sharding = array.sharding
            if isinstance(sharding, NamedSharding):
                sharding = NamedSharding(sharding.mesh, PartitionSpec(*sharding.spec[1:]))
            if isinstance(array, jax.ShapeDtypeStruct):
                return jax.ShapeDtypeStruct(array.shape[1:], array.dtype, sharding=sharding)
            parts[id(array)] = jax.block_until_ready(jax.jit(jnp.unstack, out_shardings=sharding)(array))
            array.delete()
        return parts[id(array)][index]

    return unstacked(model, take)
