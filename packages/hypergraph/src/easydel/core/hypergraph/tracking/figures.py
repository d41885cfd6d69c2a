"""From the sums and counts of losses and metrics to the figures that are reported."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..graph.nodes import MetricNode


def sum_and_weight(name: str, metric: Any) -> tuple[float, float]:
    value, weight = metric if isinstance(metric, tuple) and len(metric) == 2 else (metric, None)
    if value is None:
        return 0.0, 0.0
    try:
        value = np.asarray(value, np.float64)
        if weight is None:
            return float(value.mean()), 1.0
        weight = np.asarray(weight, np.float64)
        value, weight = np.broadcast_arrays(value if weight.ndim else value.mean(), weight)
    except (TypeError, ValueError):
        raise ValueError(f"metric {name!r} must give a number or a (value, weight) pair, not {metric!r}") from None
    return float(value[weight != 0] @ weight[weight != 0]), float(weight.sum())


def means_of(sums: Mapping[str, Any], weights: Mapping[str, float], nodes: Mapping[str, Any]) -> dict[str, float]:
    """The weighted total as `loss`, each loss if there are several, and each metric that has a weight."""
    means = {name: total / (count or 1) for name, (total, count) in sums.items() if count or name in weights}
    losses = {name: means.pop(name) for name in weights if name in means}
    total = {"loss": sum(weights[name] * loss for name, loss in losses.items())} if losses else {}
    metrics = {name: _transformed(nodes.get(name), mean) for name, mean in means.items()}
    return total | (losses if len(losses) > 1 else {}) | total | metrics


def _transformed(metric: Any, mean: float) -> float:
    try:
        return float(metric.transform(mean)) if isinstance(metric, MetricNode) and metric.transform else mean
    except OverflowError:
        return math.inf
