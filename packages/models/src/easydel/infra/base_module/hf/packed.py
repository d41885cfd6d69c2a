"""A quantized checkpoint, seen as the unquantized one: each tensor has the name and shape that it would have there."""

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ..quant.format import WeightFormat, decode
from ..quant.published import Arrays, PublishedFormat
from .source import StoredTensor
from .table import Entry, WeightTable

# We quantize neither activations nor the cache, so their scales have no use.
_OF_ACTIVATIONS = re.compile(r"[._](input|output|activation|[qkv]|kv)_(scale|zero_point)$")


@dataclass(frozen=True)
class PackedTensor:
    """It is held in `format`, by `members`: their keys are roles if it is a `PublishedFormat`, and otherwise names."""

    name: str
    shape: tuple[int, ...]
    transposed: bool  # `shape` ends in [outputs, inputs]
    dtype: Any  # that it widens to
    format: WeightFormat
    members: tuple[tuple[str, StoredTensor], ...]

    @property
    def path(self) -> Path:
        return self.members[0][1].path

    def parts(self) -> Arrays:
        tensors = {key: tensor.raw() for key, tensor in self.members}
        if not isinstance(format := self.format, PublishedFormat):
            return format.load(self.name, tensors.__getitem__)
        *experts, inputs, outputs = _swapped(self.shape, self.transposed)
        if format.keeps_layout and not self.transposed:
            tensors = {role: one.mT if one.ndim == len(self.shape) else one for role, one in tensors.items()}

        def unpack(index: Any) -> Arrays:
            own = {role: tensor[*index, ...] if tensor.ndim else tensor for role, tensor in tensors.items()}
            parts = format.unpack(own, inputs, outputs)
            for name, wanted in format.parts(inputs, outputs).items():
                if (has := parts[name]).shape != wanted.shape or has.dtype != wanted.dtype:
                    raise ValueError(f"its {name} come to {has.dtype} {has.shape}, not {wanted.dtype} {wanted.shape}")
            return parts

        with _fitting(self.path, self.name):
            return _stacked([unpack((index,)) for index in range(*experts)]) if experts else unpack(())

    def raw(self) -> np.ndarray:
        """All of it, widened."""
        inputs = _swapped(self.shape, self.transposed)[-2]
        kernel = np.asarray(_decode(dict(self.parts()), self.format, len(self.shape) - 2, inputs, self.dtype))
        return np.ascontiguousarray(kernel.mT) if self.transposed else kernel


@dataclass(frozen=True)
class JoinedExperts:
    """One tensor of all experts, which the tool that quantized it took apart."""

    name: str
    transposed: bool
    experts: tuple[tuple[PackedTensor | StoredTensor, ...], ...]  # each one's runs of outputs, as [outputs, inputs]

    @property
    def path(self) -> Path:
        return self.experts[0][0].path

    @property
    def shape(self) -> tuple[int, ...]:
        outputs, inputs = self.experts[0][0].shape
        return _swapped((len(self.experts), inputs, outputs * len(self.experts[0])), self.transposed)

    def parts(self) -> Arrays:
        def joined(name: str, pieces: Sequence[Arrays]) -> np.ndarray:
            first, *others = (piece[name] for piece in pieces)
            if first.shape[-1] > 1:
                return np.concatenate([first, *others], -1)
            if not all(np.array_equal(first, other) for other in others):  # All outputs share it.
                raise ValueError(f"{self.path}: the halves of {self.name} differ in their {name}; set widen")
            return first

        experts = ([piece.parts() for piece in pieces if isinstance(piece, PackedTensor)] for pieces in self.experts)
        return _stacked([{name: joined(name, pieces) for name in pieces[0]} for pieces in experts])

    def raw(self) -> np.ndarray:
        whole = np.stack([np.concatenate([indexable(piece)[:, :] for piece in pieces]) for pieces in self.experts])
        return whole if self.transposed else whole.mT


Tensor = StoredTensor | PackedTensor | JoinedExperts


def is_packed(tensor: Tensor | None) -> bool:
    if isinstance(tensor, JoinedExperts):
        return all(is_packed(piece) for pieces in tensor.experts for piece in pieces)
    return isinstance(tensor, PackedTensor)


def indexable(tensor: Tensor) -> StoredTensor | np.ndarray:
    return tensor if isinstance(tensor, StoredTensor) else tensor.raw()


def unquantized(
    stored: Mapping[str, StoredTensor], format: WeightFormat, weights: Sequence[Entry], table: WeightTable, dtype: Any
) -> dict[str, Tensor]:
    """`weights` are those of the model that is to be filled."""
    needed = {table.key(name): entry for entry in weights for _, name in entry.tensors()}
    if isinstance(format, PublishedFormat):
        upright = {key for key, entry in needed.items() if entry.linear and not entry.transposed}
        packed = [
            _published(name, members, format, table.key(name) not in upright, dtype)
            for name, members in _by_roles(stored, format.roles)
        ]
    else:
        packed = list(_covered(stored, format, weights, table, dtype))
    taken = {tensor for one in packed for _, tensor in one.members}
    biases = {one.name.removesuffix("weight") + "bias" for one in packed}
    tensors: dict[str, Tensor] = {one.name: one for one in packed}
    for name, tensor in stored.items():
        # AutoGPTQ gives every projection a bias, of zeros if it had none.
        useless = table.key(name) not in needed and (
            _OF_ACTIVATIONS.search(name) or (name in biases and not tensor.raw().any())
        )
        if tensor not in taken and not useless:
            tensors[name] = tensor
    return _with_experts_joined(tensors, weights, table)


