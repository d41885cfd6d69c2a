"""Layers whose weights are stacked, run by a scan or one after the other."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from .dropout import drawing_from, next_key
from .parallel.remat import LAYER_INPUT
from .runtime import Runtime
from .tracing import freeze, thaw


class Stack(nnx.Module):
    """One layer for each of `specs`. Consecutive equal specs form a run: one module with a leading layer axis.

    A layer is called as `layer(x, *shared, **own)` and returns `(x, anything)`.
    """

    def __init__(self, specs: Sequence[Any], build: Callable[[Any], nnx.Module], runtime: Runtime) -> None:
        self.runtime = runtime
        self.stacked = True
        self.runs: Any = nnx.List()
        self.spans: tuple[range, ...] = ()
        for spec, members in itertools.groupby(range(len(specs)), specs.__getitem__):
            indices = list(members)
            self.spans += (range(indices[0], indices[-1] + 1),)
            self.runs.append(_repeated(build(spec), len(indices)))

    def __len__(self) -> int:
        return sum(map(len, self.spans))

    def __call__(
        self, x: jax.Array, *shared: Any, per_layer: Sequence[dict[str, Any]] | None = None
    ) -> tuple[jax.Array, list[Any]]:
        """Returns the last layer's `x`, and each layer's second result. What isn't used is never computed or stored.

        `per_layer` has each layer's keyword arguments. A Python value stays one, unless it varies within a scan.
        """
        key, shared, results = next_key(), freeze(shared), []
        for run, span in zip(self.runs, self.spans, strict=True):
            own = [per_layer[index] if per_layer else {} for index in span]
            if self.stacked and self.runtime.scan_layers and len(span) > 1:
                x, stacked = self._scan(run, x, shared, own, key, span)
                results += _unstack(stacked, len(span))
                continue
            for index, layer, arguments in zip(
                span, _unstack(run, len(span)) if self.stacked else [run], own, strict=True
            ):
                x, result = _apply(self.runtime, False)(layer, x, shared, freeze(arguments), key, index)
                results.append(result)
        return x, results

    def _scan(self, run: nnx.Module, x: jax.Array, shared: Any, own: list[Any], key: Any, span: range) -> Any:
        def body(x: jax.Array, sliced: Any) -> Any:
            layer, arguments, index = sliced
            return _apply(self.runtime, True)(layer, x, shared, arguments, key, index)

        def column(*values: Any) -> Any:
            constant = not hasattr(values[0], "shape") and len(set(values)) == 1
            return freeze(values[0]) if constant else jnp.asarray(values)

        return jax.lax.scan(body, x, (run, jax.tree.map(column, *own), np.asarray(span, np.int32)))

    def unstack(self, take: Callable[[jax.Array, int], jax.Array]) -> None:
        """Makes each layer a module of its own, with the arrays that `take(stacked, index)` gives."""
        layers = [
            jax.tree.map(lambda stacked, index=index: take(stacked, index), run)
            for run, span in zip(self.runs, self.spans, strict=True)
            for index in range(len(span))
        ]
        self.runs = nnx.List(layers)
        self.spans = tuple(range(index, index + 1) for index in range(len(layers)))
        self.stacked = False


@functools.cache
def _apply(runtime: Runtime, in_scan: bool) -> Callable[..., Any]:
    """The function that runs one layer. It is jitted so that equal layers are traced and differentiated once."""

    def layer_step(layer: Any, x: jax.Array, shared: Any, own: Any, key: jax.Array | None, index: Any) -> Any:
        x = checkpoint_name(x, LAYER_INPUT) if runtime.remat.offload else x
        with drawing_from(None if key is None else jax.random.fold_in(key, index)):
            x, result = layer(x, *thaw(shared), **thaw(own))
        return checkpoint_name(runtime.constrain(x, "batch", "sequence"), "layer_output"), result

    return jax.jit(jax.checkpoint(layer_step, policy=runtime.remat.policy, prevent_cse=not in_scan))


def _repeated(layer: nnx.Module, count: int) -> nnx.Module:
    for _, weight in nnx.iter_graph(layer):
        if isinstance(weight, nnx.Variable):
            declared = weight.get_value()
            weight.set_value(jax.ShapeDtypeStruct((count, *declared.shape), declared.dtype))
            weight.set_metadata(axes=(None, *weight.axes), stacked=weight.stacked + 1)
    return layer


def _unstack(tree: Any, count: int) -> list[Any]:
    # The gradient of a split is one concatenation; that of an index would be a padded copy per layer.
    leaves, structure = jax.tree.flatten(tree)
    parts = [jnp.unstack(leaf) for leaf in leaves]
    return [jax.tree.unflatten(structure, [part[index] for part in parts]) for index in range(count)]
