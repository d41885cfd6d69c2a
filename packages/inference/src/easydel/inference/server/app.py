"""The routes."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing
from typing import Any, NoReturn, TypeVar

from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from ..outputs import Delta
from . import wire
from .access import Access
from .answer import Answer
from .chat import Chat
from .completions import Completion
from .errors import ApiError
from .gate import Gate
from .jobs import Job, Places
from .metrics import Metrics
from .model import Model

T = TypeVar("T")

_FEW = 8
_GENERATING = {"/v1/chat/completions": Chat, "/v1/completions": Completion}
_ROUTES = (*_GENERATING, "/v1/models", "/health", "/metrics")
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def build_app(model: Model, access: Access, max_queue: int) -> FastAPI:
    places, metrics = Places(model.engine.max_num_seqs + max_queue), Metrics(model.engine.stats)
    metrics.places.set(places.size)
    metrics.taken.set_function(lambda: places.taken)
    # Without a schema there are no documentation pages, which would load scripts from elsewhere.
    app = FastAPI(openapi_url=None, redirect_slashes=False, default_response_class=wire.Json)
    app.add_middleware(Gate, access=access, metrics=metrics, routes=_ROUTES)
    for path, kind in _GENERATING.items():
        app.add_route(path, _Generator(kind, model, places, metrics), methods=["POST"])  # type: ignore[arg-type]

    @app.get("/v1/models")
    async def list_models() -> Any:
        return {"object": "list", "data": [model.card]}

    @app.get("/v1/models/{name:path}")
    async def show_model(name: str) -> Any:
        model.check_name(name)
        return model.card

    @app.get("/health")
    async def report_health() -> Any:
        model.check_health()
        return {"status": "ok"}

    @app.get("/metrics")
    def report_metrics() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(HTTPException)
    async def refuse(request: Request, error: HTTPException) -> NoReturn:
        message = f"{error.detail}: {request.method} {request.scope['path']:.200}. The routes are {', '.join(_ROUTES)}"
        raise ApiError(message, error.status_code, headers=error.headers)

    return app


class _Generator:
    """A plain ASGI endpoint, so that one block holds a request's places and pages from its first byte to its last."""

    def __init__(self, kind: type[Chat | Completion], model: Model, places: Places, metrics: Metrics):
        self._kind, self._model, self._places, self._metrics = kind, model, places, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        arrived = time.monotonic()
        self._model.check_health()
        with self._places.take(1):  # before the body, so that the queue bounds the memory of bodies too
            answer = await _prepare(self._read, await wire.read_body(Request(scope, receive)))
            self._places.check_fits(answer.samples)
            with self._places.take(answer.samples - 1), closing(Job(answer, self._metrics, arrived)) as job:
                await _prepare(job.submit)
                async with _watching(receive, job):
                    await (_send_stream(answer, job, send) if answer.stream else _send_whole(answer, job, send))
        self._metrics.latency.observe(time.monotonic() - arrived)

    def _read(self, body: bytearray) -> Answer:
        return self._kind(self._model, wire.decode(body))


async def _prepare(work: Callable[..., T], *arguments: Any) -> T:
    """Runs in other threads than replies are written in, so that slow templates and schemas hold up no reply."""
    try:
        return await asyncio.to_thread(work, *arguments)
    except (ValueError, ImportError) as error:  # the second for an image, without the extra that reads one
        raise ApiError(str(error)) from None


@asynccontextmanager
async def _watching(receive: Receive, job: Job) -> AsyncIterator[None]:
    """Closes the job as soon as its client leaves, which `send` doesn't report."""

    async def watch() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass
        job.close()

    watcher = asyncio.create_task(watch())
    try:
        yield
        if watcher.done():
            raise ClientDisconnect
    finally:
        watcher.cancel()


async def _send_whole(answer: Answer, job: Job, send: Send) -> None:
    async for _ in job.deltas():
        pass
    response = await run_in_threadpool(lambda: wire.Json(answer.whole(job.outputs)))
    await send({"type": "http.response.start", "status": 200, "headers": response.raw_headers})
    await send({"type": "http.response.body", "body": response.body})


async def _send_stream(answer: Answer, job: Job, send: Send) -> None:
    def events(deltas: list[tuple[int, Delta]]) -> bytes:
        return b"".join(map(wire.event, answer.chunks(job.outputs, deltas)))

    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    async for deltas in job.deltas():
        # A few tokens' text costs less than a change of thread. A backlog or a prompt's log-probabilities don't.
        is_light = len(deltas) <= _FEW and answer.work[0][1].prompt_logprobs is None
        if body := events(deltas) if is_light else await run_in_threadpool(events, deltas):
            await send({"type": "http.response.body", "body": body, "more_body": True})
    ending = b"".join(map(wire.event, answer.last_chunks(job.outputs))) + b"data: [DONE]\n\n"
    await send({"type": "http.response.body", "body": ending})
