"""Reading a Hugging Face model, from a folder or from the Hub."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import numpy as np
from huggingface_hub import errors
from safetensors import SafetensorError, safe_open

WEIGHTS = "model.safetensors"
INDEX = "model.safetensors.index.json"
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a safetensors file. Indexing it reads only that part."""

    path: Path
    name: str
    shape: tuple[int, ...]
    dtype: str

    def __getitem__(self, index: tuple[slice, ...]) -> np.ndarray:
        if self.dtype not in ("F64", "F32", "F16", "BF16"):
            raise ValueError(f"{self.path}: {self.name} is stored as {self.dtype}; use an unquantized checkpoint")
        # Mapped pages count as our memory until the file is closed, so it is opened for each part.
        with _open(self.path) as file:
            return file.get_slice(self.name)[index] if index else file.get_tensor(self.name)


@dataclass(frozen=True)
class Source:
    """A model's files. Those on the Hub are downloaded when they are asked for."""

    name_or_path: str | os.PathLike[str]
    revision: str | None = None
    token: str | bool | None = field(default=None, repr=False)
    cache_dir: str | os.PathLike[str] | None = None

    def __str__(self) -> str:
        return os.fspath(self.name_or_path)

    @property
    def folder(self) -> Path | None:
        path = Path(self.name_or_path).expanduser()
        if path.is_file():
            raise NotADirectoryError(f"{self} is a file: name the model's folder, which holds config.json")
        return path if path.is_dir() else None

    def find(self, filename: str) -> Path | None:
        if folder := self.folder:
            return folder / filename if (folder / filename).is_file() else None
        options: dict[str, Any] = {"revision": self.revision, "token": self.token, "cache_dir": self.cache_dir}
        try:
            return Path(hub.hf_hub_download(str(self), filename, **options))
        except errors.LocalEntryNotFoundError as error:
            if hub.try_to_load_from_cache(str(self), filename, options["cache_dir"], self.revision):
                return None  # offline, and the cache knows that the model has no such file
            raise OSError(f"{self} is not a folder, and its {filename} can't be had from the Hub: {error}") from error
        except errors.EntryNotFoundError:
            return None
        except errors.HFValidationError as error:
            raise FileNotFoundError(f"There is no model folder {self}") from error
        except errors.HfHubHTTPError as error:
            raise OSError(
                f"{self} is not a folder, and the Hub refused it: check the name and the revision, "
                f"and set loader.token for a private or gated model ({str(error).splitlines()[0]})"
            ) from error

    def json(self, filename: str) -> dict[str, Any] | None:
        if (path := self.find(filename)) is None:
            return None
        try:
            values = json.loads(path.read_bytes())
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
        if not isinstance(values, dict):
            raise ValueError(f"{path} must hold a JSON object")
        return values

    def config(self) -> dict[str, Any]:
        if (values := self.json("config.json")) is None:
            raise FileNotFoundError(f"{self} has no config.json, so it is not a Hugging Face model")
        return values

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
        elif any(map(self._has, _PICKLES)):
            raise ValueError(
                f"{self} has only pickled weights, which can run code when read. "
                "If you trust them, load them with transformers and call save_pretrained to get safetensors."
            )
        else:
            raise FileNotFoundError(f"{self} has no {WEIGHTS}; to start from random weights, set from_scratch")

    def _has(self, filename: str) -> bool:
        if self.folder:
            return self.find(filename) is not None
        return hub.file_exists(str(self), filename, revision=self.revision, token=self.token)


@contextmanager
def _open(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "numpy") as file:
            yield file
    except SafetensorError as error:
        raise OSError(f"{path} is cut short or damaged; download or copy it again ({error})") from error
