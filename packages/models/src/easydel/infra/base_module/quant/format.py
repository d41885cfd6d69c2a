"""What a weight format is, and the kernel that is held in one."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from easydel.infra.factory.hub import Json

from ..linear import GroupSizes, Inputs, Kernel, Linear, Outputs, multiply
from ..runtime import Runtime

Parts = Mapping[str, Array]  # what a format stores for one matrix


@dataclass(frozen=True)
class WeightFormat(ABC):
    """How one [inputs, outputs] matrix is stored. A subclass is a frozen dataclass of its settings.

    A format that quantizes has `encode`. One that arrives quantized has `from_checkpoint`, `parts` and `load`.
    """

    block_size: int = 64

    @classmethod
    def from_checkpoint(cls, quantization_config: Json) -> Self | None:
        """The format that this part of a config.json describes, or None if the class can't read it."""
        return None

    def covers(self, name: str) -> bool:
        """Whether a projection is held in the format, by its tensor's name in an unquantized checkpoint."""
        return True

    def parts(self, inputs: int, outputs: int) -> Mapping[str, jax.ShapeDtypeStruct]:
        """The arrays that it stores. The first axis of each is sharded as the inputs, and the last as the outputs."""
        return jax.eval_shape(self.encode, jax.ShapeDtypeStruct((inputs, outputs), jnp.float32))

    def encode(self, matrix: Float[Array, "inputs outputs"]) -> Parts:
        raise ValueError(f"{type(self).__name__} only reads checkpoints that hold it; set another quantization.model")

    def load(self, name: str, read: Callable[[str], np.ndarray]) -> Mapping[str, np.ndarray]:
        """The parts that stand for the tensor `name`. `read` gives any tensor of the checkpoint, as it is stored."""
        raise NotImplementedError

    @abstractmethod
    def decode(self, parts: Parts) -> Float[Array, "padded_inputs outputs"]:
        """The matrix that an export holds. Rows past the inputs are dropped."""

    def multiply(self, x: Inputs, kernel: "QuantizedKernel", group_sizes: GroupSizes, runtime: Runtime) -> Outputs:
        parts = kernel.parts
        if group_sizes is not None and len(x) < len(group_sizes):  # Few tokens: decode only the experts that they use.
            used = jnp.argsort(group_sizes == 0)[: len(x)]
            parts, group_sizes = {name: part[used] for name, part in parts.items()}, group_sizes[used]
        matrix = decode(parts, self, len(kernel.shape) - 2, kernel.inputs, x.dtype)
        return multiply(x, matrix, group_sizes, runtime, runtime.float8)


class Packed(nnx.Param):
    """Part of a quantized kernel: a parameter that is always frozen."""


class QuantizedKernel(nnx.Module):
    """Stands in for a kernel, with an attribute for each part. It is sharded as that was, where whole blocks allow."""

    def __init__(self, linear: Linear, format: WeightFormat) -> None:
        *lead, self.inputs, self.outputs = linear.kernel.get_value().shape
        self.format, self.axes = format, linear.kernel.axes
        parts = format.parts(self.inputs, self.outputs)
        self.ranks = tuple((name, part.ndim) for name, part in parts.items())
        for name, part in parts.items():
            blocks, *within, outputs = part.shape
            if sharding := linear.runtime.weight_sharding((*lead, blocks, outputs), self.axes):
                sharding = sharding.update(spec=jax.P(*sharding.spec[:-1], *[None] * len(within), sharding.spec[-1]))
            setattr(self, name, Packed(jax.ShapeDtypeStruct((*lead, *part.shape), part.dtype, sharding=sharding)))

    @property
    def parts(self) -> Parts:
        return {name: getattr(self, name).get_value() for name, _ in self.ranks}

    @property
    def shape(self) -> tuple[int, ...]:
        name, rank = self.ranks[0]
        return (*self.parts[name].shape[:-rank], self.inputs, self.outputs)

    def encode(self, kernel: Kernel) -> None:
        encoder = _encoder(self.format, tuple((name, part.sharding) for name, part in self.parts.items()))
        for name, part in jax.block_until_ready(encoder(kernel)).items():
            getattr(self, name).set_value(part)

    def dequantize(self, dtype: DTypeLike) -> Kernel:
        return decode(self.parts, self.format, len(self.shape) - 2, self.inputs, dtype)


def decode(parts: Parts, format: WeightFormat, depth: int, inputs: int, dtype: DTypeLike) -> Kernel:
    """Of parts that lead with `depth` axes, for layers or experts."""
    decoder: Callable[[Parts], Array] = format.decode
    for _ in range(depth):
        decoder = jax.vmap(decoder)
    return decoder(parts)[..., :inputs, :].astype(dtype)


@functools.cache
def _encoder(format: WeightFormat, shardings: tuple[tuple[str, jax.NamedSharding | None], ...]) -> Callable[..., Parts]:
    def encode(kernel: Kernel) -> Parts:
        # A layer at a time, since the search for codes takes many times a matrix's memory.
        return jax.lax.map(encode, kernel) if kernel.ndim > 2 else format.encode(kernel.astype(jnp.float32))

    return jax.jit(encode, out_shardings=dict(shardings))
