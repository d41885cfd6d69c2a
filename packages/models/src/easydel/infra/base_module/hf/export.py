"""Writing a model as a Hugging Face folder."""

import json
import operator
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec
from safetensors import SafetensorError
from safetensors.numpy import save_file

from ..linear import Linear
from .source import INDEX, WEIGHTS
from .table import entries


def export(model: Any, folder: Path, documents: Mapping[str, Any], max_shard_bytes: int) -> None:
    """Writes the weights and some JSON documents. All processes take part, and the first one writes.

    What the folder held is replaced only once every new file is whole.
    """
    shards = _shards(_tensors(model), max_shard_bytes)
    if jax.process_index() == 0:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".writing-", dir=folder) as staging:
            _write(Path(staging), shards, documents)
            written = {path.name for path in Path(staging).iterdir()}
            for name in sorted(written, key=lambda name: name.endswith(".json")):
                Path(staging, name).replace(folder / name)
        for stale in (folder / WEIGHTS, folder / INDEX, *folder.glob("model-?????-of-?????.safetensors")):
            if stale.name not in written:
                stale.unlink(missing_ok=True)
    else:
        for _ in shards:
            pass
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("export")


def _tensors(model: Any) -> Iterator[tuple[str, np.ndarray]]:
    for entry in entries(model, model.weight_table):
        if isinstance(entry.owner, Linear) and entry.attribute == "kernel":
            weight = entry.owner.merged()
        else:
            weight = entry.variable.get_value()
        read = _reader(weight)
        for position, name in entry.tensors():
            tensor = read(position)
            # safetensors writes an array's memory as it lies, whatever its strides.
            yield name, np.asarray(tensor.swapaxes(-1, -2) if entry.transposed else tensor, order="C")


def _reader(weight: Any) -> Callable[[tuple[int, ...]], np.ndarray]:
    """Brings the part of a weight at some leading indices to the host."""
    if weight.is_fully_addressable:
        # Through a second handle, as an array keeps its host copy for as long as it lives.
        parts = [shard.data for shard in weight.addressable_shards]
        host: Any = np.asarray(jax.make_array_from_single_device_arrays(weight.shape, weight.sharding, parts))
        return lambda position: host[*position, ...]
    gather = jax.jit(operator.getitem, out_shardings=NamedSharding(weight.sharding.mesh, PartitionSpec()))
    return lambda position: np.asarray(gather(weight, position))


def _shards(tensors: Iterable[tuple[str, np.ndarray]], limit: int) -> Iterator[dict[str, np.ndarray]]:
    shard: dict[str, np.ndarray] = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard


def _write(folder: Path, shards: Iterable[dict[str, np.ndarray]], documents: Mapping[str, Any]) -> None:
    contents, size = [], 0
    for number, shard in enumerate(shards):
        try:
            save_file(shard, folder / str(number), metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"Can't write the weights to {folder.parent}: {error}") from error
        contents.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    count = len(contents)
    files = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else [WEIGHTS]
    if count > 1:
        weight_map = {name: file for file, names in zip(files, contents, strict=True) for name in names}
        documents = {**documents, INDEX: {"metadata": {"total_size": size}, "weight_map": weight_map}}
    for name, values in documents.items():
        (folder / name).write_text(json.dumps(values, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    for number, file in enumerate(files):
        # safetensors creates files that only their owner can read.
        (folder / str(number)).replace(folder / file).chmod((folder / "config.json").stat().st_mode)
