"""The two-way map between a model's weights and a checkpoint's tensors."""

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from flax import nnx

from easydel.infra.base_config import EasyDeLBaseConfig

from ..embed import Embed
from ..linear import Linear
from ..runtime import Runtime
from ..stack import Stack


@dataclass(frozen=True, kw_only=True)
class WeightTable:
    """The exceptions to one rule: a tensor is named by its attribute path, as in `model.layers.3.mlp.up_proj.weight`.

    A pattern is a regular expression that matches whole parts of a dotted name. In our own names `{}` stands for
    the index of a layer or an expert; renaming it away stores that axis within one tensor.
    """

    rename: Mapping[str, str] = field(default_factory=dict)
    """Our names to the checkpoint's, applied in order."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other spellings in checkpoints to the one that is written."""
    modules: Mapping[str, str] = field(default_factory=dict)
    """The checkpoint's names to those that transformers gives the loaded modules, which adapters go by."""
    prefix: str = "model"
    """The name of the base model, which checkpoints of the base model alone leave out."""
    untransposed: tuple[str, ...] = ()
    """Projections that the checkpoint stores as [inputs, outputs]."""
    tied: Mapping[str, str] = field(default_factory=dict)
    """Full names of tensors that a checkpoint may hold a second time, from the copy to the original."""
    droppable: tuple[str, ...] = ()
    """Tensors that may go unused."""
    carried: tuple[str, ...] = ()
    """Tensors that the model doesn't use, and that its export holds unchanged."""
    unadapted: tuple[str, ...] = ()
    """Modules that transformers builds and we don't, which PEFT must not give an adapter."""
    joins_experts: bool = False
    """Whether transformers joins a layer's experts in two tensors as it loads, and PEFT doesn't join their factors."""
    swaps_factors: bool = False
    """Whether PEFT takes the experts' inputs for their outputs, and so holds each factor in the other's place."""
    heads: tuple[str, ...] = ()
    """Task heads, which start from random values if the checkpoint has none of their shape."""

    def name(self, path: str) -> str:
        """The checkpoint's name for one of ours."""
        return _substitute(self.rename, path)

    def module(self, name: str) -> str:
        """The name in a loaded transformers model for one of the checkpoint's."""
        return _substitute(self.modules, name)

    def key(self, name: str) -> str:
        """What all spellings of a checkpoint's name have in common."""
        return _substitute(self.aliases, name).removeprefix(f"{self.prefix}.")


class NamedWeights(nnx.Module):
    """What loading, exporting and adapters need of a model."""

    config: EasyDeLBaseConfig
    runtime: Runtime
    replaced: dict[str, nnx.Variable]  # base weights that an adapter holds another value of, if there are any

    @property
    def weight_table(self) -> WeightTable:
        """A subclass may set this as a class attribute."""
        return WeightTable()


@dataclass(frozen=True)
class Entry:
    """One weight of a model and the tensors that hold it."""

    owner: nnx.Module
    attribute: str
    template: str
    indices: tuple[range, ...]
    transposed: bool

    @property
    def variable(self) -> Any:
        return getattr(self.owner, self.attribute)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its value, even if it is held quantized."""
        quantized = self.linear.quantized if self.linear else None
        return (self.variable if quantized is None else quantized).shape

    @property
    def linear(self) -> Linear | None:
        """The projection whose kernel this is."""
        return self.owner if isinstance(self.owner, Linear) and self.attribute == "kernel" else None

    def merged(self) -> Any:
        """Its value with any adapter folded in."""
        adaptable = self.owner if isinstance(self.owner, Embed) else self.linear
        return adaptable.merged() if adaptable else self.variable.get_value()

    def tensors(self) -> Iterator[tuple[tuple[int, ...], str]]:
        """Each tensor's position along the weight's leading axes, and its name."""
        for position in itertools.product(*(range(len(span)) for span in self.indices)):
            yield position, self.template.format(*(span[i] for span, i in zip(self.indices, position, strict=True)))

    def stored_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        shape = shape[len(self.indices) :]
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape


def entries(model: NamedWeights) -> Iterator[Entry]:
    """Every weight that belongs in a checkpoint. An adapter's don't."""
    table = model.weight_table
    for module, path, indices in _modules(model, "", ()):
        if isinstance(module, Linear):
            names = {"kernel": "weight"} | ({} if module.bias is None else {"bias": "bias"})
        else:
            names = {name: name for name, value in vars(module).items() if isinstance(value, nnx.Variable)}
        for attribute, name in names.items():
            template = table.name(path + name)
            is_kernel = isinstance(module, Linear) and attribute == "kernel"
            transposed = is_kernel and not matches(table.untransposed, template)
            yield Entry(module, attribute, template, indices[: template.count("{}")], transposed)


def matches(patterns: tuple[str, ...], name: str) -> bool:
    return any(re.search(_whole(pattern), name) for pattern in patterns)


def _substitute(rules: Mapping[str, str], name: str) -> str:
    for pattern, replacement in rules.items():
        name = re.sub(_whole(pattern), replacement, name)
    return ".".join(filter(None, name.split(".")))


def _whole(pattern: str) -> str:
    return rf"(?<![^.])(?:{pattern})(?![^.])"


def _modules(
    module: nnx.Module, path: str, indices: tuple[range, ...]
) -> Iterator[tuple[nnx.Module, str, tuple[range, ...]]]:
    if isinstance(module, Stack):
        for run, span in zip(module.runs, module.spans, strict=True):
            yield from _modules(run, path + "{}.", (*indices, span))
        return
    yield module, path, indices
    if isinstance(module, Linear | Embed):
        return
    for name, child in enumerate(module) if isinstance(module, nnx.List) else vars(module).items():
        if isinstance(child, Linear) and child.groups:
            yield from _modules(child, f"{path}{{}}.{name}.", (*indices, range(child.groups)))
        elif isinstance(child, nnx.Module):
            yield from _modules(child, f"{path}{name}.", indices)
