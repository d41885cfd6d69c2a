"""Whether a run goes on from what its folder holds, and what it may change after it has diverged."""

import contextlib
import itertools
import json
import logging
from collections.abc import Iterator
from pathlib import Path

import jax

from easydel.core.hypergraph import Diverged, HyperGraph, differences, find_checkpoint
from easydel.inference.host.cache import digest
from easydel.infra.elarge_model import Settings
from easydel.infra.factory.hub import Json
from easydel.trainers.job import Job
from easydel.trainers.refusal import CannotResume
from easydel.trainers.run.fingerprint import check_same_run, decisive, fingerprint_of
from easydel.trainers.run.folder import check_length

logger = logging.getLogger(__name__)

_RATE_KEYS = ("learning_rate", "learning_rate_end", "warmup_steps", "warmup_ratio")


def going_on(folder: Path, given: Settings) -> list[str]:
    """The overrides that start a new run, in an unused folder beside this one, from this one's weights."""
    folder = folder.resolve()
    unused = next(path for n in itertools.count(2) if not (path := Path(f"{folder}-{n}")).exists())
    weights = [f"model.name_or_path={folder}", *["model.from_scratch=false"] * given.model.from_scratch]
    return [*weights, f"trainer.save_directory={unused}"]


class Resumption:
    """A job beside its run folder, which must be locked."""

    def __init__(self, job: Job, folder: Path) -> None:
        self._job, self.folder, self._note = job, folder, folder / "diverged.json"
        self.fingerprint = fingerprint_of(job)
        self.identity = digest([decisive(self.fingerprint), job.total_steps])
        self.saved = find_checkpoint(folder)
        self._diverged_at = -1
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
            self._diverged_at = int(json.loads(self._note.read_bytes())["step"])

    def check(self, given: Settings) -> None:
        """Raises if the newest checkpoint is another run's, and warns of what differs though it may.

        `given` are the settings as the user wrote them.
        """
        if (saved := self.saved) is None:
            return
        try:
            self.check_fingerprint(saved.folder, saved.fingerprint)
            check_length(self.folder, saved.step, self._job.total_steps, self._job.resolved.trainer)
        except ValueError as error:
            if self._job.loaded is not None:  # It would stand in for whatever the config named.
                raise
            raise CannotResume(str(error), going_on(self.folder, given)) from None
        then, now = saved.fingerprint["trainer"], self.fingerprint["trainer"]
        for key in self._free_keys(saved.folder):
            for change in differences(then.get(key), now.get(key), f"trainer.{key}"):
                logger.warning("The run had diverged, and goes on from step %d with a change: %s.", saved.step, change)
        if "record" not in saved.fingerprint:
            logger.warning(
                "This run began with an earlier release. It keeps that release's data rules (mixture.rules: 1), "
                "faults included, and its models could be checked only by name or by samples of their weights. "
                "They are pinned from now on. For today's rules, start afresh in another folder."
            )

    def check_fingerprint(self, checkpoint: Path, saved: Json | None) -> None:
        check_same_run(checkpoint, saved, self.fingerprint, self._job.resolved, self._free_keys(checkpoint))

    def _free_keys(self, checkpoint: Path) -> tuple[str, ...]:
        """The rate may change in a run that has diverged since this checkpoint."""
        return _RATE_KEYS * (checkpoint.name.isdecimal() and int(checkpoint.name) <= self._diverged_at)

    @contextlib.contextmanager
    def noting_divergence(self, graph: HyperGraph) -> Iterator[None]:
        if self.saved is None:
            self._note.unlink(missing_ok=True)
        try:
            yield
        except Diverged as error:
            if jax.process_index() == 0:
                self._note.write_text(json.dumps({"step": graph.global_counters.steps["train"]}) + "\n")
            sound = find_checkpoint(self.folder)
            then = f"goes on from step {sound.step}" if sound else "starts again"
            raise Diverged(
                f"{error} Nothing was exported. With a lower trainer.learning_rate, or a longer warm-up, "
                f"the same command {then}."
            ) from None
