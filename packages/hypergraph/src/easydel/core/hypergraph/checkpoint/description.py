"""What a resumed run must have in common with the run that it continues, and how the two differ."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import optax

from ..graph.dataset import DatasetNode
from ..graph.graph import Graph
from ..graph.module import ModuleNode, named_leaves
from ..graph.nodes import LossNode, Node
from ..inspection import optimizer_settings


def describe(graph: Graph, thorough: bool) -> dict[str, Any]:
    """`thorough` adds guesses about the data's content and the optimizers' settings."""
    return {
        "optax": optax.__version__,
        "seed": graph.seed,
        "gradient_accumulation": graph.gradient_accumulation,
        "autocast": graph.autocast_dtype.name if graph.is_autocast_enabled() else None,
        **{uid: found for uid, node in graph.nodes.items() if (found := _describe_node(node, thorough))},
    }


def setup(graph: Graph) -> dict[str, Any]:
    """What a function in a task list may change, and no checkpoint brings back."""
    return {
        "autocast": graph.autocast_dtype.name if graph.is_autocast_enabled() else None,
        "grad_scaler": graph.is_grad_scaler_enabled(),
        **{uid: _describe_node(node, thorough=isinstance(node, ModuleNode)) for uid, node in graph.nodes.items()},
    }


def comparable(saved: dict[str, Any], current: dict[str, Any], regrouped: list[str]) -> list[dict[str, Any]]:
    """Two descriptions, less what may differ by itself: another Optax may name an optimizer's settings otherwise.

    The shapes of `regrouped` nodes are compared as they load.
    """

    def kept(name: str, key: str) -> bool:
        reshaped = name in regrouped and key in ("module", "optimizer")
        return not reshaped and (key != "settings" or saved["optax"] == current["optax"])

    return [
        {
            name: {key: value for key, value in entry.items() if kept(name, key)} if isinstance(entry, dict) else entry
            for name, entry in description.items()
            if name != "optax"
        }
        for description in (saved, current)
    ]


def refuse_changes(folder: Path, saved: Any, current: Any) -> None:
    if changes := list(differences(saved or {}, as_json(current or {}), "")):
        raise ValueError(
            f"can't resume from {folder}, because the run has changed: {listed(changes)}. "
            "Undo the change, or start afresh in another folder."
        )


def as_json(fingerprint: Any) -> Any:
    try:
        return json.loads(json.dumps(fingerprint))
    except TypeError as error:
        raise ValueError(f"a fingerprint must hold only JSON values: {error}") from None


def differences(saved: Any, current: Any, path: str = "") -> Iterator[str]:
    """Each way in which two JSON values differ, in words."""
    if isinstance(saved, list) and isinstance(current, list) and len(saved) == len(current):
        saved, current = dict(enumerate(saved)), dict(enumerate(current))
    if isinstance(saved, dict) and isinstance(current, dict):
        for key in {**saved, **current}:
            yield from differences(saved.get(key), current.get(key), f"{path}.{key}" if path else str(key))
    elif saved != current:
        before, now = (
            "absent" if v is None else "present" if isinstance(v, dict) else repr(v) for v in (saved, current)
        )
        yield f"{path} was {before} and is now {now}"


def listed(problems: list[str], most: int = 8) -> str:
    return "; ".join(problems[:most]) + (f"; and {len(problems) - most} more" if len(problems) > most else "")


def _describe_node(node: Node, thorough: bool) -> dict[str, Any]:
    def shapes(arrays: dict[str, Any]) -> dict[str, str]:
        return {name: f"{jnp.result_type(array)}{list(jnp.shape(array))}" for name, array in arrays.items()}

    if isinstance(node, DatasetNode):
        return node.describe_source(thorough)
    if not isinstance(node, ModuleNode):
        return {"weight": node.initial_weight} if isinstance(node, LossNode) else {}
    description: dict[str, Any] = {"module": shapes(node.named_weights(node.save_frozen))}
    if node.optimizer:
        description["optimizer"] = shapes(named_leaves(node.abstract_slots()["state"]))
        description["clip_grad"] = node.clip_grad or None
        if thorough:
            description["settings"] = optimizer_settings(node.optimizer.update)
    return description
