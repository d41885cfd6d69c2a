"""Every program that an engine may run. One that `compile` has not made is compiled when it is first needed."""

import os
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import DTypeLike

from easydel.infra.base_module import Runtime


class Programs:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._declared: dict[Hashable, tuple[Any, tuple[Any, ...], dict[str, Any]]] = {}
        self._compiled: dict[Hashable, jax.stages.Compiled] = {}

    def __getitem__(self, name: Hashable) -> jax.stages.Compiled:
        if name not in self._compiled:
            self._compiled[name] = self.lower(name).compile()
        return self._compiled[name]

    def shape(self, shape: Sequence[int], dtype: DTypeLike, *axes: str | None) -> jax.ShapeDtypeStruct:
        """An array that is laid out as `Runtime.constrain` does it."""
        mesh = self._runtime.mesh
        sharding = mesh and NamedSharding(mesh, self._runtime.spec(shape[: len(axes)], axes))
        return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)

    def declare(self, name: Hashable, jitted: Any, *arguments: Any, **static: Any) -> None:
        def described(x: Any) -> jax.ShapeDtypeStruct:
            if isinstance(x, np.ndarray | np.generic) or self._runtime.mesh is None:
                return self.shape(x.shape, x.dtype)
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding)

        self._declared[name] = jitted, jax.tree.map(described, arguments), static

    def lower(self, name: Hashable) -> jax.stages.Lowered:
        jitted, arguments, static = self._declared[name]
        return jitted.lower(*arguments, **static)

    def compile(self) -> None:
        """Tracing chooses kernels, and may time them, so it all comes first."""
        lowered = {name: self.lower(name) for name in self._declared}
        pool = ThreadPoolExecutor(min(8, os.cpu_count() or 1))
        try:
            self._compiled = dict(zip(lowered, pool.map(jax.stages.Lowered.compile, lowered.values()), strict=True))
        finally:
            pool.shutdown(cancel_futures=True)


def zeros(shapes: Any) -> Any:
    return jax.tree.map(lambda x: jax.numpy.zeros(x.shape, x.dtype, device=x.sharding), shapes)


def shapes_of(arrays: Any) -> Any:
    """What `zeros` makes the like of."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=_if_named(x.sharding)), arrays)


def _if_named(sharding: Any) -> NamedSharding | None:
    return sharding if isinstance(sharding, NamedSharding) else None
