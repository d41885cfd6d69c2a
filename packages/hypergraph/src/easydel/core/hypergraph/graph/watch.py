"""Printing a node's output while a task runs."""

import dataclasses

import jax
import numpy as np

from ..arguments import selects
from .nodes import Scope
from .tasks import Task


@dataclasses.dataclass
class Watch:
    """A request of `HyperGraph.print_forward_output`."""

    name: str
    every: int
    total: int | None
    tags: tuple[str, ...]
    train_only: bool
    first_process_only: bool
    seen: int = 0

    def applies_to(self, task: Task) -> bool:
        return (task.train or not self.train_only) and selects(task.tags, f"{','.join(self.tags)}/{self.name}")

    def show(self, scope: Scope) -> None:
        self.seen += 1
        if self.seen % self.every or (self.total is not None and self.seen // self.every > self.total):
            return
        value = scope[self.name]
        if jax.process_index() == 0 or not self.first_process_only:
            with np.printoptions(threshold=64, precision=6):
                print(f"step {scope.clock[2]} {self.name}: {jax.device_get(value)}", flush=True)
