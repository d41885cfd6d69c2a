"""What gives a prediction for each row."""

import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar

import jax
from tqdm import tqdm

from easydel.infra.base_module import EasyDeLBaseModule
from easydel.infra.base_module.text import RULES
from easydel.infra.base_module.tracing import on_mesh
from easydel.infra.elarge_model import Settings
from easydel.infra.factory import TaskType
from easydel.infra.factory.hub import Json
from easydel.trainers.data import Tokenizer
from easydel.trainers.data.kinds.base import Kind, Limits
from easydel.trainers.data.sources.readers import Row
from easydel.trainers.scoring.rows import Reading

AnyKind = TypeVar("AnyKind", bound=Kind)
T = TypeVar("T")

_BATCH_TOKENS = 2**14  # at most, unless eval.batch_size says otherwise


class Subject(NamedTuple):
    """A model, as far as it is known before its weights load."""

    settings: Settings
    tokenizer: Tokenizer
    task: TaskType
    hf_config: Json

    def kind(self, kind: type[AnyKind]) -> AnyKind:
        limits = Limits(self.settings.trainer.max_length, rules=self.settings.mixture.rules or RULES)
        return kind(self.tokenizer, limits, self.hf_config)

    @property
    def context(self) -> int | None:
        """The positions of its decoder, or of its only stack. T5's are relative, and have no limit."""
        sizes = self.hf_config.get("text_config") or self.hf_config
        if self.task in (TaskType.SEQUENCE_TO_SEQUENCE, TaskType.SPEECH_SEQUENCE_TO_SEQUENCE):
            return sizes.get("max_target_positions")
        return sizes.get("max_position_embeddings") or sizes.get("n_positions")

    def batch_size(self, reading: Reading, model: EasyDeLBaseModule | None = None) -> int:
        """Rows that run at once. Whole ones, for a forward pass of `model`, divide over its mesh."""
        size = self.settings.eval.batch_size or self.settings.esurge.max_num_seqs
        size = min(int(size), reading.kept)
        if model is None:
            return size
        if not self.settings.eval.batch_size:
            size = min(size, max(_BATCH_TOKENS // max(reading.longest, 1), 1))
        sizes = dict(model.mesh.shape) if model.mesh else {}
        shards = math.prod(sizes.get(axis, 1) for axis in model.runtime.mesh_axes("batch"))
        return -(-size // shards) * shards


class Answer(NamedTuple):
    """A broken row that is skipped has only its `problem`."""

    row: Row
    prediction: Any = None
    probability: float | list[float] | None = None
    prompt: str = ""
    reference: Any = None
    loss: float | None = None
    problem: str | None = None


class Predictor(ABC):
    """Making one checks every row, and needs no weights."""

    reading: Reading
    classes: list[str] | None = None

    @abstractmethod
    def answers(self, model: EasyDeLBaseModule, start: int = 0, spend: bool = False) -> Iterator[Answer]:
        """One for each row from `start` on, in order. With `spend`, the model may be of no use afterwards."""


def compiled_for(function: Callable[..., T]) -> Callable[..., T]:
    """`function(model, ...)` with dropout off, on the model's mesh. Every process gets the whole result, in NumPy."""

    @jax.jit
    def program(model: EasyDeLBaseModule, *arguments: Any) -> T:
        model.eval()  # on the trace's own copy
        with on_mesh(model.mesh):
            return jax.tree.map(model.runtime.constrain, function(model, *arguments))

    return lambda *arguments: jax.device_get(program(*arguments))


def progress(items: Iterable[T], label: str, total: int, done: int = 0, quiet: bool = False) -> Iterable[T]:
    """A bar on standard error. In a log it is drawn every ten seconds; a `quiet` one isn't, and leaves no trace."""
    on_terminal = sys.stderr.isatty()
    hidden = jax.process_index() > 0 or (quiet and not on_terminal)
    interval = 0.1 if on_terminal else 10
    return tqdm(items, label, total, leave=not quiet, mininterval=interval, disable=hidden, unit="row", initial=done)
