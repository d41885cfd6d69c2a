"""The engine inside a training run, where it borrows the weights between two steps."""

import contextlib
from collections.abc import Iterator
from typing import Any

from easydel.infra.base_module import GenerativeModule

from .engine import eSurge


class TrainingEngine(eSurge):
    """Outside `reading` it holds neither weights nor a cache. The model's generation config doesn't shape its samples.

    Its mesh may span processes. Each then runs the same scheduler, so all must make the same `generate` calls, one in
    each `reading` and with seeds.
    """

    _trains = True

    def __init__(self, model: GenerativeModule, **options: Any) -> None:
        super().__init__(model, precompile=False, **options)
        self._let_go()

    @contextlib.contextmanager
    def reading(self, model: GenerativeModule) -> Iterator[None]:
        self.update_weights(model)
        try:
            self._runner.allocate()
            with self.running():
                yield
        finally:
            self._let_go()

    def _let_go(self) -> None:
        self._runner.free()
        self._runner.weights.let_go()
