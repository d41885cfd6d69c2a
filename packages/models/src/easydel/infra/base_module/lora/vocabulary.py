"""Changing the embedding and the head: to what a PEFT folder holds of them, or by rows for new tokens."""

import copy
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from ..embed import Embed
from ..hf.export import reader
from ..hf.loading import place
from ..hf.source import StoredTensor
from ..hf.table import Entry, NamedWeights
from .factors import has_adapter, refuse_tied, replace_weight
from .peft_config import CONFIG, PeftConfig
from .projections import is_abstract
from .tokens import can_train_tokens, give_rows, table_shape, token_tables

ROWS = "token_adapter.trainable_tokens_delta"  # They replace the rows, whatever the name says.
_PART = re.compile(
    r"(?P<module>.+?)\.(?:(?P<base>original_module|(?:token_adapter\.)?base_layer)\.weight"
    rf"|(?P<trained>modules_to_save(?:\.default)?)\.weight|(?P<rows>{ROWS})|weight)"
)
_BLOCK = 4096  # rows compared at a time


@dataclass
class _Side:
    """The tensors of the embedding, or of the head."""

    module: str
    base: StoredTensor | None = None  # the frozen table that the adapter was trained on
    trained: StoredTensor | None = None
    rows: StoredTensor | None = None
    ids: list[int] = field(default_factory=list)

    @property
    def tables(self) -> list[StoredTensor]:
        return [tensor for tensor in (self.base, self.trained) if tensor]


class StoredVocabulary:
    """It takes the tensors that concern it, and leaves the others in `rest`. Only `install` reads their values."""

    def __init__(self, model: NamedWeights, config: PeftConfig, stored: Mapping[str, StoredTensor]) -> None:
        self.model, self.rest, self.tables = model, dict(stored), token_tables(model)
        self.size: int | None = None  # the number of tokens, if the adapter changes it
        self.sides: list[_Side] = []
        self.unties = False
        self.twins: list[StoredTensor] = []  # two copies of a tied base
        embedding, head, tied = self.tables
        if not embedding:
            return
        names = [embedding.template]
        if head or tied:
            names += [head.template] if head else list(model.weight_table.tied)[:1]
        for name in names:
            # PEFT then stores the trained table under the head's name too, without listing the head.
            follows = tied and config.ensure_weight_tying and any(side.trained for side in self.sides)
            self.sides.append(self._take(name, config, follows))
        if config.trainable_token_indices and not any(side.rows for side in self.sides):
            raise ValueError(f"{CONFIG} has trainable_token_indices, but there are no such rows of the tokens' table")
        if tied and len(self.sides) == 2:
            self._settle_tie(self.sides[0], self.sides[1], config.ensure_weight_tying)
        self._check_shapes(*table_shape(embedding))

    def _take(self, weight: str, config: PeftConfig, follows: bool) -> _Side:
        table = self.model.weight_table
        side = _Side(table.module(weight).removesuffix(".weight"))
        for name, tensor in list(self.rest.items()):
            part = _PART.fullmatch(name)
            if not part or table.key(table.module(part["module"])) != table.key(side.module):
                continue
            del self.rest[name]
            if part["rows"]:
                side.rows, side.ids = tensor, config.tokens_of(part["module"])
                if not can_train_tokens(self.model):
                    raise ValueError(f"trainable_token_indices is not supported for {type(self.model).__name__}")
            elif part["trained"] or (not part["base"] and (follows or config.saves(name))):
                side.trained = tensor
            else:
                side.base = tensor
        return side

    def _settle_tie(self, embedding: _Side, head: _Side, kept: bool) -> None:
        """PEFT trains a copy of each module in `modules_to_save`, which parts the two unless it is told otherwise."""
        self.twins = [embedding.base, head.base] if embedding.base and head.base else []
        embedding.base = head.base = embedding.base or head.base
        if (embedding.trained or head.trained) and (embedding.rows or head.rows):
            refuse_tied(self.model, head.module)
        if embedding.trained:
            self.unties = not kept
        else:
            self.unties = bool(head.trained or (head.rows and head.ids != embedding.ids))
        if not self.unties:
            del self.sides[1]
        elif not hasattr(self.model, "untie"):
            refuse_tied(self.model, head.module)

    def _check_shapes(self, count: int, width: int) -> None:
        tables = [tensor for side in self.sides for tensor in side.tables]
        highest = max((token for side in self.sides for token in side.ids), default=0)
        size = (*tables[0].shape, 0)[0] if tables else max(count, highest + 1)
        expected = [(tensor, (size or count, width)) for tensor in tables]
        for tensor, shape in expected + [(side.rows, (len(side.ids), width)) for side in self.sides if side.rows]:
            if tensor.shape != shape:
                raise ValueError(f"{tensor.name} has shape {tensor.shape}, not {shape}; is this its base model?")
        if highest >= size:
            raise ValueError(f"trainable_token_indices has the id {highest}, but there are {size} tokens")
        for side in self.sides:
            if not side.tables and len({token for token in side.ids if token >= count}) < size - count:
                raise ValueError(
                    f"it has {size} tokens and the base model {count}, but it lacks new rows of {side.module}; "
                    "save it with PEFT's save_embedding_layers=True"
                )
        self.size = None if size == count else size

    def install(self) -> None:
        """If it raises, the model is as it was."""
        embedding, head, _ = self.tables
        if not embedding:
            return
        model: Any = self.model
        abstract, shape = is_abstract(model), (self.size or table_shape(embedding)[0], table_shape(embedding)[1])
        if self.twins and not abstract and not np.array_equal(self.twins[0][()], self.twins[1][()]):
            raise ValueError(f"{' and '.join(twin.name for twin in self.twins)} differ, but the base model ties them")
        olds = zip(self.sides, (embedding, head or embedding), strict=False)
        bases = [None if abstract else self._base(side, entry) for side, entry in olds]
        if self.size:
            configure(model, vocab_size=self.size)
        if self.unties:
            configure(model, tie_word_embeddings=False)
            model.untie()

        def placed(entry: Entry, values: Any) -> Any:
            own, dtype = shape[:: -1 if entry.linear else 1], entry.variable.dtype
            sharding = model.runtime.weight_sharding(own, entry.variable.axes)
            if abstract:
                return place(np.broadcast_to(np.zeros((), dtype), own), sharding, abstract)
            return place(np.asarray(values.T if entry.linear else values, dtype, order="C"), sharding)

        for side, entry, base in zip(self.sides, token_tables(model).held, bases, strict=True):
            if base is not None or self.size:
                # Not trained, so checkpoints leave it out; but no base model has it, so the adapter must.
                setattr(entry.owner, entry.attribute, entry.variable.replace(placed(entry, base), rebased=True))
            elif self.unties and entry.linear:
                entry.variable.set_value(placed(entry, None if abstract else _host(embedding, model)))
            if side.trained:
                replace_weight(model, entry, placed(entry, None if abstract else side.trained[()]))
            if side.rows:
                last = {token: row for row, token in enumerate(side.ids)}
                give_rows(model, entry, list(last), side.rows[()].astype(np.float32)[list(last.values())])

    def _base(self, side: _Side, entry: Entry) -> np.ndarray | None:
        """The frozen table, if it is not the model's."""
        if not (side.base or self.size):
            return None
        old = _host(entry, self.model)
        if side.base:
            new = side.base[()]
            shared, changed = min(len(old), len(new)), 0
            for rows in (slice(start, min(start + _BLOCK, shared)) for start in range(0, shared, _BLOCK)):
                # Either may be in 16 bits.
                close = np.isclose(new[rows].astype(np.float32), old[rows].astype(np.float32), rtol=2**-7, atol=1e-6)
                changed += int((~close.all(1)).sum())
            # People set some rows by hand before they train, such as those of reserved tokens.
            if changed > shared // 2:
                raise ValueError(f"it was trained on another base model: its {side.base.name} differs")
            return new if changed or self.size else None
        assert self.size
        new = np.zeros((self.size, old.shape[1]), old.dtype)
        if side.trained:
            new[:] = side.trained[()]
        elif side.rows:
            new[side.ids] = side.rows[()]
        new[: len(old)] = old[: self.size]
        return new


