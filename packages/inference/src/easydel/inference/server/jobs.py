"""Requests on their way through the engine, whose thread reports to the event loop."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import TYPE_CHECKING

from starlette.requests import ClientDisconnect

from ..outputs import Delta, RequestOutput
from .answer import Answer
from .errors import ApiError
from .limits import MAX_SAMPLES
from .metrics import Metrics

if TYPE_CHECKING:
    from ..requests import Request


class Places:
    """One for each sample that runs or waits. Only the event loop counts them, so no two requests race for one."""

    def __init__(self, size: int):
        self.size, self.taken = size, 0

    def check_fits(self, samples: int) -> None:
        if samples > (most := min(MAX_SAMPLES, self.size)):
            raise ApiError(f"the prompts times n come to {samples}, and the limit is {most}", param="n")

    @contextlib.contextmanager
    def take(self, count: int) -> Iterator[None]:
        if self.taken + count > self.size:
            raise ApiError("the queue is full; try again", 429, code="queue_full", headers={"Retry-After": "1"})
        self.taken += count
        try:
            yield
        finally:
            self.taken -= count


class Job:
    """The engine's requests for one answer. `close` it whatever happens."""

    def __init__(self, answer: Answer, metrics: Metrics, arrived: float):
        self._answer, self._metrics, self._loop = answer, metrics, asyncio.get_running_loop()
        self._arrived: float | None = arrived  # until the first token
        self._requests: list[Request] = []
        self._news: asyncio.Queue[tuple[int, Delta] | None] = asyncio.Queue()

    @property
    def outputs(self) -> list[RequestOutput]:
        return [request.output for request in self._requests]

    def submit(self) -> None:
        """Off the event loop."""
        for index, (prompt, params) in enumerate(self._answer.work):
            self._requests.append(self._answer.model.engine.submit(prompt, params, partial(self._hear, index)))

    def _hear(self, prompt: int, delta: Delta) -> None:
        if delta.token_ids and self._arrived is not None:
            self._metrics.first_token.observe(time.monotonic() - self._arrived)
            self._arrived = None
        if self._answer.stream or delta.finish_reason:
            with contextlib.suppress(RuntimeError):  # The loop may close before a cancelled sample has ended.
                self._loop.call_soon_threadsafe(self._news.put_nowait, (prompt, delta))

    async def deltas(self) -> AsyncIterator[list[tuple[int, Delta]]]:
        """Whatever has come since the last time, each with its prompt's index, until every sample has ended."""
        left = self._answer.samples
        while left:
            batch = [await self._next()]
            while not self._news.empty():
                batch.append(await self._next())
            left -= sum(delta.finish_reason is not None for _, delta in batch)
            yield batch

    async def _next(self) -> tuple[int, Delta]:
        if (news := await self._news.get()) is None:
            raise ClientDisconnect
        if news[1].finish_reason in ("error", "abort"):
            self._answer.model.check_health()
            cause = self._requests[news[0]].output.error or "it was aborted"
            # Some faults of a schema, such as a loop of references, show only once a reply reaches them.
            raise ApiError(f"the reply was cut off: {cause}", 400 if "JSON Schema" in cause else 500)
        return news

    def close(self) -> None:
        """Frees the pages of whatever still runs or waits, and ends `deltas`."""
        for request in self._requests:
            request.cancel()
        self._news.put_nowait(None)
