"""Telling weights that training has ruined from a bad batch."""

import logging
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ..graph.graph import Graph
from ..graph.module import ModuleNode, value_of, widen

logger = logging.getLogger(__name__)

_MOST_SKIPS_IN_A_ROW = 3
_CURE = "Lower the learning rate, or check the data and the precision."


class Diverged(FloatingPointError):
    """Training can't go on from the current weights."""


class Health:
    """Counts skipped steps. With a `weight_limit`, it also judges the weights that no later step has tried."""

    def __init__(self, graph: Graph, weight_limit: float | None) -> None:
        self._graph, self._weight_limit = graph, weight_limit
        self.skips = 0

    def skipped(self, number: int, loss_scale: float) -> None:
        if loss_scale > 1:  # Overflows are how a scaler finds its level.
            logger.info("step %d overflowed at loss scale %g, so its update was skipped", number, loss_scale)
            return
        self.skips += 1
        if self.skips >= _MOST_SKIPS_IN_A_ROW:
            raise Diverged(
                f"the gradient was non-finite in {self.skips} steps in a row, up to step {number}; the weights took "
                f"none of them. {_CURE}"
            )
        if jax.process_index() == 0:
            logger.warning("step %d has a non-finite gradient, so its update was skipped", number)

    def check_weights(self) -> None:
        if self._weight_limit is None:
            return
        nodes = [node for node in self._graph.nodes.values() if isinstance(node, ModuleNode) and node.optimizer]
        changing = [variable for node in nodes for variable in node.named_variables(frozen=False).values()]
        if not _within([value_of(one) for one in changing if isinstance(one, nnx.Param)], self._weight_limit):
            step = self._graph.global_counters.steps.train
            raise Diverged(f"after step {step}, some weights are not within ±{self._weight_limit:g}. {_CURE}")

    def check_end(self) -> None:
        if self._weight_limit is not None and self.skips:
            raise Diverged(f"the run ended on a non-finite gradient, so its weights may be ruined. {_CURE}")


@jax.jit
def _within(weights: Any, limit: float) -> jax.Array:
    floats = [leaf for leaf in jax.tree.leaves(weights) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return jnp.all(jnp.array([jnp.all(jnp.abs(widen(leaf)) <= limit) for leaf in floats]))
