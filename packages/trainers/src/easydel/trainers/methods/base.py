"""What a training method is: a kind of batch, and the losses that it takes on one."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Generic, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp

from easydel.core.hypergraph import HyperGraph
from easydel.infra.elarge_model import Settings
from easydel.infra.factory.hub import Json
from easydel.trainers.data import Split
from easydel.trainers.job import Job

SettingsType = TypeVar("SettingsType")
Model = TypeVar("Model")
Batch = Mapping[str, Any]
Term = tuple[jax.Array, jax.Array]
"""A sum and the count that divides it. Counts add up over micro-batches and devices before they divide."""


class Terms(NamedTuple):
    """One micro-batch's losses and metrics, by name, and an expert model's balancing loss."""

    values: dict[str, Term]
    balance: jax.Array | None = None


class Method(ABC, Generic[SettingsType, Model]):
    """A loss on one kind of batch. Packing, accumulation, evaluation, resume and export come from the loop.

    It is given the `MethodSettings` that name it. One that is registered in the entry-point group `easydel.methods`
    is given the `trainer` section as a dict, and names its own `kind`. So is one that is passed to `train`, unless it
    derives from `Method[S, ...]` for some `MethodSettings` S.
    """

    kind: str = "tokens"
    """The kind of batch that the data is turned into."""
    guide: ClassVar[str | None] = None
    """The config section of a frozen second model, if the method consults one."""
    dropout: ClassVar[bool] = True
    """Whether the model's own dropout is on. Methods that compare log-probabilities switch it off."""
    metrics: tuple[str, ...] = ()
    """The names of the terms that are only reported."""

    def __init__(self, settings: SettingsType, kind: str | None = None) -> None:
        self.settings = settings
        if kind:
            self.kind = kind

    @property
    def weights(self) -> dict[str, float]:
        """The names of the terms that make up the loss, with their weights."""
        return {"objective": 1.0}

    @property
    def needs_guide(self) -> bool:
        return self.guide is not None

    def setting(self: "Method[Json, Model]", key: str, default: float) -> float:
        """From settings that are a dict, a key whose default differs from method to method."""
        return default if self.settings[key] is None else self.settings[key]

    def look_up_model(self, settings: Settings) -> None:
        """Called first, by `plan` and `eval` too, to read what the loss needs of the model's small files."""

    def arranged(self, split: Split) -> Split:
        """The training data, for a method that goes through it in a way of its own."""
        return split

    def before_loading(self, job: Job[Self]) -> None:
        """Called before any weights load, to fetch or refuse what only a real run needs. `plan` doesn't call it."""

    def add_host_nodes(self, graph: HyperGraph, job: Job[Self]) -> str:
        """Adds any nodes between the data and the model, and names the node whose output is the batch."""
        return "data"

    def consult(self, guide: Model, batch: Batch) -> Any:
        """What the frozen model says about a batch. It reaches `terms` with no gradient."""
        return None

    @abstractmethod
    def terms(self, model: Model, batch: Batch, guidance: Any) -> Terms:
        """Every term named in `weights` and `metrics`. Counts must depend on the batch alone."""


def over_rows(values: jax.Array, valid: jax.Array) -> Term:
    """The term that averages one value per row, leaving out the rows that only pad a batch."""
    return jnp.where(valid > 0, values, 0).astype(jnp.float32).sum(), valid.sum()


def wins(margin: jax.Array) -> jax.Array:
    """1 where a margin is positive. A tie, as between a model and its own copy, is a coin toss and counts half."""
    return (jnp.sign(margin) + 1) / 2
