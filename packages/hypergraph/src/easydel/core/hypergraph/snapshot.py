"""From a graph to a checkpoint's content, and back."""

from __future__ import annotations

import dataclasses
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import optax

from .arguments import Tags, parse_uid, selects
from .checkpoint import read_arrays
from .dataset import DatasetNode
from .encoding import Encoder, decode
from .module import ModuleNode
from .nodes import LossNode, MetricNode
from .tasks import Counter

if TYPE_CHECKING:
    from .graph import HyperGraph

logger = logging.getLogger(__name__)

# A graph that only uses the weights lacks these nodes, and a graph for other data has different ones.
_INCIDENTAL = (DatasetNode, LossNode, MetricNode)


def _is_empty(state: Any) -> bool:
    return state is None or (isinstance(state, dict) and not state)


def capture(graph: HyperGraph, tags: Tags) -> tuple[dict[str, Any], dict[str, jax.Array]]:
    encoder, nodes = Encoder(), {}
    for uid, node in graph.nodes.items():
        if selects(tags, uid) and not _is_empty(state := node.state_dict()):
            nodes[uid] = {"incidental": isinstance(node, _INCIDENTAL), "state": encoder.encode(state, uid)}
    content = {
        "nodes": nodes,
        "counters": dataclasses.asdict(graph.global_counters),
        "scaler": graph.grad_scaler.state_dict() if graph.grad_scaler else None,
        "run": graph._last_run,
    }
    return content, encoder.arrays


def restore_nodes(graph: HyperGraph, folder: Path, content: dict[str, Any], tags: Tags, strict: bool) -> None:
    """Loads the nodes that `tags` selects. Nothing changes unless every check and every read succeeds."""
    saved = {parse_uid(uid): (uid, entry) for uid, entry in content["nodes"].items() if selects(tags, uid)}
    states, problems = {}, []
    for uid, node in graph.nodes.items():
        if parse_uid(uid) in saved:
            _, entry = saved.pop(parse_uid(uid))
            states[uid], mismatches = node._reconcile(decode(entry["state"], node._template()))
            problems += [f"{uid}: {mismatch}" for mismatch in mismatches]
        elif selects(tags, uid) and not isinstance(node, _INCIDENTAL) and not _is_empty(node.state_dict()):
            problems.append(f"{uid} is not saved")
    problems += [f"{uid} is not in the graph" for uid, entry in saved.values() if not entry["incidental"]]
    if problems:
        message = f"checkpoint {folder} doesn't match the graph: {listed(problems)}"
        if strict:
            raise ValueError(message)
        logger.warning("%s. The rest is loaded.", message)
    for uid, state in read_arrays(folder, content, states).items():
        graph.nodes[uid].load_state_dict(state)


def restore_counters(graph: HyperGraph, content: dict[str, Any]) -> None:
    for name, counts in content["counters"].items():
        setattr(graph.global_counters, name, Counter(**counts))
    if graph.grad_scaler and content["scaler"]:
        graph.grad_scaler.load_state_dict(content["scaler"])


def describe(graph: HyperGraph, thorough: bool) -> dict[str, Any]:
    """What a resumed run must have in common with the run that it continues."""
    return {
        "optax": optax.__version__,
        "seed": graph._seed,
        "gradient_accumulation": graph.gradient_accumulation,
        "autocast": graph.autocast_dtype.name if graph.is_autocast_enabled() else None,
        **{uid: found for uid, node in graph.nodes.items() if (found := node._describe(thorough))},
    }


def setup(graph: HyperGraph) -> dict[str, Any]:
    """What a function in a task list may change, and no checkpoint brings back."""
    return {
        "autocast": graph.autocast_dtype.name if graph.is_autocast_enabled() else None,
        "grad_scaler": graph.is_grad_scaler_enabled(),
        **{uid: node._describe(thorough=isinstance(node, ModuleNode)) for uid, node in graph.nodes.items()},
    }


def comparable(saved: dict[str, Any], current: dict[str, Any]) -> list[dict[str, Any]]:
    """Two descriptions, less what may differ by itself: another Optax may name an optimizer's settings otherwise."""
    ignored = "settings" if saved["optax"] != current["optax"] else None
    return [
        {
            name: {key: value for key, value in entry.items() if key != ignored} if isinstance(entry, dict) else entry
            for name, entry in description.items()
            if name != "optax"
        }
        for description in (saved, current)
    ]


def listed(problems: list[str], most: int = 8) -> str:
    return "; ".join(problems[:most]) + (f"; and {len(problems) - most} more" if len(problems) > most else "")
