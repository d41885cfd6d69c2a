"""The defaults that `normalize` writes into a config."""

from typing import Any

from .types import SCHEMA

__all__ = ["DEFAULTS"]

# Other defaults wait for `resolve_config`: written in early, they would hide whether the user set a key.
DEFAULTS: dict[str, Any] = {
    section: {name: value for name, value in SCHEMA.defaults()[section].items() if value is not None}
    for section in ("loader", "sharding", "platform", "quantization", "esurge")
} | {"base_config": {"values": {}}}
