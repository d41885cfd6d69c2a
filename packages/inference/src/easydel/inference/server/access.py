"""Who may use the server."""

import hashlib
import hmac
import re

from fastapi import Request

from .errors import ApiError

# An address or a name under `localhost`: no one else's DNS can point those at this machine.
_OWN_HOST = re.compile(r"[\d.]+|\[[\da-f:.]+\]|([\w-]+\.)*localhost\.?")


class Access:
    """With a key, whoever has it. Without one on loopback, anything but a web page whose name was pointed here."""

    def __init__(self, key: str | None, host: str, loopback: bool):
        self._digest = None if key is None else _digest(key)
        self._host, self._loopback = host.lower(), loopback

    def check(self, request: Request) -> None:
        if self._digest:
            scheme, _, key = request.headers.get("authorization", "").partition(" ")
            if not hmac.compare_digest(_digest(key.strip()), self._digest) or scheme.lower() != "bearer":
                message = "the API key is missing or wrong; send the header 'Authorization: Bearer KEY'"
                raise ApiError(message, 401, code="invalid_api_key", headers={"WWW-Authenticate": "Bearer"})
        elif self._loopback:
            host = re.sub(r":\d*$", "", request.headers.get("host", self._host).lower())
            if host != self._host and not _OWN_HOST.fullmatch(host):
                raise ApiError("without --api-key, the Host header must be localhost or an IP address", 403)


def _digest(key: str) -> bytes:
    """Of one length, so that the time of a comparison doesn't give away the key's."""
    return hashlib.sha256(key.encode()).digest()
