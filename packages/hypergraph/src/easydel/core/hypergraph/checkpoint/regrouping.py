"""Reading a format-1 checkpoint into a module that stacks its layers otherwise.

Such a module's `former_rows()` gives, for each of its paths, the saved path and row of each row of the arrays under it.
"""

import dataclasses
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from ..graph.module import ModuleNode
from ..graph.nodes import Node
from .encoding import Stored
from .index import Content


def moved_rows(node: Node, content: Content) -> dict[str, list[tuple[str, int]]]:
    if "digests" in content or not isinstance(node, ModuleNode):
        return {}
    return {
        ".".join(map(str, (*path, new, ""))): [(".".join(map(str, (*path, old, ""))), row) for old, row in rows]
        for path, module in nnx.iter_modules(node.module)
        for new, rows in getattr(module, "former_rows", dict)().items()
    }


def regroup(node: ModuleNode, state: dict[str, Any], folder: Path, content: Content) -> dict[str, Any]:
    """`state` with the weights and the optimizer's arrays that have moved read, and under their present names."""
    from .storage import read_arrays  # Orbax takes a second to import.

    moved, state = moved_rows(node, content), dict(state)
    for part, template in node.state_template().items():
        saved, sources = state.get(part) or {}, {}
        for name, like in template.items():
            for path in (path for path in moved if f".{path}" in f".{name}" and like.shape[:1] == (len(moved[path]),)):
                rows = [(name.replace(path, old), row) for old, row in moved[path]]
                held = [old in saved and (row,) < saved[old].shape[:1] for old, row in rows]
                # An adapter on some layers alone has zeros for the others, which the checkpoint may lack.
                if all(held) or (any(held) and ".adapter." in name):
                    sources[name] = rows
        wanted: dict[str, Stored] = {
            old: dataclasses.replace(saved[old], dtype=template[name].dtype, sharding=template[name].sharding)
            for name, rows in sources.items()
            for old, _ in rows
            if old in saved
        }
        if wanted:
            arrays = read_arrays(folder, content, {stored.key: stored for stored in wanted.values()})
            state[part] = {name: value for name, value in saved.items() if name not in wanted}
            for name, rows in sources.items():
                like = template[name]
                zeros = jnp.zeros(like.shape[1:], like.dtype)
                found = [arrays[saved[old].key][row] if old in saved else zeros for old, row in rows]
                state[part][name] = jax.jit(jnp.stack, out_shardings=like.sharding)(found)
    return state
