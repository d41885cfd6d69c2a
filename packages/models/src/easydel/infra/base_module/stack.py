"""Layers whose weights are stacked, run by a scan over their period or one after the other."""

import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.ad_checkpoint import checkpoint_name

from .dropout import drawing_from, next_key
from .parallel.remat import LAYER_INPUT
from .runtime import Runtime
from .shapes import Hidden
from .tracing import freeze, thaw

Spec = TypeVar("Spec")


class Stack(nnx.Module):
    """One layer for each of `specs`. The layers at one place of a period form a run: a module with a layer axis.

    `spans` has each run's layers, in steps of the period. A layer is called as `layer(x, *shared, **own)` and
    returns `(x, anything)`.
    """

    def __init__(self, specs: Sequence[Spec], build: Callable[[Spec], nnx.Module], runtime: Runtime) -> None:
        self.runtime = runtime
        self.stacked = True
        self.kinds = tuple(map(specs.index, specs))
        self.spans = _spans(self.kinds)
        self.runs: Any = nnx.List([_repeated(build(specs[span[0]]), len(span)) for span in self.spans])

    def __len__(self) -> int:
        return len(self.kinds)

    def __call__(
        self,
        x: Hidden,
        *shared: Any,
        per_layer: Sequence[dict[str, Any]] | None = None,
        scan: bool = True,
        part: range | None = None,
    ) -> tuple[Hidden, list[Any]]:
        """Returns the last layer's `x`, and each layer's second result. What isn't used is never computed or stored.

        `per_layer` has each layer's keyword arguments. A Python value stays one, unless it varies within a run.
        A scan copies arrays among them into one, so large ones call for `scan=False`.
        `part` runs only those layers, and must cut no run.
        """
        key, shared, own = next_key(), freeze(shared), per_layer or [{}] * len(self)
        results: dict[int, Any] = {}
        part = range(len(self)) if part is None else part
        while (start := part.start + len(results)) < part.stop:
            first = [span[0] for span in self.spans].index(start)
            period = slice(first, first + self.spans[first].step)
            runs, spans = list(self.runs)[period], self.spans[period]
            if scan and self.runtime.scan_layers and len(spans[0]) > 1:
                x, stacked = self._scan(runs, spans, x, shared, own, key)
                results |= _by_layer(stacked, spans)
                continue
            for index, layer in (_by_layer(runs, spans) if self.stacked else {start: runs[0]}).items():
                x, results[index] = _apply(self.runtime, True)(layer, x, shared, freeze(own[index]), key, index)
        return x, list(results.values())

    def _scan(self, runs: list[nnx.Module], spans: Sequence[range], x: Hidden, shared: Any, own: Any, key: Any) -> Any:
        def body(x: Hidden, period: Any) -> Any:
            results = []
            for layer, arguments, index in period:
                x, result = _apply(self.runtime, len(period) > 1)(layer, x, shared, arguments, key, index)
                results.append(result)
            return x, results

        def column(*values: Any) -> Any:
            constant = not hasattr(values[0], "shape") and len(set(values)) == 1
            return freeze(values[0]) if constant else jnp.asarray(values)

        columns = [jax.tree.map(column, *(own[index] for index in span)) for span in spans]
        return jax.lax.scan(body, x, list(zip(runs, columns, np.asarray(spans, np.int32), strict=True)))

    def places(self) -> list[tuple[int, int]]:
        """Each layer's run, and its row there."""
        found = {index: (run, row) for run, span in enumerate(self.spans) for row, index in enumerate(span)}
        return [found[index] for index in range(len(self))]

    def former_rows(self) -> dict[str, list[tuple[str, int]]]:
        """Where checkpoints of format 1, whose runs are consecutive equal layers, hold each row of each run."""
        if all(span.step == 1 for span in self.spans):
            return {}
        groups = enumerate(itertools.groupby(self.kinds))
        former = [(f"runs.{run}", row) for run, (_, group) in groups for row, _ in enumerate(group)]
        return {f"runs.{run}": [former[index] for index in span] for run, span in enumerate(self.spans)}

    def separate(self, labels: Sequence[Hashable]) -> None:
        """Regroups layers that have no values yet, so that those of a run also share a label."""
        layers, kinds = [self.runs[run] for run, _ in self.places()], list(zip(self.kinds, labels, strict=True))
        self.kinds = tuple(map(kinds.index, kinds))
        self.spans = _spans(self.kinds)

        def run(span: range) -> nnx.Module:
            return jax.tree.map(lambda x: jax.ShapeDtypeStruct((len(span), *x.shape[1:]), x.dtype), layers[span[0]])

        self.runs = nnx.List(map(run, self.spans))

    def unstack(self, take: Callable[[jax.Array, int], jax.Array]) -> None:
        """Makes each layer a module of its own, with the arrays that `take(stacked, index)` gives."""
        layers = [jax.tree.map(lambda x, row=row: take(x, row), self.runs[run]) for run, row in self.places()]
        self.runs = nnx.List(layers)
        self.spans = tuple(range(index, index + 1) for index in range(len(layers)))
        self.stacked = False


