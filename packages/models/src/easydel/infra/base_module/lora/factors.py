"""LoRA (Hu et al., 2021): a trained low-rank update beside each frozen kernel."""

import math
import re
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from ..dropout import Dropout
from ..hf.loading import place
from ..hf.table import Entry, NamedWeights, entries
from ..linear import GroupSizes, Inputs, Kernel, Linear, Outputs, multiply
from ..params import Buffer, is_frozen
from ..quant.format import Packed
from .projections import Projection, is_abstract, is_task_head, kernel_of, linears, projections, suffixes
from .tokens import checked_tokens, token_tables, train_tokens

Model = TypeVar("Model", bound=NamedWeights)
IN_USE = nnx.All(nnx.Param, nnx.Not(nnx.PathContains("replaced")))  # not those kept for `without_adapter` alone


class Pair(NamedTuple):
    """One projection's update, `scale * b @ a`, laid out as PEFT stores it."""

    a: np.ndarray  # [rank, inputs]
    b: np.ndarray  # [outputs, rank]
    scale: float


class LoRA(nnx.Module):
    """`dropout(x) @ (scale * a).T @ b`, stacked like the kernel, with float32 factors whatever the kernel is.

    Both factors have a row per rank: on a CPU, the gradient of a tall `a` would take three times as long.
    `scale` has a value for each layer, expert and row. It is 0 where a layer of the stack has no adapter,
    or one of a lower rank, so those places add nothing and get no gradient.
    """

    def __init__(
        self, linear: Linear, pairs: dict[tuple[int, ...], Pair], rank: int, dropout: float, abstract: bool
    ) -> None:
        *lead, inputs, outputs = kernel_of(linear).shape
        *lead_axes, input_axis, output_axis = kernel_of(linear).axes
        a, b, scale = (np.zeros((*lead, rank, width), np.float32) for width in (inputs, outputs, 1))
        for position, pair in () if abstract else pairs.items():
            rows: Any = (*position, slice(len(pair.a)))
            a[rows], b[rows], scale[rows] = pair.a, pair.b.T, pair.scale

        def variable(cls: type, values: np.ndarray, axis: str | None) -> Any:
            axes = (*lead_axes, None, axis)
            placed = place(values, linear.runtime.weight_sharding(values.shape, axes), abstract)
            return cls(placed, axes=axes, kind="matrix", stacked=len(lead), head=False, in_adapter=True)

        self.runtime = linear.runtime
        self.a = variable(nnx.Param, a, input_axis)
        self.b = variable(nnx.Param, b, output_axis)
        self.scale = variable(Buffer, scale, None)
        self.dropout = Dropout(dropout)

    def __call__(self, x: Inputs, group_sizes: GroupSizes = None) -> Outputs:
        return multiply(self.narrow(x, group_sizes), self.b[...].astype(x.dtype), group_sizes, self.runtime)

    def narrow(self, x: Inputs, group_sizes: GroupSizes = None) -> Float[Array, "*rows rank"]:
        """The `rank` values that `b` multiplies."""
        return multiply(self.dropout(x), (self.scale[...] * self.a[...]).mT.astype(x.dtype), group_sizes, self.runtime)

    def delta(self) -> Kernel:
        return jnp.matmul((self.scale[...] * self.a[...]).mT, self.b[...], precision="highest")


