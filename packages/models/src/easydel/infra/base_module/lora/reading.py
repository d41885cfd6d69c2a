"""Loading a PEFT folder. All of it is checked against the model's shapes before the model is changed."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from easydel.infra.factory.hub import BadFileError, Json

from ..hf.loading import place
from ..hf.source import Source, StoredTensor
from ..hf.table import Entry, NamedWeights, entries
from .factors import Pair, attach, refuse_second, refuse_tied, replace_weight
from .peft_config import CONFIG, PREFIX, WEIGHTS, PeftConfig
from .projections import Projection, is_abstract, is_task_head, projections
from .vocabulary import StoredVocabulary

_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")


def load_adapter(model: NamedWeights, name_or_path: str | os.PathLike[str], **hub_options: Any) -> None:
    """Gives `model` the LoRA adapter in a folder or on the Hub. `hub_options` are revision, token and cache_dir."""
    StoredAdapter(model, AdapterSource(name_or_path, **hub_options)).install()


def adapter_vocabulary(model: NamedWeights, name_or_path: str | os.PathLike[str], **hub_options: Any) -> int | None:
    """The number of tokens that `model` would have with this adapter, or None if that stays. It reads no values."""
    source = AdapterSource(name_or_path, **hub_options)
    with source.named_in_errors():
        return StoredVocabulary(model, PeftConfig.parse(source.config()), source.by_module()).size


class AdapterSource(Source):
    def by_module(self) -> dict[str, StoredTensor]:
        return {name.removeprefix(PREFIX): tensor for name, tensor in self.tensors().items()}

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except BadFileError:
            raise
        except ValueError as error:
            raise ValueError(f"Can't load the adapter {self}: {error}") from error

    def config(self) -> Json:
        if (values := self.json(CONFIG)) is None:
            inside = (
                f"; did you mean {self.folder / 'adapter'}?" if self.folder and self.find(f"adapter/{CONFIG}") else ""
            )
            raise FileNotFoundError(f"{self} has no {CONFIG}, so it is not a PEFT adapter{inside}")
        return values

    def _weight_files(self) -> Iterator[Path]:
        if path := self.find(WEIGHTS):
            yield path
        elif self.has("adapter_model.bin"):
            raise ValueError(
                "its weights are pickled, and could run code when read. "
                "If you trust them, load them with PEFT and call save_pretrained to get safetensors."
            )
        else:
            raise FileNotFoundError(f"{self} has no {WEIGHTS}")


class StoredAdapter:
    """An adapter that fits `model`, which needs no weights until `install`."""

    def __init__(self, model: NamedWeights, source: AdapterSource) -> None:
        self.model, self.source = model, source
        self.table = model.weight_table
        with source.named_in_errors():
            self.config = PeftConfig.parse(source.config())
            self.vocabulary = StoredVocabulary(model, self.config, source.by_module())
            stored = self.vocabulary.rest
            self.pairs = list(self._pairs(stored))
            self.whole = self._whole({name: t for name, t in stored.items() if not _FACTOR.fullmatch(name)})
            if all(is_task_head(projection.linear) for projection, _ in self.pairs):
                raise ValueError(f"{WEIGHTS} holds no LoRA factors for the body of the model")

    def key(self, name: str) -> str:
        """What a module's names in all versions of transformers have in common."""
        return self.table.key(self.table.module(name))

    def task_heads(self) -> dict[str, StoredTensor]:
        """By their names in a checkpoint, which therefore need not have them."""
        heads = ((entry, tensors) for entry, tensors in self.whole if entry.variable.head)
        return {name: t for entry, tensors in heads for (_, name), t in zip(entry.tensors(), tensors, strict=True)}

    def install(self) -> None:
        refuse_second(self.model)
        abstract, replacements = is_abstract(self.model), []
        for entry, tensors in self.whole:
            old = entry.variable.get_value()
            values = np.stack([_read(tensor) for tensor in tensors])
            values = (values.swapaxes(-1, -2) if entry.transposed else values).reshape(old.shape).astype(old.dtype)
            new = place(values, self.model.runtime.weight_sharding(old.shape, entry.variable.axes), abstract)
            if entry.variable.head or self.config.saves(tensors[0].name):
                replacements.append((entry, new))
            # Any other tensor is a copy of a base weight, perhaps in 16 bits.
            elif not abstract and not jnp.allclose(new, old, rtol=2**-7, atol=1e-6):
                raise ValueError(f"{self.source} was trained on another base model: its {tensors[0].name} differs")
        with self.source.named_in_errors():
            self.vocabulary.install()
        attach(self.model, [item for item in self.pairs if not is_task_head(item[0].linear)], self.config.lora_dropout)
        for entry, new in replacements:
            replace_weight(self.model, entry, new)
        for projection, (a, b, scale) in self.pairs:
            if is_task_head(projection.linear) and not abstract:  # it is trained and saved whole
                kernel = projection.linear.kernel
                kernel.set_value((kernel[...] + scale * (b @ a).T).astype(kernel.dtype))

    def _pairs(self, stored: Mapping[str, StoredTensor]) -> Iterator[tuple[Projection, Pair]]:
        factors: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
        for name, tensor in stored.items():
            if match := _FACTOR.fullmatch(name):
                factors[match[1]][match[2]] = tensor
        single, blocks = {}, defaultdict(list)
        for projection in projections(self.model):
            if projection.linear.groups:
                blocks[self.key(projection.block)].append(projection)
            if not projection.packed:
                single[self.key(projection.name)] = projection

        for module, both in factors.items():
            if len(both) < 2 or any(len(tensor.shape) != 2 for tensor in both.values()):
                raise ValueError(f"{module} must have the two matrices lora_A and lora_B")
            a, b, block = _read(both["A"]), _read(both["B"]), module.replace(".base_layer", "")
            if self.key(block) in blocks:
                yield from self._experts(block, block != module, blocks[self.key(block)], a, b)
            elif target := single.get(self.key(module)):
                inputs, outputs = target.sizes
                if (head := self.vocabulary.tables.head) and head.linear is target.linear:
                    outputs = self.vocabulary.size or outputs
                if (a.shape[1], *b.shape) != (inputs, outputs, len(a)):
                    raise ValueError(_misfit(module, a, b))
                if target.linear.adaptable:
                    yield target, Pair(a, b, self.config.scale(module, len(a)))
            else:
                refuse_tied(self.model, module)
                raise ValueError(f"{module} is not a linear layer that {type(self.model).__name__} can adapt")

    def _experts(
        self, block: str, inner: bool, members: list[Projection], a: np.ndarray, b: np.ndarray
    ) -> Iterator[tuple[Projection, Pair]]:
        """Splits the pair that PEFT keeps for one tensor of all experts: their gate and up, or their down."""
        count, stored = members[0].linear.groups or 1, (a, b)
        if self.model.weight_table.swaps_factors and len(a) == b.shape[1] and not len(a) % count:
            a, b = b.reshape(len(b), -1, count).T.reshape(-1, len(b)), a.reshape(count, -1, a.shape[1]).T
            b = b.reshape(len(b), -1)
        # Without a gate both tensors may have one shape. If the down is adapted, it is the outer one.
        down = not inner and any(name.endswith("down_proj") for name in self.config.target_parameters)
        for tensor in sorted({member.tensor for member in members}, key=lambda name: (name == "down_proj") != down):
            targets = sorted((member for member in members if member.tensor == tensor), key=lambda one: one.role)
            parts, rank, (inputs, outputs) = len(targets) // count, len(a) // count, targets[0].sizes
            if (a.shape, b.shape) == ((count * rank, inputs), (parts * outputs, rank * count)):
                scale = self.config.scale(f"{block}.{tensor}", rank)
                a, b = a.reshape(count, rank, inputs), b.reshape(parts, outputs, rank, count)
                halves = slice(rank // 2), slice(rank // 2, rank)
                # A gate and an up that were joined have their own halves of the rank again.
                apart = parts == 2 and all(
                    b[i, :, halves[i]].any() and not b[i, :, halves[1 - i]].any() for i in (0, 1)
                )
                for index, target in enumerate(targets):
                    part, expert = divmod(index, count)
                    own = halves[part] if apart else slice(rank)
                    yield target, Pair(a[expert, own], b[part, :, own, expert], scale)
                return
        raise ValueError(_misfit(block, *stored))

    def _whole(self, stored: Mapping[str, StoredTensor]) -> list[tuple[Entry, list[StoredTensor]]]:
        """The weights that the adapter holds whole, each with its tensors in the order of its layers."""
        left = {self.key(name.replace(".base_layer.", ".")): tensor for name, tensor in stored.items()}
        found = []
        for entry in entries(self.model):
            names = [self.key(name) for _, name in entry.tensors()]
            if entry.variable is None or not all(name in left for name in names):
                continue
            tensors, shape = [left.pop(name) for name in names], entry.stored_shape(entry.variable.shape)
            if misfit := next((tensor for tensor in tensors if tensor.shape != shape), None):
                cure = "set num_labels to match" if entry.variable.head else "is this its base model?"
                raise ValueError(f"{misfit.name} has shape {misfit.shape}, but the model's has {shape}; {cure}")
            found.append((entry, tensors))
        for name in left:
            refuse_tied(self.model, name.removesuffix(".weight"))
            raise ValueError(
                f"{type(self.model).__name__} has no place for {left[name].name}. Is the task right? An adapter can "
                "hold LoRA factors for linear layers, and whole unquantized modules if it has them for every layer."
            )
        return found


def _read(tensor: StoredTensor) -> np.ndarray:
    return tensor[()].astype(np.float32)


def _misfit(module: str, a: np.ndarray, b: np.ndarray) -> str:
    return f"factors of shapes {a.shape} and {b.shape} don't fit {module}; is this its base model?"
