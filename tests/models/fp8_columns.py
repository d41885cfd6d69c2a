"""A weight format from another package: float8 codes, and a scale for each output."""

from dataclasses import dataclass

import jax.numpy as jnp

from easydel.infra.base_module.quant import WeightFormat


@dataclass(frozen=True)
class FP8Columns(WeightFormat):
    skipped: tuple[str, ...] = ()

    def encode(self, matrix):
        scales = abs(matrix).max(0, keepdims=True).clip(1e-12) / 448
        return {"codes": (matrix / scales).astype(jnp.float8_e4m3fn), "scales": scales}

    def decode(self, parts):
        return parts["codes"].astype(jnp.float32) * parts["scales"]

    # The rest is for checkpoints that arrive in this format.
    @classmethod
    def from_checkpoint(cls, quantization_config):
        return cls(skipped=tuple(quantization_config.get("modules_to_not_convert", ())))

    def covers(self, name):
        return not any(module in name for module in self.skipped)

    def load(self, name, read):
        return {"codes": read(name).T, "scales": read(f"{name}_scale").T}