def add_lora(
    model: NamedWeights,
    *,
    rank: int = 8,
    alpha: float = 16.0,
    dropout: float = 0.0,
    target_modules: str | Sequence[str] | None = None,
    seed: int = 0,
    trainable_tokens: Iterable[int] | None = None,
    modules_to_save: Sequence[str] | None = None,
    use_rslora: bool = False,
) -> None:
    """Gives `model` a new adapter, which changes no output until it is trained.

    `target_modules` is PEFT's: a list of endings of module names, or a regular expression for whole names.
    The default is every linear layer but the head. A task head, such as a classifier's, is trained whole.
    So are the rows of the ids `trainable_tokens`, in the embedding and in the head, and the modules whose names end
    in one of `modules_to_save`, which then get no factors. `use_rslora` divides `alpha` by the rank's square root.
    """
    if not isinstance(rank, int) or rank < 1 or not 0 < alpha < math.inf:
        raise ValueError(f"LoRA needs a whole rank of at least 1 and a positive alpha, not {rank!r} and {alpha!r}")
    abstract, tokens = is_abstract(model), checked_tokens(model, () if trainable_tokens is None else trainable_tokens)

    def first_values(projection: Projection) -> Pair:
        # As PEFT draws them, but from the seed and the name alone, so that every mesh starts alike.
        inputs, outputs = projection.sizes
        a, b = (np.broadcast_to(np.float32(0), shape) for shape in ((rank, inputs), (outputs, rank)))
        if not abstract:
            random = np.random.default_rng([seed, zlib.crc32(projection.name.encode()), *projection.position])
            a = (random.uniform(-1, 1, a.shape) / inputs**0.5).astype(np.float32)
        return Pair(a, b, alpha / (rank**0.5 if use_rslora else rank))

    whole = _saved_whole(model, [modules_to_save] if isinstance(modules_to_save, str) else modules_to_save or ())
    saved = {entry.linear for entry in whole}
    if not (targets := [target for target in _targets(model, target_modules) if target.linear not in saved]):
        raise ValueError("modules_to_save holds every layer of target_modules, which leaves LoRA none to adapt")
    attach(model, [(target, first_values(target)) for target in targets], dropout)
    for entry in whole:
        value = entry.variable.get_value()
        replace_weight(model, entry, value if abstract else jnp.copy(value))  # A step donates what it trains.
    train_tokens(model, tokens)


def refuse_second(model: nnx.Module) -> None:
    if has_adapter(model):
        raise ValueError("The model already has an adapter: train that one, or merge it with save_pretrained first")


def attach(model: NamedWeights, pairs: Iterable[tuple[Projection, Pair]], dropout: float) -> None:
    """Stacks the pairs into the model's `Linear`s, and makes its task heads part of the adapter."""
    refuse_second(model)
    stacks: dict[Linear, dict[tuple[int, ...], Pair]] = defaultdict(dict)
    for projection, pair in pairs:
        stacks[projection.linear][projection.position] = pair
    rank, abstract = max(len(pair.a) for stack in stacks.values() for pair in stack.values()), is_abstract(model)
    training = any(isinstance(part, Dropout) and not part.deterministic for _, part in nnx.iter_modules(model))
    for linear, stack in stacks.items():
        linear.adapter = LoRA(linear, stack, rank, dropout, abstract)
    set_adapter_dropout(model, training)
    for entry in entries(model):
        if entry.variable is not None and entry.variable.head:
            entry.variable.set_metadata(in_adapter=True)


def replace_weight(model: NamedWeights, entry: Entry, value: Any) -> None:
    """Makes a whole weight part of the adapter. Unless it is a task head, `without_adapter` brings the old one back."""
    if not entry.variable.head:
        model.replaced = nnx.data(vars(model).get("replaced", {}) | {_label(entry): entry.variable})
    setattr(entry.owner, entry.attribute, entry.variable.replace(value, in_adapter=True))


def has_adapter(model: nnx.Module) -> bool:
    return any(linear.adapter is not None for _, linear in linears(model))


def is_quantized(model: nnx.Module) -> bool:
    """Whether some of its weights are packed, so that only an adapter can change what they compute."""
    return any(linear.quantized is not None for _, linear in linears(model))


def in_adapter(path: Any, variable: Any) -> bool:
    return isinstance(variable, nnx.Variable) and variable.get_metadata().get("in_adapter", False)


def trainable_filter(model: nnx.Module) -> nnx.filterlib.Filter:
    """Selects the adapter's factors and the weights that it holds whole; with no adapter, all that can be trained."""
    return nnx.All(nnx.Param, in_adapter if has_adapter(model) else nnx.Not(Packed), nnx.Not(is_frozen))


def without_adapter(model: Model) -> Model:
    """The base model in evaluation mode, on the same arrays. It leaves `model` as it is, and works under `jit`."""
    view = jax.tree.map(lambda array: array, model)
    for _, linear in list(linears(view)):
        linear.adapter = None
    for entry in token_tables(view).held:
        cast(Any, entry.owner).rows = None
    if replaced := vars(view).get("replaced"):
        view.replaced = {}
        for entry in list(entries(view)):
            setattr(entry.owner, entry.attribute, replaced.get(_label(entry), entry.variable))
    view.eval()
    return view


def set_adapter_dropout(model: nnx.Module, on: bool) -> None:
    """Switches the adapter's dropout alone, until the next `train()` or `eval()`. It works under `jit`."""
    for _, linear in linears(model):
        if linear.adapter is not None:
            linear.adapter.dropout.deterministic = not on


