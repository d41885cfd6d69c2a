"""The tensors of a Hugging Face model."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np
from safetensors import SafetensorError, safe_open

from easydel.infra.factory.hub import ModelFiles

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
FLOAT8 = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E5M2": jnp.float8_e5m2, "F8_E8M0": jnp.float8_e8m0fnu}


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file. Indexing it reads only that part."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        if self.dtype not in ("F64", "F32", "F16", "BF16"):
            raise ValueError(f"{self.path}: {self.name} is stored as {self.dtype}, with no scales that we can read")
        # Mapped pages count as our memory until the file is closed, so it is opened for each part.
        with _open(self.path) as file:
            return file.get_slice(self.name)[index] if index else file.get_tensor(self.name)

    def raw(self) -> np.ndarray:
        """All of it, in whatever type it has."""
        if self.dtype not in FLOAT8:
            with _open(self.path) as file:
                return file.get_tensor(self.name)
        with self.path.open("rb") as file:  # safetensors can't give NumPy these types
            start, _ = json.loads(file.read(int.from_bytes(file.read(8), "little")))[self.name]["data_offsets"]
            return np.fromfile(file, FLOAT8[self.dtype], math.prod(self.shape), offset=start).reshape(self.shape)


class Source(ModelFiles):
    """A model's files, with its weights."""

    def tensors(self) -> dict[str, StoredTensor]:
        """The checkpoint's tensors by name. It reads only the files' headers."""
        tensors = {}
        for path in self._weight_files():
            with _open(path) as file:
                for name in file.keys():  # noqa: SIM118
                    view = file.get_slice(name)
                    tensors[name] = StoredTensor(path, name, tuple(view.get_shape()), view.get_dtype())
        return tensors

    def _weight_files(self) -> Iterator[Path]:
        if single := self.find(WEIGHTS):
            yield single
        elif index := self.json(INDEX):
            for name in sorted(set(index.get("weight_map", {}).values())):
                if Path(name).name != name or (path := self.find(name)) is None:
                    raise FileNotFoundError(f"{self} lacks the file {name}, which its {INDEX} lists")
                yield path
        elif any(map(self.has, _PICKLES)):
            raise ValueError(
                f"{self} has only pickled weights, which can run code when read. "
                "If you trust them, load them with transformers and call save_pretrained to get safetensors."
            )
        else:
            where = "" if self.folder else " on the Hub or, offline, in its cache"
            raise FileNotFoundError(f"{self} has no {WEIGHTS}{where}; to start from random weights, set from_scratch")


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except SafetensorError as error:
        raise OSError(f"{path} is cut short or damaged; download or copy it again ({error})") from error
