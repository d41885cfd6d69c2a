"""What every request passes through: it is let in or not, counted, and any failure becomes OpenAI's error."""

import logging
import traceback
from collections.abc import Collection

from fastapi import Request
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .access import Access
from .errors import ApiError
from .metrics import Metrics
from .wire import Json, event

logger = logging.getLogger(__name__)

_CLIENT_LEFT = 499  # as nginx counts it


class Gate:
    def __init__(self, app: ASGIApp, access: Access, metrics: Metrics, routes: Collection[str]):
        self._app, self._access, self._metrics, self._routes = app, access, metrics, routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, status = scope["path"], 0

        async def note(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            if path != "/health":
                self._access.check(Request(scope))
            await self._app(scope, receive, note)
        except ClientDisconnect:
            status = _CLIENT_LEFT
        except Exception as cause:
            error = cause if isinstance(cause, ApiError) else _unforeseen()
            if status:  # Only a stream can fail once it has begun.
                await send({"type": "http.response.body", "body": event(error.body)})
            else:
                await Json(error.body, error.status, error.headers)(scope, receive, send)
            status = error.status
            del error  # It would be in a cycle with this frame, and keep the request's body.
        self._metrics.requests.labels(path if path in self._routes else "other", status).inc()


def _unforeseen() -> ApiError:
    logger.error("A request failed.\n%s", traceback.format_exc())  # as the message, which is escaped
    return ApiError("the server failed; see its log", 500)
