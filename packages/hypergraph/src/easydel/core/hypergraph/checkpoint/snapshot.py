"""From a graph to a checkpoint's content, and back."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import jax

from ..arguments import Tags, parse_uid, selects
from ..graph.dataset import DatasetNode
from ..graph.graph import Graph
from ..graph.module import ModuleNode
from ..graph.nodes import LossNode, MetricNode
from ..graph.tasks import Counter
from .description import listed
from .encoding import Encoder, Stored, decode, map_stored
from .index import Content
from .regrouping import moved_rows, regroup

logger = logging.getLogger(__name__)

# A graph that only uses the weights lacks these nodes, and a graph for other data has different ones.
_INCIDENTAL = (DatasetNode, LossNode, MetricNode)


def _is_empty(state: Any) -> bool:
    return state is None or (isinstance(state, dict) and not state)


def capture(graph: Graph, tags: Tags, run: dict[str, Any] | None) -> tuple[Content, dict[str, jax.Array]]:
    encoder, nodes = Encoder(), {}
    for uid, node in graph.nodes.items():
        if selects(tags, uid) and not _is_empty(state := node.state_dict()):
            nodes[uid] = {"incidental": isinstance(node, _INCIDENTAL), "state": encoder.encode(state, uid)}
    content = {
        "nodes": nodes,
        "counters": dataclasses.asdict(graph.global_counters),
        "scaler": graph.grad_scaler.state_dict() if graph.grad_scaler else None,
        "run": run,
    }
    return content, encoder.arrays


def restore_nodes(graph: Graph, folder: Path, content: Content, tags: Tags, strict: bool) -> None:
    """Loads the nodes that `tags` selects. Nothing changes unless every check and every read succeeds."""
    saved = {parse_uid(uid): (uid, entry) for uid, entry in content["nodes"].items() if selects(tags, uid)}
    states, problems = {}, []
    for uid, node in graph.nodes.items():
        if parse_uid(uid) in saved:
            _, entry = saved.pop(parse_uid(uid))
            if isinstance(node, ModuleNode):
                state = decode(entry["state"], node.state_template())
                state = regroup(node, state, folder, content) if moved_rows(node, content) else state
                states[uid], mismatches = node.reconcile_state(state)
                problems += [f"{uid}: {mismatch}" for mismatch in mismatches]
            else:
                states[uid] = decode(entry["state"], node.state_dict())
        elif selects(tags, uid) and not isinstance(node, _INCIDENTAL) and not _is_empty(node.state_dict()):
            problems.append(f"{uid} is not saved")
    problems += [f"{uid} is not in the graph" for uid, entry in saved.values() if not entry["incidental"]]
    if problems:
        message = f"checkpoint {folder} doesn't match the graph: {listed(problems)}"
        if strict:
            raise ValueError(message)
        logger.warning("%s. The rest is loaded.", message)
    wanted: dict[str, Stored] = {}
    map_stored(lambda stored: wanted.setdefault(stored.key, stored), states)
    if wanted:
        from .storage import read_arrays  # Orbax takes a second to import.

        arrays = read_arrays(folder, content, wanted)
        states = map_stored(lambda stored: arrays[stored.key], states)
    for uid, state in states.items():
        graph.nodes[uid].load_state_dict(state)


def restore_counters(graph: Graph, content: Content) -> None:
    for name, counts in content["counters"].items():
        setattr(graph.global_counters, name, Counter(**counts))
    if graph.grad_scaler and content["scaler"]:
        graph.grad_scaler.load_state_dict(content["scaler"])