def grow_vocabulary(model: NamedWeights, size: int) -> range:
    """Gives the embedding and the head at least `size` rows, and says which are new. Those are the mean of the old."""
    tables, name = token_tables(model), type(model).__name__
    if not tables.embedding:
        raise ValueError(f"{name} reads no text, so it takes no new tokens")
    if size <= (count := table_shape(tables.embedding)[0]):
        return range(0)
    if has_adapter(model):
        raise ValueError(f"The adapter was trained with {count} tokens, and can't take more: merge it, and start anew")
    if sum(isinstance(part, Embed) and "tokens" in str(path[-1]) for path, part in nnx.iter_modules(model)) > 1:
        raise ValueError(f"{name} has a second table of tokens, which can't grow: use tokens that it has reserved")
    for entry in tables.held:
        old, axis = entry.variable.get_value(), int(bool(entry.linear))

        def grown(table: jax.Array, axis: int = axis) -> jax.Array:
            mean = table.mean(axis, jnp.float32, keepdims=True).astype(table.dtype)
            return jnp.concatenate([table, mean.repeat(size - count, axis)], axis)

        shape = (*old.shape[:axis], size, *old.shape[axis + 1 :])
        sharding = model.runtime.weight_sharding(shape, entry.variable.axes)
        declared = jax.ShapeDtypeStruct(shape, old.dtype, sharding=sharding)
        new = jax.jit(grown, out_shardings=sharding)(old) if isinstance(old, jax.Array) else declared
        setattr(entry.owner, entry.attribute, entry.variable.replace(new, rebased=True))
    configure(model, vocab_size=size)
    return range(count, size)


def base_weight(model: NamedWeights, entry: Entry) -> Any:
    """The variable that `without_adapter` has for a table."""
    return vars(model).get("replaced", {}).get(entry.template, entry.variable)


def _host(entry: Entry, model: NamedWeights) -> np.ndarray:
    values = reader(base_weight(model, entry).get_value())(())
    return values.T if entry.linear else values


def configure(model: NamedWeights, **values: Any) -> None:
    """In a new config, since compiled code is known by the old one. A decoder's own may lie inside it."""
    config = model.config = copy.deepcopy(model.config)
    inner = getattr(config, "text_config", None)
    vars(inner or config).update(values)
    vars(config).update({key: value for key, value in values.items() if key in vars(config)})
