"""What the formats of published checkpoints share: other tools write them, and we only read them."""

import re
from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import jax
import numpy as np
from jax.typing import DTypeLike

from easydel.infra.factory.hub import Json

from .format import WeightFormat

Arrays = Mapping[str, np.ndarray]
Shapes = dict[str, jax.ShapeDtypeStruct]


class Stored(Protocol):
    """A tensor that has not been read yet."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    def raw(self) -> np.ndarray: ...


class UnsupportedError(ValueError):
    """Names the setting of a known `quant_method` that we can't read."""


@dataclass(frozen=True)
class PublishedFormat(WeightFormat):
    """Its parts are [blocks, values of a block, outputs], for blocks of `block_size` inputs.

    Tools disagree on what their lists of skipped modules mean, so the tensors tell which projections are quantized.
    `covers` only foretells it, for a model that is declared without them.
    """

    roles: ClassVar[Mapping[str, str]]
    """The role of each tensor, by its name. `{weight}` is the unquantized tensor's, and `{module}` its module's.

    A checkpoint holds a matrix in the format if it has "codes" and "scales" for it.
    """
    keeps_layout: ClassVar[bool] = False
    """Whether its tensors are transposed where the unquantized one is [inputs, outputs]."""

    only: str = ""  # Both are regular expressions that are sought in a module's name.
    skipped: str = ""

    def covers(self, name: str, *spellings: str) -> bool:
        """The lists may know the tensor by any of its other `spellings`."""
        names = {one.removesuffix(".weight") for one in (name, *spellings)}
        skipped = self.skipped and any(re.search(self.skipped, one) for one in names)
        return not skipped and any(re.search(self.only, one) for one in names)

    @abstractmethod
    def sizes(self, tensors: Mapping[str, Stored]) -> tuple[int, ...]:
        """The inputs and outputs that these tensors stand for, after the number of experts if they hold several."""

    @abstractmethod
    def unpack(self, tensors: Arrays, inputs: int, outputs: int) -> Arrays:
        """The parts of one matrix, from its tensors by role."""

    def shapes(self, inputs: int, outputs: int, **parts: tuple[int, DTypeLike]) -> Shapes:
        """From each part's number of values in a block, and their type."""
        blocks = -(-inputs // self.block_size)
        return {name: jax.ShapeDtypeStruct((blocks, size, outputs), dtype) for name, (size, dtype) in parts.items()}

    def for_each_block(self, values: np.ndarray, inputs: int) -> np.ndarray:
        """[blocks, 1, outputs], from a row for each block or one for all."""
        return (values.repeat(-(-inputs // self.block_size), 0) if len(values) == 1 else values)[:, None]


def in_blocks(rows: np.ndarray, size: int) -> np.ndarray:
    """[blocks, size, outputs]. Zeros complete the last block."""
    if missing := -len(rows) % size:
        rows = np.pad(rows, ((0, missing), (0, 0)))
    return rows.reshape(-1, size, rows.shape[1])


def setting(config: Json, key: str, *allowed: Any) -> Any:
    """One of `allowed`, the first of which is the default."""
    if (value := config.get(key)) is None:
        return allowed[0]
    if (plain := value.lower() if isinstance(value, str) else value) not in allowed:
        raise UnsupportedError(f"{key} {value!r}")
    return plain


def block_size(key: str, value: Any, multiple: int = 1) -> int:
    if not isinstance(value, int) or not 0 < value <= 2**20 or value % multiple:
        raise UnsupportedError(f"{key} {value!r}")
    return value


def any_of(patterns: Iterable[str]) -> str:
    joined = "|".join(f"(?:{pattern})" for pattern in patterns)
    re.compile(joined)
    return joined


def modules(names: Iterable[str] | None) -> str:
    """A pattern for the modules that transformers' lists name, and for all within them."""
    return rf"(?<![^.])(?:{joined})(?![^.])" if (joined := any_of(names or ())) else ""
