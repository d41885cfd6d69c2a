"""Filling a declared model: each device's part of a weight is read from the checkpoint, or drawn at random."""

import functools
import logging
import math
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from ..params import to_device
from ..quant import PublishedFormat, QuantizedKernel, WeightFormat
from ..stack import Stack
from .packed import Tensor, covers, covers_tensor, indexable, is_packed, is_quantizable, unquantized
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


def separate_layers(model: NamedWeights, format: WeightFormat | None) -> None:
    """Lets the layers of a declared model share a run only if `format` covers the same projections in them."""
    if not isinstance(format, PublishedFormat):
        return
    table, weights = model.weight_table, list(filter(is_quantizable, entries(model)))
    for stack in [part for _, part in nnx.iter_modules(model) if isinstance(part, Stack)]:
        own = {id(part) for _, part in nnx.iter_modules(stack)}
        skipped: list[set[str]] = [set() for _ in range(len(stack))]
        for entry in (entry for entry in weights if id(entry.owner) in own):
            for position, name in entry.tensors():
                if not covers_tensor(format, name, table):
                    skipped[entry.indices[0][position[0]]].add(entry.template)
        if any(skipped[layer] != skipped[span[0]] for span in stack.spans for layer in span):
            stack.separate(list(map(frozenset, skipped)))
            declare(model)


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
    tensors: Mapping[str, Tensor] | None = stored
    if stored and stored_as:
        tensors = unquantized(stored, stored_as, weights, table, model.runtime.param_dtype)
    found = {} if tensors is None else _match(weights, tensors, table, type(model).__name__, warn)
    stays_packed, widened = bool(stored) and held_as is stored_as, []

    def tensor(entry: Entry, name: str) -> Any:
        return indexable(found[name]) if name in found else _random(entry, seed, model.config.initializer_range, name)

    # A weight is on the host and on its devices for a moment, so the largest go first, while there is room.
    for entry in sorted(weights, key=lambda entry: -entry.variable.get_value().size):
        declared, packed = entry.variable.get_value(), [is_packed(found.get(name)) for _, name in entry.tensors()]
        if stored_as and (linear := entry.linear) and not linear.is_head and all(packed):
            kernel = _assemble_packed(entry, QuantizedKernel(linear, stored_as), found)
            if stays_packed:
                linear.quantized, linear.kernel = kernel, None
                continue
            widen = jax.jit(QuantizedKernel.dequantize, static_argnums=1, out_shardings=declared.sharding)
            entry.variable.set_value(jax.block_until_ready(widen(kernel, declared.dtype)))
        else:
            widened += [entry.template.replace("{}", "*")] * (stays_packed and any(packed) and is_quantizable(entry))
            entry.variable.set_value(_assemble(entry, functools.partial(tensor, entry)))
        quantize(entry, None if stays_packed else held_as, table)
    if widened:
        logger.warning("Widened, since only some of their layers or experts are quantized: %s", _some(widened))


def quantize(entry: Entry, format: WeightFormat | None, table: WeightTable) -> None:
    """Replaces the weight, or its shape in an abstract model, if it is a kernel that `format` covers."""
    if format and (linear := entry.linear) and covers(format, entry, table):
        quantized = QuantizedKernel(linear, format)
        if isinstance(kernel := linear.kernel.get_value(), jax.Array):
            quantized.encode(kernel)
        linear.quantized, linear.kernel = quantized, None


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
    weights: list[Entry], stored: Mapping[str, Tensor], table: WeightTable, architecture: str, warn: bool
) -> dict[str, Tensor]:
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


def _check_tied(copy: Tensor, original: Tensor) -> None:
    if copy is original:
        return
    blocks = (block for _, block in _blocks(tuple(slice(0, size) for size in copy.shape)))
    one, other = indexable(copy), indexable(original)
    if one.shape != other.shape or not all(np.array_equal(one[block], other[block]) for block in blocks):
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
    shards = _Shards(entry.variable.get_value())
    for position, name in entry.tensors():
        shards.write(position, tensor_named(name), entry.transposed)
    return shards.array()


def _assemble_packed(entry: Entry, kernel: QuantizedKernel, found: Mapping[str, Any]) -> QuantizedKernel:
    shards = {part: _Shards(declared) for part, declared in kernel.parts.items()}
    for position, name in entry.tensors():
        parts = found[name].parts()
        for part, declared in kernel.parts.items():
            if (has := parts[part].shape) != (shape := declared.shape[len(position) :]):
                raise ValueError(
                    f"{found[name].path}: {part} of {name} has shape {has}, but config.json implies {shape}"
                )
            shards[part].write(position, parts[part])
    for part in kernel.parts:
        getattr(kernel, part).set_value(shards.pop(part).array())
    return kernel


class _Shards:
    """This process's parts of an array, while they are put together on the host."""

    def __init__(self, declared: Any) -> None:
        self.shape, self.sharding = shape, sharding = declared.shape, declared.sharding
        indices = sharding.addressable_devices_indices_map(shape) if sharding else {None: (slice(None),) * len(shape)}
        self.places = {
            device: tuple(range(n)[s] for n, s in zip(shape, index, strict=True)) for device, index in indices.items()
        }
        self.shards = {place: np.empty(list(map(len, place)), declared.dtype) for place in set(self.places.values())}

    def write(self, position: tuple[int, ...], tensor: Any, transposed: bool = False) -> None:
        """`tensor` belongs at `position` along the leading axes."""
        for place, shard in self.shards.items():
            if all(i in span for i, span in zip(position, place, strict=False)):
                within: Any = tuple(i - span.start for i, span in zip(position, place, strict=False))
                index = tuple(slice(span.start, span.stop) for span in place[len(position) :])
                _copy(tensor, index, shard[*within, ...], transposed)

    def array(self) -> jax.Array:
        parts = jax.block_until_ready([to_device(self.shards[place], device) for device, place in self.places.items()])
        return jax.make_array_from_single_device_arrays(self.shape, self.sharding, parts) if self.sharding else parts[0]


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
