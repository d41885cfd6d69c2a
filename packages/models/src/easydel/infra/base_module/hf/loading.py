"""Filling a declared model: each device's part of a weight is read from the checkpoint, or drawn at random."""

import functools
import logging
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np

from ..linear import Linear
from ..params import to_device
from ..quant import QuantizedKernel, WeightFormat
from .source import StoredTensor
from .table import Entry, NamedWeights, WeightTable, entries, matches

logger = logging.getLogger(__name__)

_BLOCK = 1 << 21  # values read at a time
_TILE = 64  # rows transposed at a time, which stay in the processor's cache


def declare(model: NamedWeights) -> None:
    """Tells each weight its sharding and whether it is a task head's, and each projection its name in a checkpoint."""
    heads = model.weight_table.heads
    for entry in entries(model):
        declared = entry.variable.get_value()
        sharding = model.runtime.weight_sharding(declared.shape, entry.variable.axes)
        entry.variable.set_value(jax.ShapeDtypeStruct(declared.shape, declared.dtype, sharding=sharding))
        entry.variable.set_metadata(head=matches(heads, entry.template))
        if linear := entry.linear:
            linear.hf_name, linear.hf_indices = entry.template.removesuffix(".weight"), entry.indices


def fill(
    model: NamedWeights,
    stored: Mapping[str, StoredTensor] | None,
    seed: int,
    held_as: WeightFormat | None = None,
    stored_as: WeightFormat | None = None,
    warn: bool = True,
) -> None:
    """Gives every weight its value: from `stored`, or else at random. Each kernel is quantized as it lands."""
    table, weights = model.weight_table, list(entries(model))
    packed, stored = ({}, stored) if not (stored and stored_as) else _read_packed(weights, stored, table, stored_as)
    plain = [entry for entry in weights if entry not in packed]
    found = {} if stored is None else _match(plain, stored, table, type(model).__name__, warn)

    def tensor(entry: Entry, name: str) -> Any:
        return found.get(name) or _random(entry, seed, model.config.initializer_range, name)

    # A weight is on the host and on its devices for a moment, so the largest go first, while there is room.
    for entry in sorted(weights, key=lambda entry: -entry.variable.get_value().size):
        declared = entry.variable.get_value()
        if entry not in packed:
            entry.variable.set_value(_assemble(entry, functools.partial(tensor, entry)))
        elif held_as is stored_as and (linear := entry.linear):
            linear.quantized, linear.kernel = packed[entry], None
            continue
        else:
            widen = jax.jit(QuantizedKernel.dequantize, static_argnums=1, out_shardings=declared.sharding)
            entry.variable.set_value(widen(packed.pop(entry), declared.dtype))
        quantize(entry, held_as)


def quantize(entry: Entry, format: WeightFormat | None) -> None:
    """Replaces the weight, or its shape in an abstract model, if it is a kernel that `format` covers."""
    if format and (linear := _covered(entry, format)):
        quantized = QuantizedKernel(linear, format)
        if isinstance(kernel := linear.kernel.get_value(), jax.Array):
            quantized.encode(kernel)
        linear.quantized, linear.kernel = quantized, None


def _covered(entry: Entry, format: WeightFormat) -> Linear | None:
    linear = entry.linear
    return linear if linear and not linear.is_head and all(format.covers(name) for _, name in entry.tensors()) else None


def _read_packed(
    weights: list[Entry], stored: Mapping[str, StoredTensor], table: WeightTable, format: WeightFormat
) -> tuple[dict[Entry, QuantizedKernel], dict[str, StoredTensor]]:
    """The kernels that a checkpoint holds in `format`, and its other tensors."""
    available, used = {table.key(name): tensor for name, tensor in stored.items()}, set()
    where = next(iter(stored.values())).path.parent

    def read(name: str) -> np.ndarray:
        if table.key(name) not in available:
            raise ValueError(f"{where} lacks {name}, which the quantization_config in its config.json implies")
        used.add(table.key(name))
        return available[table.key(name)].raw()

    kernels = {entry: QuantizedKernel(linear, format) for entry in weights if (linear := _covered(entry, format))}
    for entry, kernel in kernels.items():
        loaded = {name: format.load(name, read) for _, name in entry.tensors()}
        for part, declared in kernel.parts.items():
            for name, parts in loaded.items():
                if (has := parts[part].shape) != (shape := declared.shape[len(entry.indices) :]):
                    raise ValueError(f"{where}: {part} of {name} has shape {has}, but config.json implies {shape}")
            values = np.array([parts[part] for parts in loaded.values()], declared.dtype).reshape(declared.shape)
            getattr(kernel, part).set_value(place(values, declared.sharding))
    return kernels, {name: tensor for name, tensor in stored.items() if table.key(name) not in used}


def place(values: np.ndarray, sharding: jax.sharding.Sharding | None, abstract: bool = False) -> Any:
    """Puts values that every process has on the devices."""
    if abstract:
        return jax.ShapeDtypeStruct(values.shape, values.dtype, sharding=sharding)
    if sharding is None:
        return to_device(values, None)
    indices = sharding.addressable_devices_indices_map(values.shape)
    parts = [to_device(values[index], device) for device, index in indices.items()]
    return jax.make_array_from_single_device_arrays(values.shape, sharding, parts)


