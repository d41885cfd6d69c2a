"""The defaults that `normalize` writes into a config."""

from typing import Any

from .schema.keys import declared
from .schema.settings import Settings

__all__ = ["DEFAULTS"]

# Other defaults wait for `resolve_config`: written in early, they would hide whether the user set a key.
DEFAULTS: dict[str, Any] = {
    section: {
        name: one.key.default
        for name, one in declared(declared(Settings)[section].annotation).items()
        if one.key.default is not None
    }
    for section in ("loader", "sharding", "platform", "quantization", "esurge")
} | {"base_config": {"values": {}}}