def _spans(kinds: Sequence[int]) -> tuple[range, ...]:
    """The grouping with the fewest scans and layers to compile. Checkpoints depend on it: see `former_rows`."""
    best: dict[int, tuple[int, tuple[range, ...]]] = {len(kinds): (0, ())}  # for the layers from an index on
    for start in reversed(range(len(kinds))):
        choices = []
        for period in range(1, len(kinds) - start + 1):
            for stop in reversed(range(start + (1 if period == 1 else 2 * period), len(kinds) + 1, period)):
                if kinds[start : stop - period] == kinds[start + period : stop]:
                    runs = tuple(range(first, stop, period) for first in range(start, start + period))
                    choices.append((1 + period + best[stop][0], runs + best[stop][1]))
        best[start] = min(choices, key=lambda choice: choice[0])
    return best[0][1]


@functools.cache
def _apply(runtime: Runtime, barrier: bool) -> Callable[..., Any]:
    """The function that runs one layer. It is jitted so that equal layers are traced and differentiated once.

    Without `barrier`, only a loop's own edge keeps XLA from recomputing a layer early, or not at all.
    """

    def layer_step(layer: Any, x: Hidden, shared: Any, own: Any, key: jax.Array | None, index: Any) -> Any:
        x = checkpoint_name(x, LAYER_INPUT) if runtime.remat.offload else x
        with drawing_from(None if key is None else jax.random.fold_in(key, index)):
            x, result = layer(x, *thaw(shared), **thaw(own))
        return checkpoint_name(runtime.constrain(x, "batch", "sequence"), "layer_output"), result

    return jax.jit(jax.checkpoint(layer_step, policy=runtime.remat.policy, prevent_cse=barrier))


def _repeated(layer: nnx.Module, count: int) -> nnx.Module:
    for _, weight in nnx.iter_graph(layer):
        if isinstance(weight, nnx.Variable):
            declared = weight.get_value()
            weight.set_value(jax.ShapeDtypeStruct((count, *declared.shape), declared.dtype))
            weight.set_metadata(axes=(None, *weight.axes), stacked=weight.stacked + 1)
    return layer


def _by_layer(trees: Sequence[Any], spans: Sequence[range]) -> dict[int, Any]:
    """Splits a tree for each run into one for each layer, in the layers' order."""
    layers: dict[int, Any] = {}
    for tree, span in zip(trees, spans, strict=True):
        # The gradient of a split is one concatenation; that of an index would be a padded copy per layer.
        leaves, structure = jax.tree.flatten(tree)
        parts = [jnp.unstack(leaf) for leaf in leaves]
        for row, index in enumerate(span):
            layers[index] = jax.tree.unflatten(structure, [part[row] for part in parts])
    return dict(sorted(layers.items()))
