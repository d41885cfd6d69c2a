"""NF4 and int8, the bases of QLoRA (Dettmers et al., 2023), by eformer's quantizers.

Each run of `block_size` inputs of one output has a scale, and each weight a code: `codes` is
[blocks, bytes of a block, outputs], and `scales` is [blocks, 1, outputs].
"""

from dataclasses import dataclass, field

import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from .format import Parts, WeightFormat
from .nibbles import look_up, nibbles

try:
    from eformer.ops.quantization import quantization_functions as eformer
except ImportError as error:
    raise ImportError(f"quantization.model needs eformer: install easydel-models[quant] ({error})") from error


@dataclass(frozen=True)
class Int8(WeightFormat):
    def encode(self, matrix: Float[Array, "inputs outputs"]) -> Parts:
        rows = _rows(matrix, self.block_size)
        return _parts(*eformer.quantize_int8(rows.reshape(len(rows), -1, self.block_size)))

    def decode(self, parts: Parts) -> Float[Array, "padded_inputs outputs"]:
        return jnp.reshape(parts["codes"] * parts["scales"], (-1, parts["codes"].shape[-1]))


@dataclass(frozen=True)
class NF4(WeightFormat):
    # eformer's own decoder only approximates them.
    levels: tuple[float, ...] = field(default_factory=lambda: tuple(eformer.get_nf4().tolist()))

    def __post_init__(self) -> None:
        if self.block_size % 2:
            raise ValueError(f"quantization.block_size must be even for nf4, not {self.block_size}")

    def encode(self, matrix: Float[Array, "inputs outputs"]) -> Parts:
        return _parts(*eformer.quantize_and_pack_nf4(_rows(matrix, self.block_size), self.block_size))

    def decode(self, parts: Parts) -> Float[Array, "padded_inputs outputs"]:
        values = look_up(self.levels, nibbles(parts["codes"], high_first=True)) * parts["scales"]
        return values.reshape(-1, values.shape[-1])


def _rows(matrix: Float[Array, "inputs outputs"], block_size: int) -> Float[Array, "outputs padded_inputs"]:
    return jnp.pad(matrix.T, ((0, 0), (0, -len(matrix) % block_size)))


def _parts(codes: Integer[Array, "outputs blocks bytes"], scales: Float[Array, "outputs *blocks"]) -> Parts:
    return {"codes": jnp.moveaxis(codes, 0, -1), "scales": jnp.moveaxis(scales.reshape(len(codes), -1, 1), 0, -1)}
