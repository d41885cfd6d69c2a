"""Writing a model as a Hugging Face folder."""

import errno
import functools
import json
import operator
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec
from safetensors import SafetensorError
from safetensors.numpy import save_file

from easydel.infra.factory.hub import Json

from ..staging import staged, write_files
from .carried import Carried
from .precision import Precision
from .source import INDEX, WEIGHTS
from .table import Entry, NamedWeights, entries

Shard = dict[str, np.ndarray]
Reader = Callable[[tuple[int, ...]], np.ndarray]


def export(
    model: NamedWeights, carried: Carried, folder: Path, files: Mapping[str, bytes], precision: Precision, limit: int
) -> None:
    """Writes the weights beside `files`, in shards of `limit` bytes, in place of any earlier ones."""
    stale = WEIGHTS, INDEX, "model-?????-of-?????.safetensors"
    write_folder(folder, _shards(_tensors(model, carried, precision), limit), files, WEIGHTS, stale)


def write_folder(
    folder: Path, shards: Iterable[Shard], files: Mapping[str, bytes], single: str, stale: Iterable[str] = ()
) -> None:
    """All processes take part, and the first one writes. `single` names the weights if there is one shard.

    What the folder held is replaced only once every new file is whole.
    """
    if jax.process_index() == 0:
        with staged(folder) as staging:
            written = _write(staging, shards, files, single)
        for path in {path for pattern in stale for path in folder.glob(pattern)} - {folder / name for name in written}:
            path.unlink()
    else:
        for _ in shards:
            pass
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("export")


def json_bytes(values: Json) -> bytes:
    return (json.dumps(values, indent=2, sort_keys=True) + "\n").encode()


def stored_tensors(entry: Entry, weight: jax.Array) -> Iterator[tuple[str, np.ndarray]]:
    """A value of `entry` as a checkpoint names it and lays it out."""
    return _laid_out(entry, reader(weight))


def merged_tensors(entry: Entry) -> Iterator[tuple[str, np.ndarray]]:
    """The same for its own value, with any adapter folded in."""
    return _laid_out(entry, _merged(entry))


def _laid_out(entry: Entry, read: Reader) -> Iterator[tuple[str, np.ndarray]]:
    for position, name in entry.tensors():
        tensor = read(position)
        # safetensors writes an array's memory as it lies, whatever its strides.
        yield name, np.asarray(tensor.swapaxes(-1, -2) if entry.transposed else tensor, order="C")


def reader(weight: Any) -> Reader:
    """Brings the part of a weight at some leading indices to the host."""
    if weight.is_fully_addressable:
        # Through a second handle, as an array keeps its host copy for as long as it lives.
        parts = [shard.data for shard in weight.addressable_shards]
        host: Any = np.asarray(jax.make_array_from_single_device_arrays(weight.shape, weight.sharding, parts))
        return lambda position: host[*position, ...]
    gather = jax.jit(operator.getitem, out_shardings=NamedSharding(weight.sharding.mesh, PartitionSpec()))
    return lambda position: np.asarray(gather(weight, position))


def _merged(entry: Entry) -> Reader:
    """Reads a weight with its adapter folded in. A quantized one is widened a layer at a time."""
    if (linear := entry.linear) is None or linear.quantized is None:
        return reader(entry.merged())
    depth = len(linear.quantized.shape) - 2 - bool(linear.groups)
    layer = functools.lru_cache(1)(lambda index: reader(linear.merged_at(index)))
    return lambda position: layer(position[:depth])(position[depth:])


def _tensors(model: NamedWeights, carried: Carried, precision: Precision) -> Iterator[tuple[str, np.ndarray]]:
    for entry in entries(model):
        for name, tensor in merged_tensors(entry):
            yield from precision.encode(entry, name, tensor)
    if jax.process_index() == 0:
        yield from ((tensor.name, tensor.raw()) for tensor in carried.tensors)


def _shards(tensors: Iterable[tuple[str, np.ndarray]], limit: int) -> Iterator[Shard]:
    shard: Shard = {}
    size = 0
    for name, tensor in tensors:
        if shard and size + tensor.nbytes > limit:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard


def _write(folder: Path, shards: Iterable[Shard], files: Mapping[str, bytes], single: str) -> list[str]:
    """Gives the names of the files."""
    contents, size = [], 0
    for number, shard in enumerate(shards):
        try:
            save_file(shard, folder / str(number), metadata={"format": "pt"})
        except SafetensorError as error:
            code = re.search(r"(?:os error|code:) (\d+)", str(error))  # The system's error is only in its text.
            cause = (int(code[1]), os.strerror(int(code[1]))) if code else (errno.EIO, str(error))
            raise OSError(*cause) from error
        contents.append(list(shard))
        size += sum(tensor.nbytes for tensor in shard.values())
        shard.clear()
    count = len(contents)
    weights = [f"model-{n + 1:05}-of-{count:05}.safetensors" for n in range(count)] if count > 1 else [single]
    if count > 1:
        weight_map = {name: file for file, names in zip(weights, contents, strict=True) for name in names}
        files = {**files, INDEX: json_bytes({"metadata": {"total_size": size}, "weight_map": weight_map})}
    write_files(folder, files)
    for number, file in enumerate(weights):
        # safetensors creates files that only their owner can read.
        (folder / str(number)).replace(folder / file).chmod((folder / next(iter(files))).stat().st_mode)
    return [*weights, *files]
