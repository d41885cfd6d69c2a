"""Which devices and processes a run uses."""

from typing import Any

import jax


class ElasticLauncher:
    def __init__(self, devices: Any = "auto", run_id: str = "none", **options: Any) -> None:
        if options:
            raise ValueError(f"launching several processes is not supported: {sorted(options)}")
        self.devices, self.run_id = devices, run_id

    def select_devices(self) -> list[Any]:
        return jax.devices() if self.devices == "auto" else jax.devices()[: self.devices]
