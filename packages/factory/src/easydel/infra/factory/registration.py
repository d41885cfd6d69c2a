"""One entry of the registry."""

import json
import pkgutil
from collections.abc import Mapping
from typing import Any, NamedTuple


class ModuleRegistration(NamedTuple):
    """A model class, its config class, and the names of its embedding and normalization layers.

    It is a named tuple, which JAX takes for a pytree whether it is imported before this package or after.
    """

    module: type[Any]
    config: type[Any]
    embedding_layer_names: list[str] | None = None
    layernorm_names: list[str] | None = None

    def replace(self, **kwargs: Any) -> "ModuleRegistration":
        return ModuleRegistration(**self.to_dict() | kwargs)

    def to_dict(self) -> dict[str, Any]:
        return self._asdict()

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "ModuleRegistration":
        """Takes classes, or their import paths as `package.module:Class`."""
        return cls(**{key: _as_class(value) if key in ("module", "config") else value for key, value in data.items()})

    def to_json(self, **kwargs: Any) -> str:
        """Writes classes as import paths. Keywords go to `json.dumps`."""
        classes = {"module": self.module, "config": self.config}
        paths = {name: f"{cls.__module__}:{cls.__qualname__}" for name, cls in classes.items()}
        return json.dumps(self.to_dict() | paths, **kwargs)

    @classmethod
    def from_json(cls, json_str: str) -> "ModuleRegistration":
        """Imports the modules that the text names."""
        return cls.from_dict(json.loads(json_str))


def _as_class(value: Any) -> Any:
    try:
        found = pkgutil.resolve_name(value) if isinstance(value, str) else value
    except (AttributeError, ValueError) as error:
        raise ImportError(f"Can't import {value}: the class must be at the top level of its module") from error
    if not isinstance(found, type):
        raise ValueError(f"{value!r} is not a class")
    return found
