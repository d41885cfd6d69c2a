"""The server's life: its socket, its start, and the signals that end it."""

import asyncio
import ipaddress
import logging
import socket
from collections.abc import Callable, Mapping
from types import FrameType
from typing import TYPE_CHECKING, Any

import uvicorn

from easydel.infra.etils.terminal import say

from . import limits
from .access import Access
from .app import build_app
from .model import Model

if TYPE_CHECKING:
    from ..engine import eSurge

logger = logging.getLogger(__name__)


def serve(
    make_engine: Callable[[], "eSurge"],
    *,
    name: str,
    host: str,
    port: int,
    api_key: str | None,
    max_queue: int,
    defaults: Mapping[str, Any],
) -> int:
    """Serves the engine as the model `name` until SIGTERM or Ctrl-C, and returns an exit status.

    `defaults` are `SamplingParams` keywords for what a request leaves out. `cli.serve_opened` has checked them all.
    """
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        loopback = ipaddress.ip_address(address).is_loopback
        access = Access(api_key, host, loopback)
        if not loopback and api_key is None:
            logger.warning("Anyone who can reach %s may use this server, since it has no --api-key.", address)
        engine = make_engine()
        config = uvicorn.Config(
            build_app(Model(engine, name, defaults), access, max_queue),
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than clients and proxies keep theirs, so that they are the ones to close
        )
        server = _Server(config, f"Serving {name} at http://{f'[{address}]' if ':' in address else address}:{port}/v1")
        with engine.running():
            server.run([listener])
    return 1 if engine.failure else server.status


def _listen(host: str, port: int) -> socket.socket:
    try:
        # IPv4 first: where `localhost` has both kinds of address, that is the one that every client tries.
        family, *_, address = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda found: found[0])
        listener = socket.create_server(address, family=family)
    except OSError as error:
        raise OSError(f"can't listen on port {port} of {host}: {error.strerror}; set --host or --port") from None
    # Connections inherit these. A token goes out at once, and a client that has stopped reading can't keep its place.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, 1000 * limits.MAX_UNREAD_SECONDS)
    return listener


class _Server(uvicorn.Server):
    should_exit: bool

    def __init__(self, config: uvicorn.Config, greeting: str):
        super().__init__(config)
        self._greeting, self.status = greeting, 0

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        say(self._greeting)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own ignores a second SIGTERM, and raises the signal again before the engine has stopped."""
        asyncio.get_running_loop().call_soon_threadsafe(self._stop, sig)

    def _stop(self, signal: int) -> None:
        if not self.should_exit:
            self.should_exit = True
            logger.info("Stopping once the accepted requests have finished. A second signal aborts them.")
            return
        self.status = 128 + signal
        for connection in list(self.server_state.connections):
            connection.transport.abort()  # Its request ends as if the client had left.