def refuse_tied(model: NamedWeights, name: str) -> None:
    """Raises if `name` ends the name of a module whose weight the model holds once for two uses."""
    table = model.weight_table
    own = {table.key(entry.template) for entry in entries(model)}
    for copy, original in table.tied.items():
        sides = [side.removesuffix(".weight") for side in (copy, original)]
        if table.key(copy) not in own and any(table.key(name) in suffixes(table.key(side)) for side in sides):
            raise ValueError(
                f"An adapter can't change {name}: {' and '.join(sides)} are tied, so a merged model could not hold "
                "the change to one of them. Leave it out, or start from a checkpoint with tie_word_embeddings false."
            )


def _label(entry: Entry) -> str:
    return next(entry.tensors())[1]


def _saved_whole(model: NamedWeights, wanted: Sequence[str]) -> list[Entry]:
    """The weights of these modules, task heads aside. A tied head stands for the embedding, and stays tied to it."""
    table, weights = model.weight_table, list(entries(model))
    embedding, _, tied = token_tables(model)
    chosen: list[Entry] = []

    def holds(module: str, name: str) -> bool:
        return any(f".{module}." in f".{spelling}" for spelling in (name, table.module(name)))

    for module in wanted:
        if len(table.tied) > 1:
            refuse_tied(model, module)
        found = [entry for entry in weights if any(holds(module, name) for _, name in entry.tensors())]
        found += [embedding] if embedding and tied and any(holds(module, name) for name in table.tied) else []
        if not found:
            known = sorted({table.module(_label(entry)).split(".")[-2:][0] for entry in weights})
            raise ValueError(f"modules_to_save {module!r} names no module; this model has {', '.join(known)}")
        for entry in found:
            if entry.variable is None:
                raise ValueError(f"modules_to_save {module!r}: {_label(entry)} is quantized, and so can't be trained")
            if entry.linear and entry.linear.groups:
                raise ValueError(f"modules_to_save {module!r} holds experts; adapt those with target_modules")
        chosen += found
    for name in (name for entry in chosen if entry.indices for _, name in entry.tensors()):
        if not any(holds(module, name) for module in wanted):
            raise ValueError(f"modules_to_save must name a module in every layer or in none, and leaves out {name}")
    return [entry for entry in dict.fromkeys(chosen) if not entry.variable.head]


def _targets(model: NamedWeights, wanted: str | Sequence[str] | None) -> list[Projection]:
    candidates = [p for p in projections(model) if p.linear.adaptable and not is_task_head(p.linear)]
    if wanted is None or wanted in ("all-linear", ["all-linear"], ("all-linear",)):
        return [projection for projection in candidates if not projection.linear.is_head]
    if not wanted:
        raise ValueError("target_modules is empty; leave it out to adapt every linear layer but the head")
    try:
        pattern = re.compile(wanted) if isinstance(wanted, str) else None
    except re.error as error:
        raise ValueError(f"target_modules {wanted!r} is not a regular expression ({error}); give a list") from error
    endings = [wanted] if isinstance(wanted, str) else wanted

    def selects(ending: str, *names: str) -> bool:
        return any(f".{name}".endswith(f".{ending}") or (pattern and pattern.fullmatch(name)) for name in names)

    for copy in (name.removesuffix(".weight") for name in model.weight_table.tied):
        if any(selects(ending, copy, model.weight_table.module(copy)) for ending in endings):
            refuse_tied(model, copy)
    joins = model.weight_table.joins_experts  # Then one list serves for both layouts of a checkpoint.
    named = {c: (c.name, c.stored_name, *[c.joined_name] * bool(joins and c.linear.groups)) for c in candidates}
    found = {ending: [c for c in candidates if selects(ending, *named[c])] for ending in endings}
    if unknown := [ending for ending in endings if not found[ending]]:
        known = ", ".join(sorted({suffixes(candidate.name)[0] for candidate in candidates}))
        raise ValueError(f"target_modules {', '.join(unknown)} names no linear layer to adapt; this model has {known}")
    chosen = list(dict.fromkeys(projection for selected in found.values() for projection in selected))
    halves = {c.role: suffixes(c.name)[0] for c in candidates if c.linear.groups and c.role in ("gate_proj", "up_proj")}
    if 0 < len(halves.keys() & {c.role for c in chosen if c.linear.groups}) < len(halves):
        raise ValueError(
            f"target_modules must have both {' and '.join(halves.values())} of the experts, or neither: "
            "transformers holds them as one tensor, so PEFT could not load the adapter"
        )
    return chosen
