"""The engine's thread: it takes in samples, runs steps while there are any, and delivers their tokens."""

import contextlib
import logging
import threading
from collections.abc import Iterable, Iterator

from .outputs import Delta, FinishReason, Stats
from .paged_runner import PagedRunner
from .requests import Sample
from .sampler import Drawn, Sampler
from .sampling import NOT_FINITE
from .scheduler import Scheduler
from .slot_runner import SlotRunner

logger = logging.getLogger(__name__)


class Loop:
    """Steps never run on a caller's thread, where Ctrl-C could come between a step and the return of its cache."""

    def __init__(self, runner: PagedRunner | SlotRunner, sampler: Sampler) -> None:
        self._runner, self._sampler = runner, sampler
        self.scheduler = Scheduler(runner.layout, runner if isinstance(runner, PagedRunner) else None)
        self.failure: Exception | None = None
        self._lock = threading.Lock()  # for the next three
        self._arrived: list[Sample] = []
        self._thread: threading.Thread | None = None
        self._prompt_tokens = 0
        self._generated_tokens = 0
        self._drawn: Drawn | None = None
        self._aborting = False
        self._cancelled = threading.Event()  # It spares each step a look at every sample that waits.
        self.device = threading.Lock()  # Two threads that use a mesh at once could wait for each other for ever.

    def add(self, samples: list[Sample]) -> None:
        with self._lock:
            if self.failure:
                raise RuntimeError(f"The engine has failed, and takes no more requests: {self.failure}")
            for sample in samples:
                sample.request.on_cancel = self._cancelled.set
            self._arrived += samples
            self._prompt_tokens += sum(sample.prompt_length for sample in samples if sample.index == 0)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="easydel-engine", daemon=False)
                self._thread.start()

    @contextlib.contextmanager
    def idle(self) -> Iterator[None]:
        """Waits until no request is left, and lets none start inside."""
        while True:
            with self._lock:
                if (thread := self._thread) is None:
                    yield
                    return
            thread.join()

    def abort(self) -> None:
        """Ends every request, and waits for that."""
        self._aborting = True
        try:
            with self.idle():
                pass
        finally:
            self._aborting = False

    def stats(self) -> Stats:
        scheduler = self.scheduler
        pages, free = (sum(getattr(pool, name) for pool in scheduler.pools) for name in ("count", "free"))
        return Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting) + len(self._arrived),
            pages=pages,
            used_pages=pages - free,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=scheduler.cached_tokens,
            generated_tokens=self._generated_tokens,
            preemptions=scheduler.preemptions,
        )

    def _run(self) -> None:
        scheduler = self.scheduler
        while True:
            with self._lock:
                if cancelled := self._cancelled.is_set():
                    self._cancelled.clear()
                scheduler.waiting += self._arrived
                self._arrived = []
                if not (scheduler.waiting or scheduler.running or self._drawn):
                    self._thread = None
                    return
            try:
                if cancelled or self._aborting:
                    everyone = [*scheduler.running, *scheduler.waiting]
                    self._end([sample for sample in everyone if sample.request.cancelled or self._aborting], "abort")
                self._step()
            except Exception as error:  # The cache went into that step, so there is no going on.
                logger.error("The engine has failed: %s", error)
                with self._lock:
                    self.failure, self._drawn = error, None
                    left = [*scheduler.running, *scheduler.waiting, *self._arrived]
                    scheduler.running, self._arrived = [], []
                    scheduler.waiting.clear()
                for sample in left:
                    sample.request.deliver(sample.ending("error", f"The engine has failed: {error}"))

    def _step(self) -> None:
        """The device is given a step before the host reads the one before, so neither waits for the other."""
        scheduler, runner = self.scheduler, self._runner
        if any(sample.needs_last_token for sample in scheduler.running):
            self._collect(None)
        with self.device:
            for sample in scheduler.admit():
                runner.begin(sample)
            if isinstance(runner, PagedRunner) and (chunks := scheduler.prompt_chunks()):
                runner.prefill(chunks)
                scheduler.advance(chunks)
                scheduler.admit()  # The samples that waited for those prompts.
            drawn = None
            if chunks := scheduler.next_tokens():
                drawn = self._sampler(*runner.decode(chunks, self._sampler.tokens))
                scheduler.advance(chunks)
        self._collect(drawn)
        self._end([one for one in scheduler.running if one.read + 1 == one.end == one.prompt_length], "length")

    def _collect(self, following: Drawn | None) -> None:
        drawn, self._drawn = self._drawn, following
        for sample, token, logprob, entropy in drawn.read() if drawn else ():
            sample.pending -= 1
            if sample.finished:
                continue
            if token == NOT_FINITE:
                self._deliver(
                    sample, sample.ending("error", "The model's logits are not finite, or no token is allowed.")
                )
            else:
                self._generated_tokens += 1
                if entropy is not None:
                    sample.request.output.outputs[sample.index].entropies.append(entropy)
                self._deliver(sample, sample.accept(token, logprob))

    def _end(self, samples: Iterable[Sample], reason: FinishReason) -> None:
        for sample in samples:
            self._deliver(sample, sample.ending(reason))

    def _deliver(self, sample: Sample, delta: Delta) -> None:
        if delta.finish_reason:
            sample.finished = True
            self.scheduler.remove(sample)
        sample.request.deliver(delta)