def _by_roles(
    stored: Mapping[str, StoredTensor], roles: Mapping[str, str]
) -> Iterator[tuple[str, dict[str, StoredTensor]]]:
    """Each quantized tensor's name, and the tensors that hold it."""
    for template in (template for template, role in roles.items() if role == "scales"):
        ending, restored = template.format(weight="", module=""), ".weight" * ("{module}" in template)
        for name in (found.removesuffix(ending) + restored for found in stored if found.endswith(ending)):
            names = {key.format(weight=name, module=name.removesuffix(".weight")): role for key, role in roles.items()}
            if "codes" in (members := {role: stored[key] for key, role in names.items() if key in stored}):
                yield name, members


def _published(
    name: str, members: dict[str, StoredTensor], format: PublishedFormat, transposed: bool, dtype: Any
) -> PackedTensor:
    with _fitting(members["codes"].path, name):
        shape = _swapped(format.sizes(members), transposed or format.keeps_layout)
    return PackedTensor(name, shape, transposed, dtype, format, tuple(members.items()))


def _covered(
    stored: Mapping[str, StoredTensor], format: WeightFormat, weights: Sequence[Entry], table: WeightTable, dtype: Any
) -> Iterator[PackedTensor]:
    """Only its `load` knows which tensors such a format reads."""
    available = {table.key(name): tensor for name, tensor in stored.items()}

    def read(members: dict[str, StoredTensor], name: str) -> np.ndarray:
        if table.key(name) not in available:
            where = next(iter(stored.values())).path.parent
            raise ValueError(f"{where} lacks {name}, which the quantization_config in its config.json implies")
        return members.setdefault(name, available[table.key(name)]).raw()

    for entry in (entry for entry in weights if covers(format, entry, table)):
        shape = entry.stored_shape(entry.variable.get_value().shape)
        for _, name in entry.tensors():
            members: dict[str, StoredTensor] = {}
            format.load(name, functools.partial(read, members))
            yield PackedTensor(name, shape, entry.transposed, dtype, format, tuple(members.items()))


def covers(format: WeightFormat, entry: Entry, table: WeightTable) -> bool:
    return is_quantizable(entry) and all(covers_tensor(format, name, table) for _, name in entry.tensors())


def covers_tensor(format: WeightFormat, name: str, table: WeightTable) -> bool:
    if not isinstance(format, PublishedFormat) or (module := table.module(name)) == name:
        return format.covers(name)
    # Tools list the modules of the model as they had loaded it, whose names vary with their version of transformers.
    return format.covers(name, module, f"model.{name}")


def is_quantizable(entry: Entry) -> bool:
    return entry.linear is not None and not entry.linear.is_head


def _with_experts_joined(tensors: dict[str, Tensor], weights: Sequence[Entry], table: WeightTable) -> dict[str, Tensor]:
    """Most tools quantize only linear modules, so they make one of each expert's gate, up and down."""
    names = {table.key(name): name for name in tensors}
    for entry in weights:
        # Experts with biases are gpt-oss's, whose gate and up are not halves.
        if not (linear := entry.linear) or not linear.groups or linear.bias is not None:
            continue
        for _, name in entry.tensors() if len(entry.stored_shape(entry.variable.shape)) > 2 else ():
            block, _, role = name.removesuffix(".weight").rpartition(".")
            roles = ("gate_proj", "up_proj") if role == "gate_up_proj" else (role,)
            keys = [[table.key(f"{block}.{index}.{one}.weight") for one in roles] for index in range(linear.groups)]
            shapes = {tensors[names[key]].shape if key in names else () for row in keys for key in row}
            if list(map(len, shapes)) == [2]:  # All are there, and are matrices of one shape.
                experts: Any = tuple(tuple(tensors.pop(names[key]) for key in row) for row in keys)
                tensors[name] = JoinedExperts(name, entry.transposed, experts)
    return tensors


@contextmanager
def _fitting(path: Path, name: str) -> Iterator[None]:
    try:
        yield
    except (IndexError, KeyError, TypeError, ValueError, ZeroDivisionError) as error:
        cause = f"it lacks its {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"{path}: {name} is not as the quantization_config in config.json says: {cause}") from error


_decode = jax.jit(decode, static_argnums=(1, 2, 3, 4))


def _stacked(experts: Sequence[Arrays]) -> Arrays:
    return {name: np.stack([parts[name] for parts in experts]) for name in experts[0]}


def _swapped(shape: tuple[int, ...], swap: bool) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2]) if swap else shape
