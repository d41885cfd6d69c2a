"""A refusal, in OpenAI's form."""

from collections.abc import Mapping
from typing import Any


class ApiError(Exception):
    """`param` is the field to blame, and `code` is for programs to act on."""

    def __init__(
        self,
        message: str,
        status: int = 400,
        *,
        param: str | None = None,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ):
        super().__init__(message)
        self.status, self.param, self.code, self.headers = status, param, code, headers

    @property
    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        # A message may quote the request, which may be megabytes long.
        return {"error": {"message": str(self)[:1000], "type": kind, "param": self.param, "code": self.code}}
