"""Freezing weights by their names in transformers.

Layers and experts are stacked, so a name may cover only a part of an array. A variable's `frozen` is True for all of
it, or else lists the frozen positions along its leading axes.
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from .hf.table import Entry, NamedWeights, entries
from .lora.projections import projections

Position = tuple[int, ...]


def freeze(model: NamedWeights, patterns: Sequence[str]) -> None:
    """Freezes the weights whose names hold one of these regular expressions, with an adapter's changes to them.

    All others are thawed. A match can't end within a number, so `layers.1` leaves out `layers.10`.
    """
    for variable in _variables(model):
        if getattr(variable, "frozen", ()):
            variable.set_metadata(frozen=())
    chosen: dict[Entry, set[Position]] = defaultdict(set)
    spellings = _spellings(model) if patterns else []
    for pattern in patterns:
        search = re.compile(rf"(?:{pattern})(?!(?<=\d)\d)").search
        found = ([place for name, place in names if search(name)] for names in spellings)
        if not pattern or not (places := next(filter(None, found), [])):
            raise ValueError(_unmatched(model, pattern, [name for name, _ in spellings[0]]))
        for entry, position in places:
            chosen[entry].add(position)
    for entry, positions in chosen.items():
        whole = len(positions) == len(list(entry.tensors()))
        for variable in _holders(entry):
            variable.set_metadata(frozen=whole or tuple(sorted(positions)))


def frozen_part(variable: Any) -> np.ndarray | None:
    """If only a part of the variable is frozen, a mask of that part, which broadcasts to its shape."""
    if not (positions := getattr(variable, "frozen", ())) or positions is True:
        return None
    depth = len(positions[0])
    mask = np.zeros(variable.shape[:depth] + (1,) * (len(variable.shape) - depth), bool)
    mask[tuple(zip(*positions, strict=True))] = True
    return mask


def stop_frozen_gradients(model: nnx.Module) -> None:
    """Call it on a model that is being differentiated. The frozen parts of its variables then get zeros."""
    for variable in _variables(model):
        if (mask := frozen_part(variable)) is not None:
            value = variable.get_value()
            variable.set_value(jnp.where(mask, jax.lax.stop_gradient(value), value))


def unfrozen_size(variable: Any) -> int:
    size, mask = variable.get_value().size, frozen_part(variable)
    return size if mask is None else size // mask.size * int((~mask).sum())


def _variables(module: nnx.Module) -> list[nnx.Param]:
    return [part for _, part in nnx.iter_graph(module) if isinstance(part, nnx.Param)]


def _holders(entry: Entry) -> Iterator[nnx.Param]:
    """The variables that decide a weight's value. All have its leading axes."""
    if entry.variable is not None:
        yield entry.variable
    for name in ("adapter", "rows") if entry.attribute != "bias" else ():
        if isinstance(part := getattr(entry.owner, name, None), nnx.Module):
            yield from _variables(part)


def _spellings(model: NamedWeights) -> list[list[tuple[str, tuple[Entry, Position]]]]:
    """Each tensor's name in a model that transformers has loaded, which joins a layer's experts; then in its files."""
    stored = [(name, (entry, position)) for entry in entries(model) for position, name in entry.tensors()]
    joined = {one.stored_name: one.joined_name for one in projections(model) if one.linear.groups}
    module = model.weight_table.module
    return [[(module(joined.get(name.removesuffix(".weight"), name)), place) for name, place in stored], stored]


def _unmatched(model: NamedWeights, pattern: str, names: list[str]) -> str:
    start = f"frozen_parameters: {pattern!r} matches no weight"
    for copy, original in model.weight_table.tied.items():
        if pattern and re.search(pattern, copy) and (own := model.weight_table.module(original)) in names:
            return f"{start}: this model has no {copy} apart from {own}, so name that one."
    kinds = list(dict.fromkeys(re.sub(r"\b\d+\b", "N", name) for name in names))
    return f"{start}. This model has {', '.join(kinds[:16])}{' and more' * (len(kinds) > 16)}."
