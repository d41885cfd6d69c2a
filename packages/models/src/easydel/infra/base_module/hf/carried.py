"""Tensors that a model doesn't use and that its export holds unchanged. They wait in their files, not in memory."""

import json
import math
import os
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
import numpy as np

from ..quant import WeightFormat
from .packed import Tensor, unquantized
from .source import FLOAT8, StoredTensor
from .table import NamedWeights, entries, matches

_DTYPES = {
    **{f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "FIU" for bits in (8, 16, 32, 64)},
    "BOOL": np.bool_,
    "BF16": jnp.bfloat16,
    **FLOAT8,
}


class _OpenFile:
    """A safetensors file that stays readable when it is deleted, or when another takes its name."""

    def __init__(self, path: Path) -> None:
        self._path, self._file = path, path.open("rb")
        weakref.finalize(self, self._file.close)
        self._header = json.loads(self._file.read(int.from_bytes(self._file.read(8), "little")))
        self._start, self.stamp = self._file.tell(), self._stamp()

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def _stamp(self) -> tuple[int, ...]:
        status = os.fstat(self._file.fileno())
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns

    def read(self, tensor: StoredTensor) -> np.ndarray:
        if self._stamp() != self.stamp:
            raise OSError(
                f"{self._path} has changed since the model was loaded, and the export needs its {tensor.name}"
            )
        if tensor.dtype not in _DTYPES:
            raise ValueError(f"{self._path}: {tensor.name} is stored as {tensor.dtype}, which can't be exported")
        self._file.seek(self._start + self._header[tensor.name]["data_offsets"][0])
        return np.fromfile(self._file, _DTYPES[tensor.dtype], math.prod(tensor.shape)).reshape(tensor.shape)


@dataclass(frozen=True)
class _HeldTensor(StoredTensor):
    file: _OpenFile

    def raw(self) -> np.ndarray:
        return self.file.read(self)


@dataclass(frozen=True)
class Carried:
    """Equal if they are in the same files, so that two loads of a model share compiled code."""

    tensors: tuple[Tensor, ...] = field(default=(), compare=False, repr=False)
    stamps: frozenset[tuple[int, ...]] = frozenset()


def set_aside(
    stored: Mapping[str, StoredTensor], model: NamedWeights, stored_as: WeightFormat | None
) -> tuple[dict[str, StoredTensor], Carried]:
    """The tensors that are for the model, and the others. An export is not quantized, so those are widened."""
    table = model.weight_table
    names = [name for name in stored if matches(table.carried, name)]
    if names:  # A pattern for a decoder's layer may also fit one of its tower's.
        own = tuple({table.key(name).removesuffix("weight") for entry in entries(model) for _, name in entry.tensors()})
        names = [name for name in names if not table.key(name).startswith(own)]
    files = {path: _OpenFile(path) for path in {stored[name].path for name in names}}
    held = {name: _HeldTensor(**vars(stored[name]), file=files[stored[name].path]) for name in names}
    tensors = unquantized(held, stored_as, [], table, model.runtime.param_dtype) if stored_as and held else held
    carried = Carried(tuple(tensors.values()), frozenset(file.stamp for file in files.values()))
    return {name: tensor for name, tensor in stored.items() if name not in held}, carried
