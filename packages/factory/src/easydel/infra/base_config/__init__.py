"""The base class of model configs."""

from collections.abc import Hashable, Mapping
from copy import deepcopy
from typing import TYPE_CHECKING, Any, Self, TypedDict

__all__ = ["EasyDeLBaseConfig", "EasyDeLBaseConfigDict"]


class EasyDeLBaseConfigDict(TypedDict, total=False):
    """How a model is run, whatever its architecture, as plain values."""

    attn_mechanism: str
    attn_dtype: str
    kvdtype: str
    gradient_checkpointing: str
    gradient_checkpointing_targets: list[str]
    offload_activations: bool
    scan_layers: bool
    freq_max_position_embeddings: int
    mask_max_position_embeddings: int
    partition_axis: dict[str, Any]
    platform: str
    backend: str
    quantization: dict[str, Any]


class EasyDeLBaseConfig:
    """The values of a `config.json`, as attributes. Compared and hashed by value, so `jit` can take one as static."""

    model_type: str = ""

    def __init__(self, **values: Any) -> None:
        vars(self).update(deepcopy(values))

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        return cls(**values)

    def to_dict(self) -> dict[str, Any]:
        """A copy of the values, with nested configs as dicts too."""
        values = {"model_type": self.model_type} if self.model_type else {}
        return values | {
            name: value.to_dict() if isinstance(value, EasyDeLBaseConfig) else deepcopy(value)
            for name, value in vars(self).items()
        }

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and _frozen(other) == _frozen(self)

    def __hash__(self) -> int:
        return hash(_frozen(self))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def _frozen(value: Any) -> Hashable:
    if isinstance(value, EasyDeLBaseConfig):
        value = {"model_type": value.model_type} | vars(value)
    if isinstance(value, Mapping):
        return frozenset((key, _frozen(item)) for key, item in value.items())
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else value
