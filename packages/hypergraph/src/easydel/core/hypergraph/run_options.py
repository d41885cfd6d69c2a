"""The arguments of `HyperGraph.run` that a run needs, checked."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax

from .arguments import whole_number
from .checkpoint import description
from .graph.tasks import Task
from .tracking.trackers import Line, Tracker


@dataclasses.dataclass
class RunOptions:
    out_dir: Path | None = None
    resume_from: Path | None = None
    seed: int = 0
    save_steps: int | None = None
    save_total_limit: int | None = None
    log_steps: int = 1
    fingerprint: Mapping[str, Any] | None = None
    wandb: bool | Mapping[str, Any] | None = None
    trackers: Sequence[Tracker] = ()
    save_interval_minutes: float | None = None
    weight_limit: float | None = None
    check_fingerprint: Callable[[Path, Any], None] | None = None
    after_step: Callable[[Line], object] | None = None
    after_save: Callable[[int, Path], object] | None = None
    before_compile: Callable[[Task, jax.stages.Lowered], object] | None = None
    saves_per_epoch: int | None = None
    time_limit: float | None = None

    def __post_init__(self) -> None:
        if whole_number("seed", self.seed, minimum=0) >= 2**32:
            raise ValueError(f"seed must be below 2**32, not {self.seed}")
        whole_number("log_steps", self.log_steps)
        for name in ("save_steps", "saves_per_epoch", "save_total_limit"):
            if getattr(self, name) is not None:
                whole_number(name, getattr(self, name))
        if self.time_limit is not None and not (isinstance(self.time_limit, int | float) and self.time_limit >= 0):
            raise ValueError(f"time_limit must be a number of seconds, not {self.time_limit!r}")
        for name in ("save_interval_minutes", "weight_limit"):
            if (value := getattr(self, name)) is not None and not (isinstance(value, int | float) and value > 0):
                raise ValueError(f"{name} must be a number above 0, not {value!r}")
        for name in ("save_steps", "saves_per_epoch", "save_total_limit", "save_interval_minutes"):
            if getattr(self, name) and not self.out_dir:
                raise ValueError(f"{name} needs an out_dir to save in")
        if not isinstance(self.trackers, Sequence) or not all(isinstance(one, Tracker) for one in self.trackers):
            raise ValueError(f"trackers must be a list of objects with start, log and finish, not {self.trackers!r}")
        self.fingerprint = description.as_json(self.fingerprint)

    def refuse_changes(self, folder: Path, saved: Any) -> None:
        if self.check_fingerprint:
            self.check_fingerprint(folder, saved)
        else:
            description.refuse_changes(folder, saved, self.fingerprint)