def _match(
    weights: list[Entry], stored: Mapping[str, StoredTensor], table: WeightTable, architecture: str, warn: bool
) -> dict[str, StoredTensor]:
    """The stored tensor for each name that the model needs, new heads aside. Anything amiss is an error."""
    shapes = {name: e.stored_shape(e.variable.get_value().shape) for e in weights for _, name in e.tensors()}
    needed = set(map(table.key, shapes))
    available = {table.key(name): tensor for name, tensor in stored.items()}
    for copy, original in ((table.key(copy), table.key(original)) for copy, original in table.tied.items()):
        if copy in available and copy not in needed and original in needed:
            tensor = available.pop(copy)
            if not matches(table.droppable, copy) or original not in available:
                _check_tied(tensor, available.setdefault(original, tensor))

    found, missing, new = {}, [], []
    for name, shape in shapes.items():
        match = available.pop(table.key(name), None)
        if match is not None and match.shape == shape:
            found[name] = match
        elif matches(table.heads, name):
            new.append(name)
        elif match is None:
            missing.append(name)
        else:
            raise ValueError(f"{match.path}: {name} has shape {match.shape}, but config.json implies {shape}")
    where = next(iter(stored.values())).path.parent if stored else "The checkpoint"
    if missing:
        raise ValueError(f"{where} lacks weights that {architecture} needs: {_some(missing)}")
    unused = [t.name for key, t in available.items() if not matches(table.droppable, key)]
    if unused := [name for name in unused if not matches(table.droppable, name)]:
        raise ValueError(f"{where} has weights that {architecture} with this config.json doesn't use: {_some(unused)}")
    if new and warn:
        logger.warning("Newly initialised, so train the model before you use it: %s", ", ".join(new))
    return found


def _check_tied(copy: StoredTensor, original: StoredTensor) -> None:
    blocks = (block for _, block in _blocks(tuple(slice(0, size) for size in copy.shape)))
    if copy is not original and (
        copy.shape != original.shape or not all(np.array_equal(copy[block], original[block]) for block in blocks)
    ):
        raise ValueError(
            f"{copy.path}: {copy.name} differs from {original.name}, though config.json ties them; "
            "set tie_word_embeddings to false"
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _random(entry: Entry, seed: int, default_std: float, name: str) -> np.ndarray:
    """A tensor's first value. It depends on the seed and the name alone, so every mesh starts alike."""
    shape, init = entry.stored_shape(entry.variable.get_value().shape), entry.variable.init
    if callable(init):
        return init(shape)
    if init in ("zeros", "ones"):
        return np.full(shape, init == "ones", np.float32)
    values = np.random.default_rng([seed, zlib.crc32(name.encode())]).standard_normal(shape, np.float32)
    values *= default_std if init == "normal" else init
    return values


def _assemble(entry: Entry, tensor_named: Callable[[str], Any]) -> jax.Array:
    declared = entry.variable.get_value()
    shape, sharding, depth = declared.shape, declared.sharding, len(entry.indices)
    indices = sharding.addressable_devices_indices_map(shape) if sharding else {None: (slice(None),) * len(shape)}
    places = {
        device: tuple(range(n)[s] for n, s in zip(shape, index, strict=True)) for device, index in indices.items()
    }
    shards = {place: np.empty([len(span) for span in place], declared.dtype) for place in set(places.values())}
    for position, name in entry.tensors():
        tensor = tensor_named(name)
        for place, shard in shards.items():
            if all(i in span for i, span in zip(position, place, strict=False)):
                within: Any = tuple(i - span.start for i, span in zip(position, place, strict=False))
                target = shard[*within, ...]
                _copy(tensor, tuple(slice(span.start, span.stop) for span in place[depth:]), target, entry.transposed)
        del tensor
    parts = jax.block_until_ready([to_device(shards[place], device) for device, place in places.items()])
    return jax.make_array_from_single_device_arrays(shape, sharding, parts) if sharding else parts[0]


def _copy(tensor: Any, index: tuple[slice, ...], target: np.ndarray, transposed: bool) -> None:
    if transposed:
        index, target = (*index[:-2], index[-1], index[-2]), target.swapaxes(-1, -2)
    if not index:
        target[...] = tensor[()]
        return
    for start, block in _blocks(index):
        values = tensor[block].astype(target.dtype, copy=False)
        rows = target[start : start + len(values)]
        for row in range(0, len(values), _TILE):
            rows[row : row + _TILE] = values[row : row + _TILE]


def _blocks(index: tuple[slice, ...]) -> Iterator[tuple[int, tuple[slice, ...]]]:
    """Splits a region along its first axis; yields each block's offset in the region, and its index."""
    rows, *rest = index
    step = max(1, _BLOCK // math.prod(part.stop - part.start for part in rest))
    for start in range(rows.start, rows.stop, step):
        yield start - rows.start, (slice(start, min(start + step, rows.stop)), *rest)
