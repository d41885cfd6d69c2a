"""An OpenAI-compatible server over the engine. Importing this needs neither JAX nor the `serve` extra."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from .limits import MAX_QUEUE

if TYPE_CHECKING:
    from ..engine import eSurge

__all__ = ["MAX_QUEUE", "serve"]


def serve(
    make_engine: Callable[[], "eSurge"],
    *,
    name: str,
    host: str = "127.0.0.1",
    port: int = 11556,
    api_key: str | None = None,
    max_queue: int = MAX_QUEUE,
    defaults: Mapping[str, Any] | None = None,
) -> int:
    """Serves the engine as the model `name` until SIGTERM or Ctrl-C, and returns an exit status.

    `defaults` are `SamplingParams` keywords for what a request leaves out.
    """
    if missing := [module for module in ("fastapi", "uvicorn", "prometheus_client") if not find_spec(module)]:
        raise ImportError(f"serving needs {', '.join(missing)}: install the extra 'easydel-inference[serve]'")
    from .process import run

    return run(make_engine, name, host, port, api_key, max_queue, defaults or {})
