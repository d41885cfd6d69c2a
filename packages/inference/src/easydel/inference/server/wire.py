"""JSON into and out of HTTP bodies."""

import asyncio
import json
from typing import Any

import pydantic_core
from fastapi import Request
from fastapi.responses import JSONResponse

from . import limits
from .errors import ApiError


async def read_body(request: Request) -> bytearray:
    # A web page may post any other common type to another origin without the browser's asking that origin first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError("the request needs the header 'Content-Type: application/json'", 415)
    if request.headers.get("content-encoding", "identity").lower() != "identity":
        raise ApiError("the body may not be compressed", 415)
    _check_size(int(request.headers.get("content-length", 0)))
    body = bytearray()
    try:
        async with asyncio.timeout(limits.MAX_BODY_SECONDS):
            async for chunk in request.stream():
                _check_size(len(body) + len(chunk))
                body += chunk
    except TimeoutError:
        message = f"the body did not arrive within {limits.MAX_BODY_SECONDS} seconds"
        raise ApiError(message, 408, headers={"Connection": "close"}) from None
    return body


def _check_size(size: int) -> None:
    if size > limits.MAX_BODY_BYTES:
        raise ApiError(f"the body is longer than the limit of {limits.MAX_BODY_BYTES:,} bytes", 413)


def decode(body: bytearray) -> Any:
    """Unlike the standard library's, this parser refuses NaN, lone surrogates and nesting past 200 levels."""
    if sum(map(body.count, b",[{")) > limits.MAX_BODY_VALUES:
        raise ApiError(f"the body has more than {limits.MAX_BODY_VALUES:,} commas and opening brackets", 413)
    try:
        return pydantic_core.from_json(body, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None


def encode(content: Any) -> bytes:
    """In ASCII, since some readers of events also end a line at U+0085 or U+2028."""
    return json.dumps(content, separators=(",", ":"), allow_nan=False).encode()


def event(content: Any) -> bytes:
    return b"data: %b\n\n" % encode(content)


class Json(JSONResponse):
    def render(self, content: Any) -> bytes:
        return encode(content)
