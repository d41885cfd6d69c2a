"""Frozen kernels in 4 or 8 bits, by eformer's quantizers: the base of QLoRA (Dettmers et al., 2023)."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..linear import Linear


class Packed(nnx.Param):
    """Part of a quantized kernel: a parameter that is always frozen."""


@dataclass(frozen=True)
class Quantizer:
    """Gives each run of `block_size` inputs of one output a scale, and each weight a code."""

    format: str
    block_size: int
    levels: tuple[float, ...]  # of NF4: eformer's own decoder only approximates them

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any] | None) -> Self | None:
        """Reads a config's `quantization` section."""
        if not settings or not settings.get("model"):
            return None
        name, size = settings["model"], settings.get("block_size") or 64
        if name not in ("nf4", "int8"):
            raise ValueError(f"quantization.model must be nf4 or int8, not {name!r}")
        if not isinstance(size, int) or size < 2 or (name == "nf4" and size % 2):
            raise ValueError(f"quantization.block_size must be at least 2, and even for nf4, not {size!r}")
        return cls(name, size, tuple(_eformer().get_nf4().tolist()))

    def __call__(self, linear: Linear) -> None:
        """Replaces the kernel, unless it is a head's."""
        if not linear.is_head:
            linear.quantized, linear.kernel = QuantizedKernel(linear, self), None

    def encode(self, kernel: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Codes [..., blocks, bytes of a block, outputs] and scales [..., blocks, 1, outputs]."""
        if kernel.ndim > 2:  # a layer at a time, since the search for codes takes many times a matrix's memory
            return jax.lax.map(self.encode, kernel)
        rows = jnp.pad(kernel.T.astype(jnp.float32), ((0, 0), (0, -len(kernel) % self.block_size)))
        if self.format == "nf4":
            codes, scales = _eformer().quantize_and_pack_nf4(rows, self.block_size)
        else:
            codes, scales = _eformer().quantize_int8(rows.reshape(len(rows), -1, self.block_size))
        return jnp.moveaxis(codes, 0, -1), jnp.moveaxis(scales.reshape(len(rows), -1, 1), 0, -1)

    def decode(self, codes: jax.Array, scales: jax.Array) -> jax.Array:
        if self.format == "int8":
            return codes * scales
        nibbles = codes[..., None, :] >> np.array([[4], [0]], np.uint8)
        # Each bit halves the candidates. Unlike a table look-up, that is vector arithmetic on every device.
        # The first choice is a blend, since a scan would hoist `where`'s broadcast levels and keep them in memory.
        odd = (nibbles & 1).astype(jnp.float32)
        values = [odd * high + (1 - odd) * low for low, high in zip(self.levels[::2], self.levels[1::2], strict=True)]
        for bit in (2, 4, 8):
            is_set = nibbles & bit != 0
            values = [jnp.where(is_set, high, low) for low, high in zip(values[::2], values[1::2], strict=True)]
        return values[0].reshape(*codes.shape[:-2], -1, codes.shape[-1]) * scales


class QuantizedKernel(nnx.Module):
    """Stands in for a kernel, and is sharded as it was wherever whole blocks allow."""

    def __init__(self, linear: Linear, quantizer: Quantizer) -> None:
        kernel = linear.kernel.get_value()
        self.quantizer = quantizer
        self.inputs = kernel.shape[-2]
        self.axes = linear.kernel.axes
        parts = jax.eval_shape(quantizer.encode, kernel)
        *lead, blocks, _, outputs = parts[0].shape
        sharding = linear.runtime.weight_sharding((*lead, blocks, outputs), self.axes)
        if isinstance(sharding, jax.NamedSharding):
            sharding = sharding.update(spec=jax.P(*sharding.spec[:-1], None, sharding.spec[-1]))
        if isinstance(kernel, jax.ShapeDtypeStruct):
            parts = [jax.ShapeDtypeStruct(part.shape, part.dtype, sharding=sharding) for part in parts]
        else:
            parts = jax.block_until_ready(_encoder(quantizer, sharding)(kernel))
        self.codes, self.scales = Packed(parts[0]), Packed(parts[1])

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-3], self.inputs, self.codes.shape[-1])

    def dequantize(self, dtype: Any) -> jax.Array:
        *lead, inputs, outputs = self.shape
        blocks = self.quantizer.decode(self.codes[...], self.scales[...])
        return blocks.reshape(*lead, -1, outputs)[..., :inputs, :].astype(dtype)


@functools.cache
def _encoder(quantizer: Quantizer, sharding: Any) -> Any:
    return jax.jit(quantizer.encode, out_shardings=sharding)


def _eformer() -> Any:
    try:
        from eformer.ops.quantization import quantization_functions
    except ImportError as error:
        raise ImportError(f"quantization.model needs eformer: install easydel-models[quant] ({error})") from error
    return quantization_functions
