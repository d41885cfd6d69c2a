"""The user's code that watches a run, and may stop it."""

from collections.abc import Callable, Iterable
from pathlib import Path

from easydel.core.hypergraph import HyperGraph
from easydel.trainers.importing import imported

EVENTS = ("on_step", "on_evaluate", "on_save")


class Callback:
    """Override any of these. Returning True stops the run at that step and saves it, so it can still be resumed.

    They are called in every process of a run. No checkpoint holds a callback's own state.
    """

    def on_step(self, step: int, metrics: dict[str, float]) -> bool | None:
        """After each update, with what its line of metrics.jsonl has, or would have. The next step waits for it."""

    def on_evaluate(self, step: int, metrics: dict[str, float]) -> bool | None:
        """After each evaluation, with `eval_loss` and the other held-out figures."""

    def on_save(self, step: int, path: Path) -> bool | None:
        """Once a step's checkpoint is whole on disk."""


class Callbacks:
    """Those that `trainer.callbacks` names, then those that were passed. Each may be a class, or an instance of one."""

    def __init__(self, named: Iterable[object], passed: Iterable[object]) -> None:
        found = [imported(one, "trainer.callbacks") if isinstance(one, str) else one for one in named]
        self._all = [_checked(one) for one in (*found, *(passed if isinstance(passed, Iterable) else [passed]))]

    def hook(self, event: str, graph: HyperGraph) -> Callable[..., None] | None:
        """A function that tells them of an event. None if none listens, so that the run need not wait."""
        listeners = [callback for callback in self._all if _overrides(callback, event)]

        def tell_them(step: int, detail: dict[str, float] | Path) -> None:
            for callback in listeners:
                if getattr(callback, event)(step, dict(detail) if isinstance(detail, dict) else detail):
                    graph.stop(f"{type(callback).__name__}.{event}")

        return tell_them if listeners else None


def _checked(given: object) -> Callback:
    name = getattr(given, "__qualname__", type(given).__qualname__)
    try:
        callback = given() if isinstance(given, type) and issubclass(given, Callback) else given
    except TypeError as error:
        raise ValueError(f"The callback {name} can't be made with no arguments; give an instance: {error}") from error
    if not isinstance(callback, Callback):
        raise ValueError(f"A callback must be of a subclass of easydel.trainers.Callback, and {name} is not.")
    if not any(_overrides(callback, event) for event in EVENTS):
        raise ValueError(f"The callback {name} would never be called: it has none of {', '.join(EVENTS)}.")
    return callback


def _overrides(callback: Callback, event: str) -> bool:
    return getattr(getattr(callback, event), "__func__", None) is not getattr(Callback, event)
