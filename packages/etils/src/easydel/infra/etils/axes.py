"""The axes of the device mesh, and those that each logical axis of a weight or an activation lies along."""

from collections.abc import Mapping
from typing import Any, Literal, get_args

MeshAxis = Literal["dp", "fsdp", "ep", "tp", "sp"]
Rules = tuple[tuple[str, tuple[str, ...]], ...]

MESH_AXES: tuple[str, ...] = get_args(MeshAxis)
LOGICAL_AXES = {
    "batch": ("dp", "fsdp", "ep"),
    "sequence": ("sp",),
    "embed": ("fsdp", "sp"),
    "heads": ("tp",),
    "kv_heads": ("tp",),
    "mlp": ("tp",),
    "vocab": ("tp",),
    "expert": ("ep",),
}
DEFAULT_RULES: Rules = tuple(LOGICAL_AXES.items())
_EASYDEL_NAMES = {"head": "heads", "kv_head": "kv_heads", "hidden_state": "embed", "mlp_intermediate": "mlp"}


def axis_rules(overrides: Mapping[str, Any] | None = None) -> Rules:
    """The mesh axes of each logical axis, after a config's `partition_axis`."""
    rules = dict(LOGICAL_AXES)
    for key, value in (overrides or {}).items():
        name = key.removesuffix("_axis")
        name = _EASYDEL_NAMES.get(name, name)
        axes = (value,) if isinstance(value, str) else tuple(value or ())
        if name not in rules:
            raise ValueError(f"partition_axis: {key!r} is not a logical axis; those are {', '.join(rules)}")
        if not set(axes) <= set(MESH_AXES):
            raise ValueError(f"partition_axis.{key}: {value!r} is not among the mesh axes {', '.join(MESH_AXES)}")
        rules[name] = axes
    return tuple(rules.items())
